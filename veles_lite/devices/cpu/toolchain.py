"""Source text to a shared library, with the clang and the linkers inside the `ziglang` package.

They are called directly. `zig cc` would first build a C library, which takes up to minutes.
"""

import functools
import hashlib
import platform
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ziglang

from veles_lite.devices import cache, host, temporary
from veles_lite.devices.cpu import builtins
from veles_lite.devices.device import CompileError, NeedsOpenCLError
from veles_lite.errors import DeviceError

POOL_FILE = "veles_pool.dll"
"""On Windows, kernels find the pool's library by this name."""

_HERE = Path(__file__).parent
_ZIG = Path(ziglang.__file__).with_name("zig.exe" if sys.platform == "win32" else "zig")
_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
_TRIPLES = {"linux": "{}-linux-gnu", "darwin": "{}-apple-macos11", "win32": "{}-pc-windows-msvc"}
_COMMON = ("--no-default-config", "-O2", "-fomit-frame-pointer", "-fno-stack-protector", "-fno-math-errno", "-w")
# Work-items run one after another, so no call is convergent. As such, veles_work_item couldn't move out of a loop.
_OPENCL = ("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-fno-convergent-functions")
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
        # Where gcc is installed, Arm's atomics would become calls into its library, which we don't link.
        arm = [f"-mcpu={processor}", "-mno-outline-atomics"]
        self._flags += x86 if architecture == "x86_64" else arm
        self._flags += [] if system == "win32" else ["-fPIC"]
        self._plan = plan = _plan(*self._flags, *_OPENCL)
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

    @property
    def has_amx(self) -> bool:
        """Only on Linux is it known how to ask for it."""
        return self.system == "linux" and {"+amx-tile", "+amx-bf16", "+amx-int8"} <= {*self.features}

    @property
    def sums_pairs(self) -> bool:
        return "+avx2" in self._all_features and "uint8" not in self.dot_types

    @functools.cached_property
    def identity(self) -> str:
        """All that the machine code depends on, besides its source."""
        return " ".join([self.version, *self._flags, *_OPENCL, self.processor, *self.features])

    @functools.cached_property
    def header_digest(self) -> str:
        """Stands for what `build_kernels` adds to a source, which a cached kernel needn't wait for."""
        files = [_HERE / "work_items.cl", *(_HERE / "builtins" / name for name in ("__init__.py", *builtins.FILES))]
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()

    def build_kernels(self, sources: Sequence[str]) -> bytes:
        """One library, in which `entry_name(i)` runs source i.

        One process compiles them all, but each by itself, so a kernel's code doesn't depend on the others.
        """
        with _workspace() as folder:
            for place, source in enumerate(sources):
                text = f"#define _VELES_NAME {entry_name(place)}\n{_with_header(source)}"
                (folder / f"{place}.cl").write_text(text, encoding="utf-8", errors="replace")
            files = (f"{place}.cl" for place in range(len(sources)))
            _zig("clang", *_compiler_options(self._plan), *files, folder=folder)
            return self._link(folder, [f"{place}.o" for place in range(len(sources))])

    def unset_variables(self, source: str) -> list[tuple[str, str, str]]:
        """The file, the line and the name of each variable that a kernel is sure to read before it has set it."""
        flags = [flag for flag in self._flags if flag != "-w"]
        warnings = "-Wno-everything", "-Wuninitialized", "-Wno-sometimes-uninitialized"
        report = _zig("clang", *flags, *_OPENCL, *warnings, "-fsyntax-only", "-", text=_with_header(source))
        return re.findall(r"^(.+):(\d+):\d+: warning: variable '(\w+)' is uninitialized when used", report, re.M)

    def pool_text(self) -> str:
        return _with_includes("pool.c")

    def build(self, text: str) -> bytes:
        """A library from C, which has no hot loops. A cold start waits for it, and -O2 takes nearly twice as long."""
        with _workspace() as folder:
            _zig("clang", *self._flags, "-O1", "-x", "c", "-c", "-", "-o", "code.o", text=text, folder=folder)
            return self._link(folder, ["code.o"])

    def _link(self, folder: Path, objects: Sequence[str]) -> bytes:
        """Names that the code leaves open are found in the process when it is loaded."""
        if self.system == "linux":
            _zig("ld.lld", "-shared", "--threads=1", "-z", "now", *objects, "-o", "code.dll", folder=folder)
        elif self.system == "darwin":
            options = ("-dynamic", "-fallow-shlib-undefined", "-fno-compiler-rt", "-fno-ubsan-rt", "-fstrip")
            caches = ("--cache-dir", ".", "--global-cache-dir", ".")
            target = ("-target", f"{self.architecture}-macos.11.0")
            _zig("build-lib", *options, *caches, *target, *objects, "-femit-bin=code.dll", folder=folder)
        else:
            for library in _WINDOWS_IMPORTS:
                (folder / f"{library}.lib").write_bytes(_import_library(library, self.architecture))
            imports = (f"{library}.lib" for library in _WINDOWS_IMPORTS)
            _zig("lld-link", "-dll", "-noentry", "-nodefaultlib", "-out:code.dll", *objects, *imports, folder=folder)
        return (folder / "code.dll").read_bytes()

    @functools.cached_property
    def _all_features(self) -> list[str]:
        """A named x86 processor's features aren't listed, but show in the compiler's macros."""
        if self.architecture != "x86_64" or any("sse" in feature for feature in self.features):
            return self.features
        macros = _zig("clang", *self._flags, "-x", "c", "-E", "-dM", "-")
        return [f"+{name.lower()}" for name in re.findall(r"__(AVX\w*)__", macros)]


@functools.cache
def host_toolchain() -> Toolchain:
    architecture = _ARCHITECTURES.get(host.architecture())
    if architecture is None or sys.platform not in _TRIPLES or sys.maxsize < 2**32:
        raise DeviceError(
            f"The cpu device needs 64-bit x86 or Arm, and Linux, macOS or Windows. This is {platform.platform()}."
        )
    return Toolchain(architecture, sys.platform, "native")


def entry_name(place: int) -> str:
    return f"veles_entry_{place}"


def _plan(*flags: str) -> str:
    """What clang's driver would do with these flags. For "native", that names the processor and its features."""

    def ask() -> bytes:
        return _zig("clang", *flags, "-###", "-c", "-", "-o", "code.o").encode()

    try:
        # Only within one boot is the processor sure to be the same.
        boot, compiler = host.boot(), _ZIG.stat()
    except OSError:
        return ask().decode()
    return cache.fetch(f"{boot} {_ZIG} {compiler.st_size} {compiler.st_mtime_ns} {flags}", ask, cheap=True).decode()


@functools.cache
def _compiler_options(plan: str) -> Sequence[str]:
    """Those that the driver passes on. It starts a process for each file, though the compiler itself takes many."""
    command = plan[plan.index('"-cc1"') :]
    options = [re.sub(r"\\(.)", r"\1", quoted) for quoted in re.findall(r'"((?:[^"\\]|\\.)*)"', command)]
    output = options.index("-o")
    return options[:output] + options[output + 2 : -1]


def _import_library(library: str, architecture: str) -> bytes:
    """What the linker needs to know of a DLL. It is cached, since Windows is slow to start a process."""
    definition = "\n".join([f"LIBRARY {library}", "EXPORTS", *_WINDOWS_IMPORTS[library]])
    machine = "i386:x86-64" if architecture == "x86_64" else "arm64"

    def make() -> bytes:
        with _workspace() as folder:
            (folder / "imports.def").write_text(definition, "ascii")
            _zig("dlltool", "-m", machine, "-d", "imports.def", "-l", "imports.lib", folder=folder)
            return (folder / "imports.lib").read_bytes()

    return cache.fetch(f"imports {machine}\n{definition}", make, cheap=True)


def _with_header(source: str) -> str:
    """The source, after what OpenCL would supply."""
    return builtins.header(source) + _own_file("work_items.cl") + source


@contextmanager
def _workspace() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=temporary.process_folder()) as name:
            yield Path(name)
    except OSError as error:
        raise DeviceError(f"a kernel can't be built: {error}. Set TMPDIR to a folder with room.") from None


@functools.cache
def _own_file(name: str) -> str:
    return f'#line 1 "{name}"\n{(_HERE / name).read_text(encoding="utf-8")}'


def _with_includes(name: str) -> str:
    return re.sub('#include "(.+)"', lambda found: _with_includes(found[1]), _own_file(name))


def _zig(*arguments: str, text: str = "", folder: Path | None = None) -> str:
    """What the tool prints."""
    import subprocess  # a warm start needs none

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
