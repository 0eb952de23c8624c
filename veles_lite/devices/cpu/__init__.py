"""The host's processor as a device, with no driver: clang compiles the kernels, and a thread pool runs them."""

from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.cpu.toolchain import host_toolchain
from veles_lite.devices.device import Candidate


def candidates() -> list[Candidate]:
    toolchain = host_toolchain()
    return [Candidate("cpu", f"{toolchain.processor} ({toolchain.version})", "CPU", lambda: CPUDevice(toolchain))]
