"""Gives this virtual environment a working OpenCL device, if it has none and one can be had without root.

The PoCL that pip installs can't compile for CPUs newer than itself, such as AMD's Zen 5. Intel's CPU runtime can.
"""

import platform
import subprocess
import sys
from pathlib import Path

import pyopencl

from veles_lite import DeviceError, open_device


def main() -> None:
    try:
        open_device("opencl")
        return
    except DeviceError as error:
        print(error)
    # pyopencl's wheels look for drivers in this folder too.
    drivers = Path(pyopencl.__file__).parent / ".libs"
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not drivers.is_dir():
        return
    print(
        f"Installing Intel's OpenCL CPU runtime (800 MB, under Intel's licence) into {sys.prefix} instead.", flush=True
    )
    command = [sys.executable, "-m", "pip", "install", "--quiet", "intel-opencl-rt", "intel-cmplr-lib-rt"]
    if subprocess.run(command).returncode == 0:
        (drivers / "intel-cpu.icd").write_text(f"{Path(sys.prefix, 'lib', 'libintelocl.so')}\n")


if __name__ == "__main__":
    main()
