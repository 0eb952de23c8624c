"""Source text to a shared library, with the clang and the linkers inside the `ziglang` package.

They are called directly. `zig cc` would first build a C library, which takes up to minutes.
"""

import functools
import hashlib
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import ziglang

from veles_lite.devices import temporary
from veles_lite.devices.cpu import builtins
from veles_lite.devices.device import CompileError, NeedsOpenCLError
from veles_lite.errors import DeviceError

POOL_FILE = "veles_pool.dll"
"""On Windows, kernels find the pool's library by this name."""

_HERE = Path(__file__).parent
_ZIG = Path(ziglang.__file__).with_name("zig")
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_TRIPLES = {"linux": "{}-linux-gnu", "darwin": "{}-apple-macos11", "win32": "{}-pc-windows-msvc"}
_COMMON = ("--no-default-config", "-O2", "-fomit-frame-pointer", "-fno-stack-protector", "-fno-math-errno", "-w")
_OPENCL = ("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc")
_DOTS = {
    "+avx512bf16": "bfloat16",
    "+bf16": "bfloat16",
    "+avx512vnni": "uint8",
    "+avxvnni": "uint8",
    "+dotprod": "int8",
}
_WINDOWS_IMPORTS = {
    "kernel32.dll": ("SwitchToThread", "TlsAlloc", "TlsGetValue", "TlsSetValue"),
    "ntdll.dll": ("__chkstk",),
    "ucrtbase.dll": ("memcpy", "memmove", "memset", *builtins.LIBM),
    POOL_FILE: ("veles_work_item",),
}


class Toolchain:
    """Compiles for one processor, which clang knows as `processor`, or for "native"."""

    def __init__(self, architecture: str, system: str, processor: str) -> None:
        self.architecture, self.system = architecture, system
        self._flags = [*_COMMON, f"--target={_TRIPLES[system].format(architecture)}"]
        # Left to itself, clang cuts vectors of 16 floats in two for most of Intel's processors.
        x86 = [f"-march={processor}", "-mprefer-vector-width=512"]
        self._flags += x86 if architecture == "x86_64" else [f"-mcpu={processor}"]
        self._flags += [] if system == "win32" else ["-fPIC"]
        plan = _zig("clang", *self._flags, "-###", "-x", "c", "-c", "-")
        self.version = "clang " + re.findall(r"clang version (\S+)", plan)[0]
        self.processor: str = re.findall(r'"-target-cpu" "(.+?)"', plan)[0]
        # For "native" these are what the processor reports, so they tell apart the nodes that share a cache.
        self.features = sorted(re.findall(r'"-target-feature" "(.+?)"', plan))

    @property
    def width(self) -> int:
        """Floats in the widest vector register."""
        return 16 if "+avx512f" in self._all_features else 8 if "+avx" in self._all_features else 4

    @property
    def dot_types(self) -> frozenset[str]:
        # Intel's cores have the instruction for bfloat16 too, but it multiplies half as fast as their float32.
        slow = () if self.processor.startswith("znver") else ("+avx512bf16",)
        return frozenset(_DOTS[feature] for feature in _DOTS if feature in self._all_features and feature not in slow)

    @functools.cached_property
    def identity(self) -> str:
        """All that the machine code depends on, besides its source."""
        return " ".join([self.version, *self._flags, self.processor, *self.features])

    @functools.cached_property
    def header_digest(self) -> str:
        """Stands for what `kernel_text` adds, which a cached kernel needn't wait for."""
        files = [_HERE / "work_items.cl", *(_HERE / "builtins" / name for name in ("__init__.py", *builtins.FILES))]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

    def kernel_text(self, source: str) -> str:
        """The source, after what OpenCL would supply."""
        return builtins.header(source) + _own_file("work_items.cl") + source

    def build_kernel(self, text: str) -> bytes:
        return self.build(text, _OPENCL)

    def pool_text(self) -> str:
        return _own_file("pool.c").replace('#include "system.h"', _own_file("system.h"))

    def build(self, text: str, language: Sequence[str] = ("-x", "c")) -> bytes:
        try:
            with tempfile.TemporaryDirectory(dir=temporary.process_folder()) as name:
                folder = Path(name)
                _zig("clang", *self._flags, *language, "-c", "-", "-o", "code.o", text=text, folder=folder)
                self._link(folder)
                return (folder / "code.dll").read_bytes()
        except OSError as error:
            raise DeviceError(f"a kernel can't be built: {error}. Set TMPDIR to a folder with room.") from None

    def _link(self, folder: Path) -> None:
        """Names that the code leaves open are found in the process when it is loaded."""
        if self.system == "linux":
            _zig("ld.lld", "-shared", "--threads=1", "-z", "now", "code.o", "-o", "code.dll", folder=folder)
        elif self.system == "darwin":
            options = ("-dynamic", "-fallow-shlib-undefined", "-fno-compiler-rt", "-fno-ubsan-rt", "-fstrip")
            caches = ("--cache-dir", ".", "--global-cache-dir", ".")
            target = ("-target", f"{self.architecture}-macos.11.0")
            _zig("build-lib", *options, *caches, *target, "code.o", "-femit-bin=code.dll", folder=folder)
        else:
            machine = "i386:x86-64" if self.architecture == "x86_64" else "arm64"
            for library, names in _WINDOWS_IMPORTS.items():
                (folder / "imports.def").write_text("\n".join([f"LIBRARY {library}", "EXPORTS", *names]), "ascii")
                _zig("dlltool", "-m", machine, "-d", "imports.def", "-l", f"{library}.lib", folder=folder)
            imports = (f"{library}.lib" for library in _WINDOWS_IMPORTS)
            _zig("lld-link", "-dll", "-noentry", "-nodefaultlib", "-out:code.dll", "code.o", *imports, folder=folder)

    @functools.cached_property
    def _all_features(self) -> list[str]:
        """A named x86 processor's features aren't listed, but show in the compiler's macros."""
        if self.architecture != "x86_64" or any("sse" in feature for feature in self.features):
            return self.features
        macros = _zig("clang", *self._flags, "-x", "c", "-E", "-dM", "-")
        return [f"+{name.lower()}" for name in re.findall(r"__(AVX\w*)__", macros)]


@functools.cache
def host_toolchain() -> Toolchain:
    architecture = _ARCHITECTURES.get(platform.machine().lower())
    if architecture is None or sys.platform not in _TRIPLES or sys.maxsize < 2**32:
        raise DeviceError(
            f"The cpu device needs 64-bit x86 or Arm, and Linux, macOS or Windows. This is {platform.platform()}."
        )
    return Toolchain(architecture, sys.platform, "native")


@functools.cache
def _own_file(name: str) -> str:
    return f'#line 1 "{name}"\n{(_HERE / name).read_text(encoding="utf-8")}'


def _zig(*arguments: str, text: str = "", folder: Path | None = None) -> str:
    """What the tool prints."""
    try:
        done = subprocess.run(
            [_ZIG, *arguments],
            input=text,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        raise DeviceError(f"The compiler doesn't start ({error}). Try: pip install --force-reinstall ziglang") from None
    if not done.returncode:
        return done.stdout
    errors = "\n".join(line for line in done.stdout.splitlines() if "error:" in line)
    if "a barrier among several work-items" in errors:
        raise NeedsOpenCLError("its kernel has a barrier in work-groups of more than one work-item.")
    raise CompileError(f"a kernel doesn't compile:\n{errors or done.stdout or f'exit status {done.returncode}'}")
