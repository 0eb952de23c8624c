"""Finding a user's `forward` that computes with a padded size, as in `x.sum(0) / len(x)`.

Python makes a plain number of such a size, which no operation can tell from a constant. So `forward` is traced at two
sizes, and the numbers that it computes with must be the same.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real

import numpy as np

from veles_lite.ops import elementwise
from veles_lite.ops.recording import WATCHER
from veles_lite.ops.sizes import Padded
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.recordings import BATCHES, Tracing, sample_specs


class _Numbers:
    """Collects the plain numbers among operands and indices. Other integers are shapes, which may differ."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def looks_into(self, layer: object) -> bool:
        return _has_own_forward(layer)

    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None:
        key = arguments[1] if name == "index" and isinstance(arguments[1], tuple) else ()
        takes_integers = name in ("index", "asarray", "full") or hasattr(elementwise, name)
        for item in (*(arguments[1:] if name == "full" else arguments), *key, *options.values()):
            number = item.item() if isinstance(item, np.ndarray) and not item.ndim else item
            if isinstance(number, Real) and not isinstance(number, Padded):
                self.found += [f"{name} {number}"] * (takes_integers or not isinstance(number, Integral))


def computes_with_a_padded_size(unit: Layer | Loss) -> bool:
    """The unit is initialized."""
    if not _has_own_forward(unit):
        return False
    function: Callable[..., object]
    if isinstance(unit, Loss):
        function, kinds = unit.forward, sample_specs([unit.input, unit.target])
    elif any(isinstance(part, Layer) and part.is_opaque() for part in (unit, *unit.sub_layers().values())):
        return False  # tracing it would shape its kernels anew
    else:
        function, kinds = unit.apply, sample_specs(unit.input_arrays())

    def numbers(tracing: Tracing) -> list[str]:
        token = WATCHER.set(watcher := _Numbers())
        try:
            for training in (False, True):
                with tracing(training) as inputs:
                    function(*inputs)
        finally:
            WATCHER.reset(token)
        return watcher.found

    usual, other = Tracing(kinds, BATCHES[0]), Tracing(kinds, BATCHES[1], shorter=1)
    try:
        first, second = numbers(usual), numbers(other)
        # A loop over the steps makes more numbers, and Python's own random ones differ at one size too.
        return len(first) == len(second) and first != second and first == numbers(usual)
    except Exception:  # a user's code may work at its own sizes only
        return False


def _has_own_forward(unit: object) -> bool:
    return isinstance(unit, Layer | Loss) and not type(unit).forward.__module__.startswith("veles_lite.")
