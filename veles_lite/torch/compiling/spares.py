"""Host memory for tensors. That of a dropped tensor serves again, since fresh pages are slow to get."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

from veles_lite.array import Values
from veles_lite.devices.cpu.device import CPUDevice


@dataclass(eq=False, slots=True)
class Block:
    memory: Values
    size: int
    address: int
    lease: weakref.ref[Values] | None = None
    """The array over it that a tensor holds."""


class Spares:
    """It keeps the `most` blocks that were made last. Callers take turns, and set the `lease` of what they get."""

    def __init__(self, device: CPUDevice, most: int) -> None:
        self._device, self._most = device, most
        self._blocks: list[Block] = []

    def take(self, size: int) -> Block:
        best = None
        for block in self._blocks:
            if size <= block.size and _is_free(block) and (best is None or block.size < best.size):
                best = block
        if best is None:
            in_use = [block for block in self._blocks if not _is_free(block)]
            self._blocks = in_use  # the new block supersedes the free ones, which are smaller
            memory = self._device.allocate(size)
            best = Block(memory, size, memory.ctypes.data)
            self._blocks = [best, *in_use][: self._most]
        return best


def _is_free(block: Block) -> bool:
    return block.lease is None or block.lease() is None
