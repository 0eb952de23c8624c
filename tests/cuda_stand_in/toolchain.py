"""Runs g++ to build the driver and kernel modules, and keeps the results on disk by content."""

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
from .translate import translate

HERE = Path(__file__).parent
SONAME = "libcuda.so.1"

LIBRARY_FLAGS = ("-std=c++20", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic")
DRIVER_FLAGS = ("-O2", "-Wall", "-Wno-deprecated-declarations", f"-Wl,-soname,{SONAME}")
NVRTC_MACROS = ("-D__CUDACC__", "-D__CUDACC_RTC__", "-D__CUDA_ARCH__=900")
MODULE_FLAGS = (
    *("-O1", "-w", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno", "-fno-plt"),
    # A module needs no C++ run time, and above all must not link the real sanitizers.
    *("-nostdlib", "-nostdinc", "-fno-exceptions", "-fno-stack-protector", "-fno-threadsafe-statics"),
    *("-fno-asynchronous-unwind-tables", "-fno-use-linker-plugin", "-Wl,-z,noseparate-code"),
)
# These make g++ call a hook at each load and store, and on a bad index, alignment or divisor.
# The hooks are in driver/hooks.cpp.
CHECK_FLAGS = (
    "-fsanitize=thread,bounds-strict,alignment,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "--param=tsan-instrument-func-entry-exit=0",
)


class CompileError(RuntimeError):
    """g++ refused the source. The message holds its diagnostics."""


def pycuda_extension() -> Path | None:
    """pycuda's compiled module, found without importing it: that would need a driver."""
    spec = importlib.util.find_spec("pycuda")
    folders = (spec and spec.submodule_search_locations) or []
    return next((path for folder in folders for path in Path(folder).glob("_driver*.so")), None)


@functools.cache
def build_driver() -> Path:
    """The stand-in's library, in a folder named for everything that it and its modules are made from."""
    headers, extension = find_cuda_headers(["cuda.h"]), pycuda_extension()
    sources = sorted(HERE.glob("driver/*.cpp"))
    recipe = [Path(__file__), HERE / "translate.py", *sorted(HERE.rglob("*.h"))]
    inputs = [path.read_bytes() for path in (*sources, *recipe, headers / "cuda.h", extension)]
    folder = _cache_folder() / _digest(_gxx("--version").encode(), *inputs)

    def build(output: Path) -> None:
        # As one translation unit the standard headers are parsed once, and the checker inlines into hooks.
        unit = "".join(f'#include "{path}"\n' for path in sources)
        stubs = output.with_suffix(".cpp")
        stubs.write_text(_stubs_for(extension))
        _gxx(*LIBRARY_FLAGS, *DRIVER_FLAGS, f"-I{headers}", "-o", output, stubs, "-xc++", "-", source=unit)

    return build_once(folder / SONAME, build)


def build_module(source: str, checks: bool) -> Path:
    """A shared library with the kernels of this CUDA source."""
    driver = build_driver()

    def build(output: Path) -> None:
        expanded = _gxx("-E", "-std=c++20", "-nostdinc", "-undef", *NVRTC_MACROS, "-xc++", "-", source=source)
        flags = [*LIBRARY_FLAGS, *MODULE_FLAGS, *(CHECK_FLAGS if checks else ()), "-undef"]
        language = [f"-DSTAND_IN_CHECKS={int(checks)}", "-include", HERE / "language.h"]
        _gxx(*flags, *language, "-o", output, "-xc++", "-", "-xnone", driver, source=translate(expanded))

    return build_once(driver.with_name(f"{_digest(source.encode(), bytes([checks]))}.so"), build)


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
        raise CompileError(done.stderr)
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
