"""Finding a user's `forward` that computes with a padded size, as in `x.sum(0) / len(x)`.

Python makes a plain number of such a size, which no operation can tell from a constant. So `forward` is traced at two
sizes, and the numbers that it computes with must be the same.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from numbers import Integral, Real

import numpy as np

from veles_lite.array import Values
from veles_lite.ops import Value, elementwise
from veles_lite.ops.recording import WATCHER
from veles_lite.ops.sizes import BatchSize, Padded
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.loss import Loss
from veles_lite.units.networks.recordings import BATCHES, Tracing, sample_specs


class _Numbers:
    """Collects the plain numbers and arrays among operands and indices. Other integers are shapes, which may differ.

    With `over_time`, only the steps differ. It then also collects bounds, and the unmarked sizes of batches.
    """

    def __init__(self, over_time: bool) -> None:
        self.found: list[Values] = []
        self._over_time = over_time

    def looks_into(self, layer: object) -> bool:
        return _has_own_code(layer)

    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None:
        key = arguments[1] if name == "index" and isinstance(arguments[1], tuple) else ()
        takes_integers = name in ("index", "asarray", "full") or hasattr(elementwise, name)
        items = [*(arguments[1:] if name == "full" else arguments), *key, *options.values()]
        self.found += (item for item in items if isinstance(item, np.ndarray))
        if self._over_time:
            takes_integers |= name == "arange"
            self.found += map(np.array, _extents(items, result))
        for item in items:
            if isinstance(item, Real) and not isinstance(item, Padded):
                self.found += [np.array(item)] * (takes_integers or not isinstance(item, Integral))

    def agrees_with(self, other: "_Numbers") -> bool:
        """Arrays may differ in length, as tables of positions do."""
        for ours, theirs in zip(self.found, other.found, strict=True):
            common = tuple(map(slice, map(min, ours.shape, theirs.shape)))
            if not np.array_equal(ours[common], theirs[common], equal_nan=True):
                return False
        return True


def _extents(items: Sequence[object], result: object) -> Iterator[object]:
    sizes = [bound for item in items if isinstance(item, slice) for bound in (item.start, item.stop, item.step)]
    if isinstance(result, Value) and any(isinstance(size, BatchSize) for size in result.shape):
        sizes += result.shape
    yield from (size for size in sizes if size is not None and not isinstance(size, Padded))


def computes_with_a_padded_size(unit: Layer | Loss) -> bool:
    """The unit is initialized."""
    if not _has_own_code(unit):
        return False
    function: Callable[..., object]
    if isinstance(unit, Loss):
        function, kinds = partial(_forward_and_predict, unit), sample_specs([unit.input, unit.target])
    elif any(isinstance(part, Layer) and part.is_opaque() for part in (unit, *unit.sub_layers().values())):
        return False  # tracing it would shape its kernels anew
    else:
        function, kinds = unit.apply, sample_specs(unit.input_arrays())
    usual = Tracing(kinds, BATCHES[0])
    # `steps // 2` may stay the same for one step fewer, and half of them may be too few for a kernel.
    shorter = {1, max(1, min(usual.steps) // 2)} if usual.steps else set()
    others = [Tracing(kinds, BATCHES[1]), *(Tracing(kinds, BATCHES[0], steps) for steps in shorter)]
    return any(_numbers_differ(function, usual, other) for other in others)


def _forward_and_predict(loss: Loss, output: object, target: object) -> None:
    loss.forward(output, target)
    loss.predict(output)


def _numbers_differ(function: Callable[..., object], usual: Tracing, other: Tracing) -> bool:
    def numbers(tracing: Tracing) -> _Numbers:
        token = WATCHER.set(watcher := _Numbers(over_time=bool(other.shorter)))
        try:
            for training in (False, True):
                with tracing(training) as inputs:
                    function(*inputs)
        finally:
            WATCHER.reset(token)
        return watcher

    try:
        first, second = numbers(usual), numbers(other)
        # A loop over the steps makes more numbers, and Python's own random ones differ at one size too.
        comparable = len(first.found) == len(second.found)
        return comparable and not first.agrees_with(second) and first.agrees_with(numbers(usual))
    except Exception:  # a user's code may work at its own sizes only
        return False


def _has_own_code(unit: object) -> bool:
    if not isinstance(unit, Layer | Loss):
        return False
    methods = [unit.forward, unit.predict] if isinstance(unit, Loss) else [unit.forward]
    return not all(method.__module__.startswith("veles_lite.") for method in methods)
