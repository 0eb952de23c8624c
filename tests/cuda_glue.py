"""Puts the stand-in driver under the product, where there is no real one.

As a script, it runs another Python program that way: python -m tests.cuda_glue SCRIPT [ARGUMENT]...
"""

import ctypes
import functools
import importlib.util
import runpy
import sys
from pathlib import Path

from tests import cuda_stand_in

ARCHITECTURES = ()
"""The stand-in runs PTX. For these, NVRTC also has to make machine code of each kernel."""


@functools.cache
def has_real_driver():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not hasattr(driver, "stand_in_counts")


@functools.cache
def provide_a_driver():
    """Returns why that can't be done, or None."""
    if has_real_driver():
        return None
    if reason := cuda_stand_in.missing():
        return reason
    if not importlib.util.find_spec("cuda.bindings"):
        return "cuda-bindings is not installed"
    cuda_stand_in.load()
    from veles_lite import selection
    from veles_lite.devices.cuda import nvrtc
    from veles_lite.devices.cuda.device import CUDADevice
    from veles_lite.sanitizer import isolation, worker

    def compile_for_stand_in(device, source):
        for architecture in ARCHITECTURES:
            nvrtc.compile_cubin(source, max(architecture, 80 * ("mma.sync" in source)))
        return cuda_stand_in.compile_ptx(source)

    isolation.COMMAND = [sys.executable, "-m", "tests.cuda_glue", worker.__file__]
    selection.Tuning = lambda: None  # its times mean nothing
    selection.vet = lambda device, retry=False: None  # it would only repeat the tests
    CUDADevice.compile = compile_for_stand_in
    CUDADevice.compiler = "PTX with line numbers"
    return None


if __name__ == "__main__":
    if reason := provide_a_driver():
        sys.exit(reason)
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
