"""Calls to NVIDIA's driver through cuda-bindings, which raise where they fail."""

from typing import Any

from cuda.bindings import driver as cu

from veles_lite.errors import DeviceError


class DriverError(DeviceError):
    def __init__(self, text: str, out_of_memory: bool = False) -> None:
        super().__init__(text)
        self.out_of_memory = out_of_memory


def call(name: str, *arguments: object) -> Any:
    """The function's one result, if it has any."""
    status, *results = getattr(cu, name)(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        text = (cu.cuGetErrorString(status)[1] or status.name.encode()).decode()
        raise DriverError(f"{name} failed: {text}", status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
    return results[0] if results else None


def attribute(index: int, name: str) -> int:
    kind = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", kind, call("cuDeviceGet", index)))


def device_name(index: int) -> str:
    return str(call("cuDeviceGetName", 256, call("cuDeviceGet", index)).partition(b"\0")[0].decode())
