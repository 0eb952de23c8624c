"""Gathers the wheels that gpu_check.py needs on a machine with no network."""

import argparse
import configparser
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The check uses no CPU driver, downloads nothing, reads no image, and doesn't go through the command line.
NOT_NEEDED = ("imagecodecs", "pocl-binary-distribution", "pooch", "rich", "typer", "ziglang")


def requirements(cuda: int, nvrtc: bool) -> list[str]:
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lines = (setup["options"]["install_requires"] + setup["options.extras_require"][f"cuda{cuda}"]).split("\n")
    left_out = {*NOT_NEEDED, *([] if nvrtc else ["nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"])}
    return [line for line in lines if line and re.split(r"[<>=; ]", line)[0] not in left_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", default="3.12", help="the GPU machine's version")
    parser.add_argument("--cuda", type=int, choices=(12, 13), default=13)
    parser.add_argument("--nvrtc", action="store_true", help="also NVRTC, which is large and comes with PyTorch")
    options = parser.parse_args()
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary", ":all:", "--dest", options.folder]
    wanted = ["--python-version", options.python, *requirements(options.cuda, options.nvrtc)]
    if failure := subprocess.run([*download, *wanted]).returncode:
        sys.exit(failure)
    wheels = list(options.folder.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.0f} MB, in {options.folder}")


if __name__ == "__main__":
    main()
