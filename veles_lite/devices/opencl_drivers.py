"""Whether OpenCL has a discrete GPU, found without loading its drivers here.

The loader can only load all of them. A CPU's brings a whole compiler, starts threads, and doesn't survive a fork.
"""

import logging
import os
import platform
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from veles_lite.devices import cache
from veles_lite.devices.interpreter import can_start_python, child_environment

_SETTINGS = ("OCL_ICD_", "OPENCL_", "POCL_DEVICES", "RUSTICL_", "LD_PRELOAD")
_FILTERS = ("LD_LIBRARY_PATH", "VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")
_GPU_FILE = re.compile(r"dri|kfd|dxg|nv(idia|host|gpu).*")
_QUESTION = """
from veles_lite.devices.opencl import candidates
print("discrete GPU" in [candidate.kind for candidate in candidates()])
"""
_TIMEOUT = 60


def may_have_a_discrete_gpu(root: Path = Path("/")) -> bool:
    """The installed files may rule one out. Otherwise a child process is asked, once for each state of those files."""
    if sys.platform != "linux":
        return (sys.platform, platform.machine()) != ("darwin", "arm64")
    settings = {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}
    try:
        wheel = _wheel_folder()
        folders = [wheel, root / "etc/OpenCL/vendors", Path(sys.prefix, "etc/OpenCL/vendors")]
        folders += [Path(value) for name, value in settings.items() if name.endswith(("VENDORS", "VENDOR_PATH"))]
        # The wheel's PoCL is for CPUs alone, and the wheel's loader is known to look nowhere else.
        drivers = [file for folder in folders for file in folder.glob("*.icd") if file != wheel / "pocl.icd"]
        gpus = [file for file in (root / "dev").iterdir() if _GPU_FILE.fullmatch(file.name)]
        if not settings and (not gpus or (not drivers and any(wheel.glob("libOpenCL*")))):
            return False
        files = sorted([*drivers, *gpus, *(root / "dev/dri").glob("*")])
        state = [(file, file.stat().st_ctime_ns, os.access(file, os.R_OK)) for file in files]
    except (OSError, ImportError, ValueError):
        return True
    settings |= {name: value for name, value in os.environ.items() if name.endswith(_FILTERS)}
    key = repr(("a discrete GPU", platform.node(), wheel, sorted(settings.items()), state))
    return not can_start_python() or cache.fetch(key, _ask_a_child, cheap=True) == b"yes"


def _ask_a_child() -> bytes:
    try:
        child = subprocess.run(
            [sys.executable, "-c", _QUESTION], capture_output=True, env=child_environment(), timeout=_TIMEOUT
        )
        if child.returncode >= 0:
            return b"yes" if b"True" in child.stdout.split() else b"no"
        if -child.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):  # which is no driver's doing
            return b"yes"
    except OSError:
        return b"yes"
    except subprocess.TimeoutExpired:
        pass
    logging.getLogger("veles_lite.run").warning("An OpenCL driver crashes or hangs when it lists its devices.")
    return b"no"


def _wheel_folder() -> Path:
    if not (spec := find_spec("pyopencl")) or not spec.origin:
        raise ImportError("pyopencl is not installed")
    return Path(spec.origin).with_name(".libs")
