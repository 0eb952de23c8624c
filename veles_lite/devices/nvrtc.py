"""CUDA C++ to machine code, with NVIDIA's run-time compiler. It needs no driver and no toolkit."""

from typing import Any

from cuda.bindings import nvrtc

from veles_lite.errors import DeviceError

INSTALL_NVRTC_12 = "pip install 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12"


def version() -> str:
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except (RuntimeError, OSError):
        raise DeviceError("NVRTC's library is missing. Install it with: pip install nvidia-cuda-nvrtc") from None
    return f"{major}.{minor}"


def compile_cubin(source: str, architecture: int, *options: str) -> tuple[bytes, str]:
    """A cubin for one architecture, such as 90, and the compiler's log.

    A cubin, because a driver refuses PTX that is newer than itself.
    """
    supported = nvrtc.nvrtcGetSupportedArchs()[1]
    if architecture not in supported:
        older = f"Older cards need NVRTC 12: {INSTALL_NVRTC_12}"
        advice = older if architecture < max(supported) else "Upgrade cuda-bindings and nvidia-cuda-nvrtc."
        raise DeviceError(f"NVRTC {version()} can't compile for sm_{architecture}. {advice}")
    flags = [flag.encode() for flag in (f"--gpu-architecture=sm_{architecture}", "--std=c++17", *options)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            errors = [line for line in log.splitlines() if "error" in line]
            raise DeviceError("a kernel doesn't compile:\n" + "\n".join(errors or [log or status.name]))
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: object, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    get(program, buffer)
    return bytes(buffer)
