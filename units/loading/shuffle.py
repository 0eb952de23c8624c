"""A shuffle that needs no table, so that every backend finds the same sample at the same position.

A Feistel network permutes the numbers of 2 × `half_bits` bits. Applying it again to each result that is too large
narrows that to a permutation of the samples. ocl/training/shuffle.cl is the same, for kernels.
"""

import numpy as np

from veles_lite.array import Values
from veles_lite.bits import scramble

ROUNDS = 8
# Halves of very few bits would shuffle unevenly.
_FEWEST_BITS = 4


def half_bits(count: int) -> int:
    return max(_FEWEST_BITS, ((count - 1).bit_length() + 1) // 2)


def shuffled(positions: Values, count: int, key: int) -> Values:
    bits = half_bits(count)
    mask = (1 << bits) - 1
    round_keys = scramble(np.arange(ROUNDS, dtype=np.uint32) + np.uint32(key))

    def permuted(numbers: Values) -> Values:
        left, right = numbers >> bits, numbers & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(right ^ round_key) & mask)
        return left << bits | right

    # Of the fewest bits, most results are too large, and a table spares permuting them again and again.
    step = permuted(np.arange(1 << 2 * bits, dtype=np.uint32)).take if bits == _FEWEST_BITS else permuted
    indices = step(positions.astype(np.uint32))
    while (pending := indices >= count).any():
        indices[pending] = step(indices[pending])
    return indices.astype(np.int32)
