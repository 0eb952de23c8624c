"""The operation graph: values, the nodes that make them, and what every operation defines."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from veles_lite import limits
from veles_lite.array import Array, Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.symbolic import UFUNC_NAMES, Symbolic, extents, refusal
from veles_lite.trees import leaves_of

if TYPE_CHECKING:
    from collections.abc import Callable

DType: TypeAlias = np.dtype[Any]
Type = tuple[Shape, DType]
Operand: TypeAlias = "Value | Array | ArrayLike"
Gradients: TypeAlias = Sequence["Value | None"]

FLOAT: DType = np.dtype(np.float32)
INT: DType = np.dtype(np.int32)
BOOL: DType = np.dtype(np.bool_)


class Operation:
    """What a node does. Equal operations on the same inputs give the same values.

    Its shape rule is the function beside it, which checks the operands and calls `emit`.
    """

    PURE: ClassVar[bool] = True
    """Whether its outputs follow from its inputs alone."""
    COMPARABLE: ClassVar[bool] = True
    """Whether its kernels give what `compute` gives, entry by entry, for any floats. Drivers are held to that."""
    KEEPS_STATE: ClassVar[bool] = False
    """Whether it may leave something outside the graph for its gradient."""
    SPREADS: ClassVar[bool] = False
    """Whether it can take a value that `awaits_batch`."""
    TAKES_COMPLEX: ClassVar[bool] = False
    """Whether compiler/complex_numbers.py can split it."""

    def require_complex(self, dtype: DType) -> None:
        """Raises unless it takes inputs of this complex type."""
        if not self.TAKES_COMPLEX:
            raise complex_refusal(type(self).__name__, dtype)

    def compute(self, node: Node, *inputs: Values) -> Any:
        """The reference, on numpy: an array, or a tuple with one for each output."""
        raise NotImplementedError

    def selects(self) -> bool:
        """Whether each entry of its output is one of its first input's."""
        return False

    def composed(self, node: Node, *inputs: Value) -> Sequence[Value] | None:
        """A coarse operation's outputs, in finer operations. Transforms fall back on that where it has no rule."""
        return None

    def gradient(self, node: Node, dy: Value) -> Gradients | None:
        """From the gradient of the first output, those of `sources`. Missing ones count as zero."""
        return None

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients | None:
        """As `gradient`, from the gradients of all outputs. `wanted` says which of the sources need one.

        None means that the operation has no rule for this case, so `composed` is differentiated.
        """
        first, *others = dys
        return None if first is None or any(dy is not None for dy in others) else self.gradient(node, first)

    def multiplies(self, node: Node) -> int:
        """How many multiply-adds it takes, if it is a product. The limits on files count them."""
        return 0

    def sources(self, node: Node) -> Sequence[Value]:
        """The values that a gradient flows back to."""
        return node.inputs


@dataclass(frozen=True)
class Empty(Operation):
    """What any operation becomes whose outputs have no entries. No other node takes them, so no device sees them."""

    def compute(self, node: Node, *inputs: Values) -> Any:
        return tuple(np.zeros(y.padded_shape, y.dtype) for y in node.outputs)


@dataclass(frozen=True, eq=False)
class Scope:
    """When a node runs: with the other nodes of its `position`. Only nodes of one `region` can share a kernel."""

    owner: object = None
    """What errors name."""
    position: int = 0
    region: int = 0
    on_host: bool = False


_SCOPE = ContextVar("scope", default=Scope())  # noqa: B039 (it is frozen)
ON_NEW_NODE: ContextVar[Callable[[Node], None] | None] = ContextVar("on new node", default=None)
_SERIALS = itertools.count()
_ONLY_INTS = frozenset([int])


@contextmanager
def scoped(scope: Scope) -> Iterator[None]:
    """Nodes that are made meanwhile belong to this scope."""
    token = _SCOPE.set(scope)
    try:
        yield
    finally:
        _SCOPE.reset(token)


def complex_refusal(name: str, dtype: DType) -> BadFormatError:
    return BadFormatError(f"{name} doesn't take {dtype.name}. Use ops.real, ops.imag or ops.abs first.")


def current_scope() -> Scope:
    return _SCOPE.get()


def next_serial() -> int:
    """Nodes that are made from now on have a larger one."""
    return next(_SERIALS)


class Node:
    """An operation, applied to values. Nodes never change: a pass makes new ones.

    Its `operands` are values that only its gradient and export read. The compiler drops them.
    """

    __slots__ = ("inputs", "op", "operands", "outputs", "scope", "serial")

    def __init__(
        self, op: Operation, inputs: Iterable[Value], types: Iterable[Type], operands: Iterable[Value] = ()
    ) -> None:
        self.op, self.inputs, self.operands = op, tuple(inputs), tuple(operands)
        self.scope, self.serial = _SCOPE.get(), next(_SERIALS)
        self.outputs = tuple(Value(self, tuple(shape), dtype) for shape, dtype in types)
        limits.count_operation(value.padded_shape for value in self.outputs)
        for value in self.inputs:
            if value.awaits_batch:
                self._await_batch()
            if value.dtype.kind == "c":
                op.require_complex(value.dtype)
            if value.weak:
                self._stay_weak()
        if not all(value.padded_size for value in (*self.inputs, *self.outputs)):
            self._become_empty()
        if (note := ON_NEW_NODE.get()) is not None:
            note(self)

    def unmarked(self) -> Node:
        """A stand-in for `compute`, which belongs to no graph. Its shapes are plain ints."""
        if all(value.shape is value.padded_shape for value in (*self.inputs, *self.outputs)):
            return self
        twin = copy.copy(self)
        twin.inputs = tuple(Value(x.node, x.padded_shape, x.dtype) for x in self.inputs)
        twin.outputs = tuple(Value(twin, y.padded_shape, y.dtype) for y in self.outputs)
        return twin

    def _become_empty(self) -> None:
        if not self.outputs or any(value.padded_size for value in self.outputs):
            empty = next(value for value in (*self.inputs, *self.outputs) if not value.padded_size)
            raise BadFormatError(
                f"a {shape_text(empty.shape)} value is empty. It can be computed with, joined and summed, but it can't "
                "be stored, or go into this operation."
            )
        self.op, self.inputs, self.operands = Empty(), (), ()

    def _await_batch(self) -> None:
        if not self.op.SPREADS:
            raise refusal(
                "a value that goes by the time of sequences differs from sample to sample, but has no axis for their "
                "batch. Broadcast it to x first, or compute it from ops.lengths(x)."
            )
        self.outputs[0].awaits_batch = True

    def _stay_weak(self) -> None:
        if self.op.PURE and all(x.weak or x.dtype.kind in "biu" for x in self.inputs):
            for y in self.outputs:
                y.weak = y.dtype == np.float64

    def __repr__(self) -> str:
        return f"<{self.op} of {len(self.inputs)} inputs>"


def emit(op: Operation, inputs: Iterable[Value], shape: Shape, dtype: DType | None = None) -> Value:
    """A node of one output, which by default has the type of its first input."""
    inputs = tuple(inputs)
    return Node(op, inputs, [(shape, inputs[0].dtype if dtype is None else dtype)]).outputs[0]


def ancestors(nodes: Iterable[Node], known: Callable[[Value], bool] | None = None) -> list[Node]:
    """These nodes and all that they need, in the order of their making. The search stops at `known` values."""
    found = dict.fromkeys(nodes)
    waiting = list(found)
    while waiting:
        for value in waiting.pop().inputs:
            if value.node not in found and not (known and known(value)):
                found[value.node] = None
                waiting.append(value.node)
    return sorted(found, key=lambda node: node.serial)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        function = getattr(self.__array_namespace__(), name)
        result: Value = function(other, self) if reflected else function(self, other)
        return result

    return apply


def _method(name: str) -> Callable[..., Value]:
    def apply(self: Value, *args: Any, **kwargs: Any) -> Value:
        namespace = np if "out" in kwargs else self.__array_namespace__()  # np.sum(value) calls value.sum(out=None)
        result: Value = getattr(namespace, name)(np.asarray(self) if namespace is np else self, *args, **kwargs)
        return result

    return apply


class Methods(NamedTuple):
    """What values' operators and methods call. The package supplies it, since those functions are built on values."""

    namespace: ModuleType
    subscript: Callable[[Value, object], Value]
    evaluate: Callable[[Sequence[Value]], list[Values]]
    masked: Callable[[Value, Sequence[int]], Value]


class Value:
    """An array whose shape and type are known, but not yet its values. It takes Python's operators and indexing.

    The `shape` and `size` of sequences of unequal length are symbolic. `padded_shape` and `padded_size` are always
    ints, and count what lies in memory.
    """

    __slots__ = (
        "awaits_batch", "dtype", "node", "origin", "padded_shape", "padded_size", "shape", "size", "span", "weak",
    )  # fmt: skip
    methods: ClassVar[Methods]
    device: ClassVar[None] = None
    """A value lies wherever its program runs."""

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.node, self.shape, self.dtype = node, shape, dtype
        self.padded_shape = shape if _ONLY_INTS.issuperset(map(type, shape)) else extents(shape)
        self.padded_size: int = math.prod(self.padded_shape)
        self.size: int = self.padded_size
        if shape is not self.padded_shape and any(isinstance(size, Symbolic) for size in shape):
            self.size = math.prod(shape)
        self.awaits_batch = False
        """Whether it follows from a length, as `ops.sqrt(x.shape[1])` does. See `stretched`."""
        self.weak = False
        """Whether it is a float64 only until it meets a float32. See dtypes.py."""
        self.span: tuple[int, int] | None = None
        """The least and the greatest entry, if it is a weak integer. See weak_integers.py."""
        self.origin = ""
        """For messages: the unit whose output it is."""

    @property
    def type(self) -> Type:
        return self.shape, self.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Value:
        return self.transpose()

    @property
    def mT(self) -> Value:
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Value:
        return _method("real")(self)

    @property
    def imag(self) -> Value:
        return _method("imag")(self)

    def conj(self) -> Value:
        return _method("conj")(self)

    def reshape(self, *shape: int | Sequence[int]) -> Value:
        return _method("reshape")(self, _one_sequence(shape))

    def transpose(self, *axes: int | Sequence[int]) -> Value:
        return _method("transpose")(self, _one_sequence(axes) if axes else None)

    astype, swapaxes, squeeze, clip = map(_method, ("astype", "swapaxes", "squeeze", "clip"))
    sum, mean, max, min, var, std = map(_method, ("sum", "mean", "max", "min", "var", "std"))
    prod, any, all, argmax, argmin = map(_method, ("prod", "any", "all", "argmax", "argmin"))

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _method("negative"), _method("abs"), _method("invert")
    __hash__ = object.__hash__

    def __pos__(self) -> Value:
        return self

    def __getitem__(self, key: object) -> Value:
        result: Value = Value.methods.subscript(self, key)
        return result

    def __setitem__(self, key: object, values: object) -> NoReturn:
        raise BadFormatError("a traced value can't be changed. Make another, with ops.where or ops.concatenate.")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        return (self[place] for place in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._number("Python can't branch on it. Use ops.where, ops.cond or ops.while_loop."))

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"only an integer scalar is an index, unlike {self!r}")
        return int(self)

    def _number(self, why_not: str = "it is no Python number. Use the functions of ops.") -> Any:
        """Only a value that is made of constants has one."""
        try:
            values = np.asarray(self)
        except BadFormatError:
            raise BadFormatError(f"a traced value has no contents yet, so {why_not}") from None
        if values.size != 1:
            raise BadFormatError(f"a {shape_text(self.shape)} value has no single entry, so {why_not}")
        return values.item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        """A value that is made of constants alone can be computed at once."""
        return np.asarray(Value.methods.evaluate([self])[0], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """numpy's functions of single elements become ours of the same name. So does `array += value`."""
        ours = getattr(Value.methods.namespace, UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__), None)
        in_place = options.keys() == {"out"} and options["out"][0] is inputs[0]
        if ours is not None and method == "__call__" and (in_place or not options):
            return ours(*inputs)
        return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, Value) else x for x in inputs), **options)

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        return Value.methods.namespace

    def __repr__(self) -> str:
        return f"Value({shape_text(self.shape)}, {self.dtype.name})"


def values_in(tree: Any) -> tuple[Value, ...]:
    return tuple(leaf for leaf in leaves_of(tree) if isinstance(leaf, Value))


def input_text(x: Value, shape: Shape | None = None) -> str:
    """For messages: "4×4 input from pool1"."""
    return f"{shape_text(x.shape if shape is None else shape)} input{f' from {x.origin}' if x.origin else ''}"


def _one_sequence(given: Sequence[Any]) -> Sequence[int]:
    """numpy's methods take both f(2, 3) and f((2, 3))."""
    return tuple(given[0]) if len(given) == 1 and isinstance(given[0], Iterable) else given
