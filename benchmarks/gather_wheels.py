"""Gathers the wheels that gpu_check.py needs on a machine with no network. It compiles pycuda, without a GPU."""

import argparse
import configparser
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The check uses no CPU driver, downloads nothing, and doesn't go through the command line.
NOT_NEEDED = ("pocl-binary-distribution", "pooch", "rich", "typer")


def requirements(nvrtc: bool) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"]["cuda"]).split("\n")
    left_out = {*NOT_NEEDED, "pycuda", *([] if nvrtc else ["nvidia-cuda-nvrtc"])}
    return [line for line in lines if line and re.split(r"[<>=; ]", line)[0] not in left_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="python3.12", help="an interpreter like the GPU machine's")
    parser.add_argument("--nvrtc", action="store_true", help="also NVRTC, which is large and comes with PyTorch")
    options = parser.parse_args()
    if not shutil.which(options.python):
        sys.exit(f"There is no {options.python} here. Name an interpreter like the GPU machine's with --python.")
    try:
        build = [
            sys.executable,
            ROOT / "tests/cuda_stand_in/build_pycuda.py",
            options.folder,
            "--python",
            options.python,
        ]
        pycuda = subprocess.check_output(build, text=True).strip()
        download = [
            options.python,
            "-m",
            "pip",
            "download",
            "--quiet",
            "--only-binary",
            ":all:",
            "--dest",
            options.folder,
        ]
        subprocess.run([*download, pycuda, *requirements(options.nvrtc)], check=True)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    wheels = list(options.folder.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.0f} MB, in {options.folder}")


if __name__ == "__main__":
    main()
