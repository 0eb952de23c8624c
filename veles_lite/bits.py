"""Random bits without a generator, so that every backend draws the same. ocl/random/bits.cl is the twin."""

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values


def scramble(numbers: ArrayLike) -> Values:
    """The finishing step of MurmurHash3, on 32 bits."""
    x: Values = np.atleast_1d(numbers).astype(np.uint32)
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    x ^= x >> 16
    return x


def mix(key: ArrayLike, counter: ArrayLike) -> Values:
    """New bits for each counter under a key. They may serve as a key in turn."""
    return scramble(np.asarray(key).astype(np.uint32) ^ scramble(np.asarray(counter) + 1))
