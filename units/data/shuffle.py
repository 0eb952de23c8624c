"""A shuffle that needs no table, so that every backend finds the same sample at the same position.

A Feistel network permutes the numbers of 2 × `half_bits` bits. Applying it again to each result that is too large
narrows that to a permutation of the samples. ocl/training/shuffle.cl is the same, for kernels.
"""

import numpy as np

from veles_lite.array import Values
from veles_lite.bits import scramble

ROUNDS = 8


def half_bits(count: int) -> int:
    # Halves of very few bits would shuffle unevenly.
    return max(4, ((count - 1).bit_length() + 1) // 2)


def shuffled(positions: Values, count: int, key: int) -> Values:
    bits = half_bits(count)
    mask = (1 << bits) - 1
    round_keys = scramble(np.arange(ROUNDS, dtype=np.uint32) + np.uint32(key))
    indices = positions.astype(np.uint32)
    pending = np.ones(len(indices), bool)
    while pending.any():
        left, right = indices[pending] >> bits, indices[pending] & mask
        for round_key in round_keys:
            left, right = right, left ^ (scramble(right ^ round_key) & mask)
        indices[pending] = left << bits | right
        pending = indices >= count
    return indices.astype(np.int32)
