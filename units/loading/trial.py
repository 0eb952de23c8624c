"""What a loader's kernel must give when it is tried on a driver. See veles_lite/trust/trials.py."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from veles_lite.array import Array, Values

_TOLERANCE = 1e-3


@dataclass
class ExpectedBatch:
    owner: object
    serve: Callable[[], Mapping[Array, Values]]
    """Gives the first rows of each array."""
    seconds: float = 0.0
    free_inputs: tuple[Array, ...] = ()

    def mismatch(self, before: Mapping[Array, Values], after: Mapping[Array, Values]) -> str | None:
        for array, expected in self.serve().items():
            if array in after:  # unless a subclass brings its own kernel
                actual, tolerance = after[array][: len(expected)], _TOLERANCE * (array.dtype.kind == "f")
                if not np.allclose(actual, expected.reshape(actual.shape), tolerance, tolerance, equal_nan=True):
                    return f"the kernel of {self.owner} serves a wrong batch."
        return None
