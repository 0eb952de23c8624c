"""NVIDIA's GPUs, through its driver and NVRTC."""

from veles_lite.devices.device import Candidate
from veles_lite.devices.forks import ForkGuard

FORKS = ForkGuard("CUDA")


def candidates() -> list[Candidate]:
    from veles_lite.devices.cuda.device import find_devices  # NVRTC alone needs no driver

    return FORKS.listing(find_devices)
