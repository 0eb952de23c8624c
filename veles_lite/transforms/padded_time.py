"""Refusing users' code that computes with the padded time of sequences, as `x / math.sqrt(x.shape[1])` does.

Python makes a plain number of that size, which no operation can tell from a constant. So the code is traced at several
lengths, and the numbers that it computes with must be the same.
"""

from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.compiler.options import Options
from veles_lite.errors import GraphError
from veles_lite.ops import Value, elementwise
from veles_lite.ops.graph import emit
from veles_lite.ops.leaves import Load
from veles_lite.ops.recording import WATCHER, watching
from veles_lite.ops.sizes import Lengths, Marked, Samples, Steps
from veles_lite.transforms.places import is_ours
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.trees import leaves_of, map_leaves


def is_users(function: object) -> bool:
    return not is_ours(getattr(function, "__module__", None))


def refuse_padded_time(options: Options, run: Callable[[Trace, Any], object], inputs: Any) -> bool:
    """`run` is given other traces, and trees like `inputs`. The result says whether there was anything to check."""
    shapes = (leaf.shape for leaf in leaves_of(inputs) if isinstance(leaf, Value))
    steps = {int(size) for shape in shapes for size in shape if isinstance(size, Steps) and size.lengths is not None}
    if min(steps, default=0) < 2 or WATCHER.get() is not None:
        return False

    def numbers(shorter: int) -> _Numbers:
        trace, watcher = Trace(Options(options.device, dtype=options.dtype)), _Numbers()
        token = WATCHER.set(watcher)
        try:
            with untraced(), trace.at():
                run(trace, _shortened(inputs, steps, shorter))
        finally:
            WATCHER.reset(token)
        return watcher

    # `steps // 2` may stay the same for one step fewer, and half of them may be too few for a kernel.
    if any(_differ(numbers, shorter) for shorter in {1, min(steps) // 2}):
        raise GraphError(
            "it computes with a size that counts padding, such as x.size or x.shape[1] + 1, and sequences may end "
            "early. Use ops.mean, count each one's steps with ops.sum(ops.ones_like(x), axis=1), and number them with "
            "ops.arange(x.shape[1])."
        )
    return True


class _Numbers:
    """Collects the plain numbers and arrays among operands and indices, and the unmarked sizes of batches."""

    def __init__(self) -> None:
        self.found: list[Values] = []

    def looks_into(self, layer: object) -> bool:
        return is_users(getattr(layer, "forward", None))

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return watching(self)(lambda *arguments, **keywords: function(*arguments, **keywords))

    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None:
        key = arguments[1] if name == "index" and isinstance(arguments[1], tuple) else ()
        # Other operations' integers are shapes, which may differ.
        takes_integers = name in ("index", "asarray", "full", "arange") or hasattr(elementwise, name)
        numbers: list[object] = []
        for item in (*(arguments[1:] if name == "full" else arguments), *key, *options.values()):
            if isinstance(item, slice):
                numbers += item.start, item.stop, item.step
            elif isinstance(item, np.ndarray | Real) and (takes_integers or not isinstance(item, Integral)):
                numbers.append(item)
        if isinstance(result, Value) and any(isinstance(size, Samples) for size in result.shape):
            numbers += result.shape
        self.found += (np.array(item) for item in numbers if item is not None and not isinstance(item, Marked))

    def agrees_with(self, other: "_Numbers") -> bool:
        """Arrays may differ in length, as tables of positions do."""
        for ours, theirs in zip(self.found, other.found, strict=True):
            common = tuple(map(slice, map(min, ours.shape, theirs.shape)))
            if not np.array_equal(ours[common], theirs[common], equal_nan=True):
                return False
        return True


def _differ(numbers: Callable[[int], _Numbers], shorter: int) -> bool:
    try:
        usual, other = numbers(0), numbers(shorter)
        # A loop over the steps makes more numbers, and Python's own random ones differ at one length too.
        return len(usual.found) == len(other.found) and not usual.agrees_with(other) and usual.agrees_with(numbers(0))
    except Exception:  # a user's code may work at its own sizes only
        return False


def _shortened(inputs: Any, steps: set[int], shorter: int) -> Any:
    """A target or a mask may have the time as a plain second axis."""
    sizes: dict[int, Steps] = {}

    def placeholder(leaf: object) -> object:
        if not isinstance(leaf, Value):
            return leaf
        shape = [*leaf.shape]
        for axis, size in enumerate(shape):
            if isinstance(size, Steps) and size in steps:
                shape[axis] = sizes.setdefault(int(size), Steps(size - shorter, Lengths(leaf.shape[0])))
            elif axis == 1 and size in steps:
                shape[axis] = size - shorter
        return emit(Load(Array()), (), tuple(shape), leaf.dtype)

    return map_leaves(placeholder, inputs)
