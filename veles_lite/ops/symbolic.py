"""Numbers that go by the length of each sequence, such as `x.shape[1] - 1`. They refuse to become Python's numbers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from numbers import Integral, Real
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import numpy as np

from veles_lite.array import Shape
from veles_lite.errors import BadFormatError

# To a type checker, a shape is made of ints.
if TYPE_CHECKING:
    _Number = int
else:
    _Number = object

FUNCTIONS = "add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "minimum", "maximum"
"""Those that a `Formula` may have. numpy and `ops` know them by these names."""
UFUNC_NAMES = {"absolute": "abs", "rint": "round"}
UFUNC_NAMES |= {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
UFUNC_NAMES |= {name: f"bitwise_{name}" for name in ("left_shift", "right_shift")}


def refusal(text: str) -> BadFormatError:
    """An error that also gives the line that called `ops`, if that line is a user's."""
    frame = inspect.currentframe()
    while frame is not None:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(("veles_lite.ops.", "numpy.", "einops.")):
            if module.startswith("veles_lite.") and not module.startswith("veles_lite.workflows."):
                break
            return BadFormatError(f"{text} ({frame.f_code.co_filename}, line {frame.f_lineno})")
        frame = frame.f_back
    return BadFormatError(text)


def _arithmetic(name: str, *, reflected: bool = False) -> Any:
    def apply(self: Symbolic, other: object) -> Any:
        if not isinstance(other, Symbolic | Real):
            return NotImplemented
        return Formula(name, other, self) if reflected else Formula(name, self, other)

    return apply


def _comparison(self: Symbolic, other: object) -> Any:
    if not isinstance(other, Symbolic | Real):
        return NotImplemented
    raise refusal(
        "it compares the time of sequences, which differs from sample to sample, so Python can't branch on it. "
        "Compare ops.lengths(x), and choose with ops.where. ops.padded(x) gives a plain array and its mask."
    )


def _no_number(self: Symbolic, *arguments: object, **options: object) -> NoReturn:
    raise refusal(
        "it takes the time of sequences for a Python number, but each has its own length. Loop over the steps with "
        "ops.scan, compute with the functions of ops, such as ops.sqrt and ops.arange, or with ops.lengths(x), or get "
        "a plain array and its mask from ops.padded(x)."
    )


class Symbolic(_Number):
    """As an operand, a bound or a size, it is each sample's own number."""

    namespace: ClassVar[ModuleType]
    """`ops`, which is built on these."""

    @property
    def extent(self) -> Any:
        """The number for a sequence that has no padding. Of a size, it is the entries that the axis has in memory."""
        raise NotImplementedError

    def evaluated(self, leaf: Callable[[Any], Any], namespace: ModuleType = np) -> Any:
        """Computed by the functions of `namespace`, from what `leaf` gives for the sizes in it."""
        return leaf(self)

    def leaves(self) -> Iterator[Any]:
        yield self

    def equals(self, other: Symbolic) -> bool:
        """True if they are the same for each sample. False if that isn't known."""
        raise NotImplementedError

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("subtract"), _arithmetic("subtract", reflected=True)
    __mul__, __rmul__ = _arithmetic("multiply"), _arithmetic("multiply", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("divide"), _arithmetic("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic("floor_divide"), _arithmetic("floor_divide", reflected=True)
    __mod__, __rmod__ = _arithmetic("remainder"), _arithmetic("remainder", reflected=True)
    __pow__, __rpow__ = _arithmetic("power"), _arithmetic("power", reflected=True)
    __lt__ = __le__ = __gt__ = __ge__ = _comparison
    __int__ = __index__ = __float__ = __bool__ = __round__ = __trunc__ = __array__ = _no_number
    __hash__ = object.__hash__

    def __neg__(self) -> int:
        return Formula("subtract", 0, self)

    def __eq__(self, other: object) -> Any:
        if self is other or (isinstance(other, Symbolic) and (self.equals(other) or other.equals(self))):
            return True
        return _comparison(self, other)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """numpy's functions of single elements become ours of the same name."""
        name = UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__)
        if method != "__call__" or options or not hasattr(self.namespace, name):
            _no_number(self)
        if name in FUNCTIONS and all(isinstance(item, Symbolic | Real) for item in inputs):
            return Formula(name, *inputs)
        return getattr(self.namespace, name)(*inputs)


class Formula(Symbolic):
    """One of `FUNCTIONS`, of sizes, numbers and other formulas."""

    def __new__(cls, *arguments: Any) -> Formula:
        return object.__new__(cls)

    def __init__(self, function: str, first: Any, second: Any) -> None:
        if function not in FUNCTIONS:
            raise BadFormatError(f"a size can't be computed by {function!r}.")
        if function == "power" and isinstance(second, Real) and float(second) < 0:
            second = float(second)  # as in Python, where 2 ** -1 is a float
        self.function, self.operands = function, (_plain(first), _plain(second))

    @property
    def extent(self) -> Any:
        with np.errstate(all="ignore"):
            return self.evaluated(lambda size: size.extent).item()

    def evaluated(self, leaf: Callable[[Any], Any], namespace: ModuleType = np) -> Any:
        operands = (x.evaluated(leaf, namespace) if isinstance(x, Symbolic) else x for x in self.operands)
        return getattr(namespace, self.function)(*operands)

    def leaves(self) -> Iterator[Any]:
        for operand in self.operands:
            if isinstance(operand, Symbolic):
                yield from operand.leaves()

    def equals(self, other: Symbolic) -> bool:
        return isinstance(other, Formula) and (self.function, self.operands) == (other.function, other.operands)

    def __repr__(self) -> str:
        return f"{self.function}{self.operands!r}"


def _plain(number: Any) -> Any:
    return number if isinstance(number, Symbolic) else int(number) if isinstance(number, Integral) else float(number)


def extent(size: int) -> int:
    """How many entries an axis has in memory, padding included."""
    return int(size.extent if isinstance(size, Symbolic) else size)


def extents(shape: Iterable[int]) -> Shape:
    return tuple(map(extent, shape))
