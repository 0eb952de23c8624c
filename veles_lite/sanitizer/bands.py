"""Guard bands: memory on both sides of a buffer, filled with a pattern that no kernel may change."""

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.device import Buffer, KernelDevice
from veles_lite.kernels.launch import round_up

UNWRITTEN = 0xFF
"""The byte that fills what a kernel has yet to write. It makes NaN of floats, and -1 of integers."""
_PAGE = 4096  # no driver asks for more alignment
_WIDEST_BAND = 2**20


def marker(dtype: np.dtype[Any], number: int = 0) -> Values:
    """Eight bytes that are a signalling NaN, which any arithmetic changes.

    Each array of a launch has its own number, or a copy from one band into another would go unseen.
    """
    low = (0x5A + number) % 256
    if dtype.char in "dD":
        return np.array([0xFFF5_A5A5_A5A5_A500 + low], np.uint64).view(np.uint8)
    return np.array([0xFFA5_A500 + low] * 2, np.uint32).view(np.uint8)


class BandedBuffer:
    """`buffer` has `size` bytes. Its bands are as long as itself, within limits, so a wrong stride lands in them."""

    def __init__(self, device: KernelDevice, size: int, allocate: Callable[[int], Buffer] | None = None) -> None:
        self._device, self.size = device, size
        self.band = round_up(min(max(size, 1), _WIDEST_BAND), _PAGE)
        self._total = round_up(size + 2 * self.band, _PAGE)
        self._whole = (allocate or device.allocate)(self._total)
        self.buffer = device.region(self._whole, self.band, max(size, 1))

    def fill(self, contents: Values | int, pattern: Values) -> None:
        """With bytes, between bands that repeat a pattern of eight."""
        self._filled = np.full(self._total // 8, pattern.view(np.uint64)[0]).view(np.uint8)
        self._filled[self.band : self.band + self.size] = contents
        self._device.upload(self._whole, self._filled)

    def read(self) -> tuple[Values, Values]:
        """Its bytes, and the offsets from its start of those in the bands that have changed."""
        now = np.empty(self._total, np.uint8)
        self._device.download(self._whole, now)
        inside, changed = slice(self.band, self.band + self.size), now != self._filled
        changed[inside] = False
        return now[inside], np.flatnonzero(changed) - self.band


def stray_write(offsets: Values, itemsize: int, array: str) -> str:
    """For a message: what was written at these offsets from an array's start, all of which lie outside it."""
    indices = np.unique(offsets // itemsize)
    where = "past the end"
    if indices[0] < 0:
        indices, where = indices[indices < 0], "before the start"
    if len(indices) == 1:
        return f"wrote 1 value {where} of {array}, at index {indices[0]}"
    return f"wrote {len(indices)} values {where} of {array}, at indices from {indices[0]} to {indices[-1]}"
