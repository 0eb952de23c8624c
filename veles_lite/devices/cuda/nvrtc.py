"""CUDA C++ to machine code, with NVIDIA's run-time compiler. It needs no driver and no toolkit."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any

from cuda.bindings import nvrtc

from veles_lite.devices.device import CompileError
from veles_lite.errors import DeviceError

_PACKAGES = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}


def install(major: int) -> str:
    return f"pip install '.[cuda{major}]' in a checkout"


@functools.cache
def version() -> str:
    wanted = int(metadata.version("cuda-bindings").partition(".")[0])
    _load_first(wanted)
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise DeviceError(f"NVRTC's library is missing. Install it with: {install(wanted)}") from None
    return f"{major}.{minor}"


def _load_first(major: int) -> None:
    """Left to itself, cuda-bindings takes the newest NVRTC that is installed, whichever CUDA it was built for.

    NVRTC opens its built-ins by their name alone, and some wheels don't tell the loader where those lie.
    """
    windows = sys.platform == "win32"
    builtins = f"nvrtc-builtins64_{major}*.dll" if windows else f"libnvrtc-builtins.so.{major}.*"
    library = f"nvrtc64_{major}0_0.dll" if windows else f"libnvrtc.so.{major}"
    package = next(iter(metadata.distributions(name=_PACKAGES.get(major, _PACKAGES[13]))), None)
    files = (package and package.files) or []
    for pattern in (builtins, library):
        for file in files:
            if file.match(pattern):
                ctypes.CDLL(str(file.locate()))


def compile_cubin(source: str, architecture: int, *options: str) -> tuple[bytes, str]:
    """A cubin for one architecture, such as 90, and the compiler's log.

    A cubin, because a driver refuses PTX that is newer than itself.
    """
    loaded, supported = version(), nvrtc.nvrtcGetSupportedArchs()[1]
    if architecture not in supported:
        older = f"Older cards need NVRTC 12: {install(12)}"
        advice = older if architecture < max(supported) else f"Newer cards need: {install(13)}, with --upgrade"
        raise DeviceError(f"NVRTC {loaded} can't compile for sm_{architecture}. {advice}")
    return _compile(source, f"sm_{architecture}", options, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)


def compile_ptx(source: str, architecture: int, *options: str) -> str:
    """For looking at a kernel, or only checking it."""
    version()
    ptx, _ = _compile(source, f"compute_{architecture}", options, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    return ptx.rstrip(b"\0").decode()


def _compile(source: str, target: str, options: Sequence[str], get_size: Any, get: Any) -> tuple[bytes, str]:
    flags = [flag.encode() for flag in (f"--gpu-architecture={target}", "--std=c++17", *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line]
            raise CompileError("a kernel doesn't compile:\n" + "\n".join(errors or [log or status.name]))
        return _fetch(program, get_size, get), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: object, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
