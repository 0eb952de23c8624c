"""Builds a pycuda wheel with no NVIDIA driver present, and prints its path.

    python tests/cuda_stand_in/build_pycuda.py OUTDIR [--python PYTHON]

The wheel asks for `libcuda.so.1` by name only, so it serves the stand-in and a real driver alike.
This file imports nothing from its package, so that it runs as a script in a bare environment.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

PYCUDA_HEADERS = ("cuda.h", "cudaProfiler.h")
# The oldest of their series: a driver may lack entry points that newer headers name.
HEADER_PACKAGES = ("nvidia-cuda-runtime==13.0.*", "nvidia-cuda-profiler-api==13.0.*")

DESCRIBE_INTERPRETER = """
import sys, sysconfig
print("cp%d%d" % sys.version_info[:2] + sys.abiflags)
print(sysconfig.get_platform().replace("-", "_"))
print(sysconfig.get_path("include"))
"""


class BuildError(Exception):
    """The wheel can't be built, for the one-line reason given."""


def find_cuda_headers(names, package_folders=sys.path) -> Path | None:
    """The first folder that holds all the named headers: a toolkit's, or that of NVIDIA's PyPI packages."""
    roots = [Path(root) for name in ("CUDA_ROOT", "CUDA_HOME") if (root := os.environ.get(name))]
    if nvcc := shutil.which("nvcc"):
        roots.append(Path(nvcc).resolve().parent.parent)
    roots.append(Path("/usr/local/cuda"))
    for folder in package_folders:
        roots += sorted(Path(folder).glob("nvidia/cu*"))
    folders = (root / "include" for root in roots)
    return next((folder for folder in folders if all((folder / name).is_file() for name in names)), None)


def run(purpose: str, *command, **options) -> str:
    """Runs a command and returns its output, which is shown only if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, **options)
    except OSError as error:
        raise BuildError(f"couldn't {purpose}: {error}") from None
    if done.returncode:
        sys.stderr.write(done.stdout + done.stderr)
        raise BuildError(f"couldn't {purpose}")
    return done.stdout


def require_tools(python: str, python_headers: str) -> None:
    if not shutil.which("g++"):
        raise BuildError("g++ is not on the PATH")
    if not Path(python_headers, "Python.h").is_file():
        raise BuildError(f"Python.h is not in {python_headers}: install Python's development headers")
    if subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        raise BuildError(f"{python} has no pip")


def download_headers(pip: list[str], work: Path) -> Path:
    packages = work / "packages"
    run("download the CUDA headers", *pip, "install", "--no-deps", "--target", packages, *HEADER_PACKAGES)
    if headers := find_cuda_headers(PYCUDA_HEADERS, [packages]):
        return headers
    raise BuildError(f"NVIDIA's packages don't hold {' and '.join(PYCUDA_HEADERS)}: set CUDA_ROOT")


def download_source(pip: list[str], work: Path) -> Path:
    run("download pycuda", *pip, "download", "--no-deps", "--no-binary", "pycuda", "--dest", work, "pycuda")
    with tarfile.open(next(work.glob("pycuda-*.tar.gz"))) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # absent before Python 3.11.4
        archive.extractall(work / "source")
    return next((work / "source").iterdir())


def compile_wheel(python: str, out: Path, work: Path) -> None:
    pip = [python, "-m", "pip"]
    headers = find_cuda_headers(PYCUDA_HEADERS) or download_headers(pip, work)
    source = download_source(pip, work)

    # The linker needs only the driver's name, so an empty library will do.
    empty_driver = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", work / "libcuda.so", "-xc++", os.devnull]
    run("build an empty driver to link against", "g++", *empty_driver)
    settings = {
        "CUDA_ROOT": str(headers.parent),
        "CUDA_ENABLE_CURAND": False,
        "CUDADRV_LIB_DIR": [str(work)],
        "CXXFLAGS": ["-O0", "-g0", "-w"],
        "LDFLAGS": ["-s"],
    }
    (source / "siteconf.py").write_text("".join(f"{name} = {value!r}\n" for name, value in settings.items()))
    # Some linkers drop a library that supplies no symbol. This flag must precede it, as pycuda's don't.
    environment = {**os.environ, "LDFLAGS": "-Wl,--no-as-needed " + os.environ.get("LDFLAGS", "")}
    run("compile pycuda", *pip, "wheel", "--no-deps", "--wheel-dir", out, source, env=environment)


def build_wheel(python: str, out: Path) -> Path:
    """The wheel in `out` that fits the interpreter, built if there is none."""
    if sys.platform != "linux":
        raise BuildError("only Linux is supported")
    abi, platform, python_headers = run(f"run {python}", python, "-c", DESCRIBE_INTERPRETER).splitlines()
    fitting = f"pycuda-*-{abi}-{platform}.whl"
    if not any(out.glob(fitting)):
        require_tools(python, python_headers)
        with tempfile.TemporaryDirectory() as work:
            compile_wheel(python, out, Path(work))
    return max(out.glob(fitting))


def main() -> None:
    parser = argparse.ArgumentParser(description="Build a pycuda wheel with no NVIDIA driver present.")
    parser.add_argument("outdir", type=Path, help="the folder for the wheel")
    parser.add_argument("--python", default=sys.executable, help="the interpreter to build for")
    arguments = parser.parse_args()
    try:
        print(build_wheel(arguments.python, arguments.outdir.resolve()))
    except BuildError as error:
        sys.exit(f"Can't build pycuda: {error}.")


if __name__ == "__main__":
    main()
