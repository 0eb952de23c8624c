"""The shapes of products on Intel's AMX. See ocl/cpu/amx.cl. None of this has been timed."""

from typing import Any, NamedTuple

from veles_lite.compiler.products.cpu.tiles import divisors
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Words
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import ceil_div

SIDE = 16
"""The most rows of one of its registers, and the most words in a row."""
# With less, loading the weights takes longer than vectors would to multiply them.
FEWEST_ROWS, _FEWEST_WORDS = 8, 4


class PixelTile(NamedTuple):
    """Two rows of pixels, or two halves of one."""

    cycles: float
    """For one sample and group."""
    rows: int
    columns: int
    depth: int

    def constants(self) -> dict[str, Any]:
        return constants(self.rows * self.columns // 2, self.depth)


def multiplies(target: Target, words: Words) -> bool:
    return target.has_amx and words in (Words.BFLOAT16, Words.UINT8)


def vectors(target: Target) -> int:
    """In a row of the sums."""
    return 2 * SIDE // target.width


def constants(rows: int = SIDE, depth: int = SIDE) -> dict[str, object]:
    return {"AMX": True, "AMX_ROWS": rows, "AMX_DEPTH": depth}


def pixel_tile(target: Target, geometry: Correlation, words: Words) -> PixelTile | None:
    """The fastest for a correlation whose channels count words, if AMX suits that."""
    run = geometry.channels * (geometry.x.kernel if geometry.x.dilation == geometry.x.up == 1 else 1)
    depth = max(divisor for divisor in divisors(run) if divisor <= SIDE)
    rows, columns = (ceil_div(axis.target, axis.up) for axis in (geometry.y, geometry.x))
    if not multiplies(target, words) or depth < _FEWEST_WORDS or rows * columns < FEWEST_ROWS:
        return None
    steps, blocks = geometry.taps * geometry.channels / depth, ceil_div(geometry.filters, 2 * SIDE)

    def tile(tall: int, half: int) -> PixelTile:
        """A multiply takes a cycle for each row, and so does a load."""
        wide = 2 * half // tall
        cycles = steps * max(4 * half, 2 * (half + depth)) + 8 * half + 60
        return PixelTile(blocks * ceil_div(rows, tall) * ceil_div(columns, wide) * cycles, tall, wide, depth)

    return min(tile(tall, half) for tall in (1, 2) for half in range(1, SIDE + 1))
