"""Whether OpenCL could have a GPU, judged from the installed files, since loading the drivers to ask is slow."""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

_LOADER_VARIABLES = ("OCL_ICD_", "OPENCL_", "POCL_DEVICES", "LD_PRELOAD")
_GPU_FILE = re.compile(r"dri|kfd|dxg|nv(idia|host|gpu).*")


def may_have_a_gpu(root: Path = Path("/")) -> bool:
    """False only where that is certain. Nothing is remembered, so a driver counts as soon as it is installed."""
    if sys.platform != "linux" or any(name.startswith(_LOADER_VARIABLES) for name in os.environ):
        return True
    try:
        in_the_wheel, in_the_system = _names(_wheel_folder()), _names(root / "etc/OpenCL/vendors")
        # Only the loader in pyopencl's wheel is known to look nowhere but in those two folders.
        if not any(name.startswith("libOpenCL") for name in in_the_wheel):
            return True
        if any(name.endswith(".icd") and name != "pocl.icd" for name in in_the_wheel + in_the_system):
            return True
        # The wheel's PoCL is for CPUs alone. The system's may be built for GPUs too.
        return "pocl.icd" in in_the_system and any(map(_GPU_FILE.fullmatch, os.listdir(root / "dev")))
    except (OSError, ImportError, ValueError):
        return True


def _wheel_folder() -> Path:
    if not (spec := find_spec("pyopencl")) or not spec.origin:
        raise ImportError("pyopencl is not installed")
    return Path(spec.origin).with_name(".libs")


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.exists() else []
