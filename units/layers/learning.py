"""What layers with parameters share: setting them up, and taking values that a user gave."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Array, Shape
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.layer import Layer

Start = Callable[[np.random.Generator, Shape], ArrayLike]


def uniform(bound: float) -> Start:
    return lambda random, shape: random.uniform(-bound, bound, shape)


def filled(value: float) -> Start:
    return lambda _, shape: np.full(shape, value)


class Learning(Layer):
    STATISTICS: ClassVar[tuple[str, ...]] = ()
    """The part of `STATE` that no optimizer trains."""

    def _set_up(self, name: str, shape: Shape, start: Start) -> None:
        """Give an array of `STATE` its first values, unless it has values already or is None."""
        array = self.state().get(name)
        if array is None:
            return
        if not array.allocated:
            array.allocate(shape, self.dtype)
            # Rounded to float32 first, so that a float64 reference starts from the same values.
            array.write(np.asarray(start(self.random(*name.encode()), shape), np.float32))
        elif array.shape != shape:
            raise BadFormatError(
                f"its {name} array is {shape_text(array.shape)}, but a {shape_text(self.input.shape)} input needs "
                f"{shape_text(shape)}."
            )
        elif array.dtype.kind != "f":
            values = array.read()
            array.allocate(shape, self.dtype)
            array.write(values)

    def state(self) -> dict[str, Array]:
        # Plain values may have been assigned in an array's place.
        for name in self.STATE:
            given, trained = getattr(self, name), name not in self.STATISTICS
            if given is not None and not isinstance(given, Tensor if trained else Array):
                values = given.read() if isinstance(given, Array) else given
                setattr(self, name, Tensor(values, owner=self) if trained else Array(values))
        return super().state()
