"""NVRTC 13.0 is the oldest that the cuda13 extra allows. `make` installs it beside the newest."""

import os
import subprocess
import sys
from pathlib import Path

from tests.backends import unavailable

FOLDER = Path(sys.prefix, "nvrtc-13.0")
COMPILE = """
from benchmarks import gpu_kernels

launches = [launch for _, launch in gpu_kernels.planned_launches("large-conv", "bfloat16")]
print(gpu_kernels.nvrtc.version(), [gpu_kernels.resources(launch, 90).spilled_bytes for launch in launches[:2]])
"""


def test_kernels_compile_with_it():
    if not FOLDER.is_dir():
        unavailable(f"{FOLDER} is missing")
    paths = os.pathsep.join([str(FOLDER), os.environ["PYTHONPATH"]])
    done = subprocess.run([sys.executable, "-c", COMPILE], env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert done.stdout == b"13.0 [0, 0]\n", done.stderr
