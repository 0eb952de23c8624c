"""Runs g++ to build the driver, and keeps the result on disk by content."""

import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from .build_pycuda import find_cuda_headers

HERE = Path(__file__).parent
SONAME = "libcuda.so.1"

FLAGS = (
    *("-std=c++20", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic", f"-Wl,-soname,{SONAME}"),
    *("-O2", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fno-strict-aliasing"),
    *("-Wall", "-Wno-deprecated-declarations"),
)


def pycuda_extension() -> Path | None:
    """pycuda's compiled module, found without importing it: that would need a driver."""
    spec = importlib.util.find_spec("pycuda")
    folders = (spec and spec.submodule_search_locations) or []
    return next((path for folder in folders for path in Path(folder).glob("_driver*.so")), None)


@functools.cache
def build_driver() -> Path:
    """The stand-in's library, in a folder named for everything that it is made from."""
    headers, extension = find_cuda_headers(["cuda.h"]), pycuda_extension()
    sources = sorted(HERE.glob("*/*.cpp"))
    recipe = [Path(__file__), *sorted(HERE.rglob("*.h"))]
    inputs = [path.read_bytes() for path in (*sources, *recipe, headers / "cuda.h", extension)]
    compiler_and_processor = _gxx("-march=native", "-dM", "-E", "-")
    folder = _cache_folder() / _digest(compiler_and_processor.encode(), *inputs)

    def build(output: Path) -> None:
        # As one translation unit the standard headers are parsed once, and the checker inlines into loads and stores.
        unit = "".join(f'#include "{path}"\n' for path in sources)
        stubs = output.with_suffix(".cpp")
        stubs.write_text(_stubs_for(extension))
        _gxx(*FLAGS, f"-I{headers}", "-o", output, stubs, "-xc++", "-", source=unit)

    return build_once(folder / SONAME, build)


def _stubs_for(extension: Path) -> str:
    """A weak definition of each driver function that pycuda links to, since one missing fails its import."""
    symbols = subprocess.run(["nm", "-D", "-u", extension], capture_output=True, text=True, check=True).stdout
    return "namespace stand_in { int unsupported(const char *name); }\n" + "".join(
        f'extern "C" __attribute__((weak, visibility("default"))) int {name}()'
        f' {{ return stand_in::unsupported("{name}"); }}\n'
        for name in re.findall(r"\bcu[A-Z]\w+", symbols)
    )


def _gxx(*arguments, source: str = "") -> str:
    done = subprocess.run(["g++", *arguments], input=source, capture_output=True, encoding="utf-8")
    if done.returncode:
        raise RuntimeError(f"The CUDA stand-in doesn't compile:\n{done.stderr}")
    return done.stdout


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:24]


def _cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "cuda-stand-in")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a container may have no home to write to
        return Path(tempfile.mkdtemp(prefix="cuda-stand-in-"))
    return folder


def build_once(target: Path, build: Callable[[Path], None]) -> Path:
    """Builds `target` unless it exists. Other processes wait for it, and never see half a file."""
    import fcntl  # here, so that the package still imports on Windows and can say what is missing

    if not target.exists():
        target.parent.mkdir(exist_ok=True)
        with open(target.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not target.exists():
                with tempfile.TemporaryDirectory(dir=target.parent) as work:
                    build(Path(work, target.name))
                    Path(work, target.name).replace(target)
    return target
