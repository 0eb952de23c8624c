"""What goes into a product, and its epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum

from veles_lite.array import Array
from veles_lite.compiler.expressions import Expression, macros
from veles_lite.compiler.layouts import Dim, Layout
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import Markers, size_code
from veles_lite.kernels.launch import Include
from veles_lite.kernels.number_types import BFLOAT16_BITS
from veles_lite.ops.graph import Value
from veles_lite.ops.products import MatMul
from veles_lite.ops.window import Window

_SINGLE = Layout(())


class Words(IntEnum):
    """What 32 bits of an operand hold. See ocl/cpu/words.cl."""

    FLOATS, BFLOAT16, UINT8, INT8, SMALL_PAIRS = range(5)

    @property
    def length(self) -> int:
        return (1, 2, 4, 4, 4)[self]


def is_bfloat16(array: Array) -> bool:
    return array.dtype == BFLOAT16_BITS


@dataclass(frozen=True)
class Images:
    """A batch of images. With a pool, `values` and `offsets` stand for its source, which is otherwise zero.

    In words of bytes, `offsets` has the byte that pads each sample.
    """

    values: Array
    offsets: Array | None = None
    pool: Window | None = None
    words: Words = Words.FLOATS

    @property
    def window(self) -> tuple[int, int]:
        return self.pool.kernel if self.pool else (1, 1)

    def layout(self, shape: tuple[int, int, int]) -> tuple[int, ...]:
        return *_image(shape, self.pool), is_bfloat16(self.values) and not self.words, self.words.length == 4


@dataclass(frozen=True)
class Matrix:
    """Its rows and its columns, each a size and a stride, and where each matrix of a stack begins."""

    values: Array
    down: Dim
    across: Dim
    stack: Layout = _SINGLE
    words: Words = Words.FLOATS

    @property
    def T(self) -> Matrix:
        return replace(self, down=self.across, across=self.down)

    def in_words(self, words: Words) -> Matrix | None:
        """The same memory, with neighbours in a row as one word, if they lie so."""
        counts = self.columns, self.down.stride * (self.rows > 1), *self.stack.starts
        if self.across.stride != 1 or any(count % words.length for count in counts):
            return None
        columns, pitch, *starts = (count // words.length for count in counts)
        return Matrix(self.values, Dim(self.rows, pitch), Dim(columns, 1), Layout((), (*starts,)), words)

    @property
    def rows(self) -> int:
        return self.down.size

    @property
    def columns(self) -> int:
        return self.across.size

    @property
    def transposed(self) -> bool:
        """Whether neighbours in a column are neighbours in memory."""
        return (self.across.stride != 1 and self.columns > 1) or (
            self.columns == 1 and self.down.stride == 1 < self.rows
        )

    @property
    def steps(self) -> tuple[int, int]:
        return (1, self.across.stride) if self.transposed else (self.down.stride, 1)


@dataclass(frozen=True)
class Epilogue:
    """`code` runs on each sum. See ocl/products/epilogue.cl.

    With a pool, each window keeps one `value` in `output`: the one that `rank` puts first, or that `picks` names.
    """

    code: Expression | None = None
    value: str | None = None
    pool: Window | None = None
    output: Array | None = None
    chosen_sums: Array | None = None
    """The winners as they were before `code`, for a backward pass."""
    offsets: Array | None = None
    rank: str | None = None
    picks: Array | None = None
    live: Array | None = None
    masks: bool = True
    """If not, nothing reads what it gives in rows of padding, and zeros will do."""
    totals: tuple[Array, ...] = ()
    """What `code` adds to: a row of partial sums over the pixels for each part of the product."""
    moments: tuple[Array, ...] = ()
    """Those of the totals that ocl/cpu/moments.cl merges."""

    @classmethod
    def storing(cls, target: Target, sums: Array, columns: int) -> Epilogue:
        """One that only puts the sums into this array."""
        code = Expression(target, (), dict[Value, Array]().__getitem__, columns)
        code.store("sum", target.dtype, sums, Layout.of(sums.size))
        return cls(code)

    def cut_into(self, parts: int) -> None:
        """The parts decide the order of those sums, so they must not depend on the cores."""
        for array in self.totals:
            array.allocate([parts, array.shape[-1]], array.dtype)

    @property
    def window(self) -> tuple[int, int]:
        return self.pool.kernel if self.pool else (1, 1)

    @property
    def includes(self) -> list[str | Include]:
        return self.code.includes if self.code else []

    @property
    def reads(self) -> list[Array | None]:
        return [*(self.code.reads if self.code else ()), self.picks, self.live]

    @property
    def writes(self) -> list[Array | None]:
        return [
            *(self.code.updates + self.code.writes if self.code else ()),
            self.output,
            self.chosen_sums,
            self.offsets,
        ]

    def _centres(self) -> dict[str, str]:
        if not (self.code and self.moments):
            return {}
        counts, centres = (self.code.pointer(array, array.dtype, writes=True) for array in self.moments[:2])
        return {"COUNTS": counts, "CENTRES": centres}

    def constants(self, shape: tuple[int, int, int]) -> dict[str, object]:
        return {
            "TARGET": _image(shape, self.pool),
            "PICKING": self.picks is not None,
            "STORE_SUMS": self.chosen_sums is not None,
            "STORE_OFFSETS": self.offsets is not None,
            **({"RANK(x)": self.rank} if self.rank else {}),
            **({"VALUE": self.value} if self.value else {}),
            "TOTALS(X)": self.code.listed(self.totals) if self.code else "",
            **self._centres(),
            "STREAMS(X)": self.code.listed(self.code.streams) if self.code else "",
            **macros(self.code),
        }


class ProducerExpression(Expression):
    """Its pointers have other names than an epilogue's."""

    POINTER = "operand"


@dataclass(frozen=True)
class Producer:
    """`code` makes the `value` of an operand, inside the kernel that needs it."""

    code: ProducerExpression | None = None
    value: str = ""

    @property
    def includes(self) -> list[str | Include]:
        return self.code.includes if self.code else []

    @property
    def reads(self) -> list[Array]:
        return self.code.reads if self.code else []

    def constants(self) -> dict[str, object]:
        own = macros(self.code)
        names = "READS(X)", "PROLOGUE", "STATEMENTS"
        return {"PRODUCED": self.value} | {f"PRODUCER_{name}": own[name] for name in names}


def matmul_constants(
    left: Matrix, right: Matrix, epilogue: Epilogue, op: MatMul, free: Markers = ()
) -> dict[str, object]:
    sizes = {"PROBLEMS": left.stack.size, "ROWS": left.rows, "K_SIZE": left.columns, "FILTERS": right.columns}
    sizes["LEFT_ROW_STEP"], sizes["LEFT_K_STEP"] = left.steps
    sizes["RIGHT_K_STEP"], sizes["RIGHT_COLUMN_STEP"] = right.steps
    constants = epilogue.constants((1, left.rows, right.columns))
    constants |= {name: size_code(size, free) for name, size in sizes.items()}
    for name, side in (("LEFT_START", left), ("RIGHT_START", right)):
        constants[name] = f"({side.stack.address('problem', free=free)})"
    return constants | {"RAGGED_ROWS": op.ragged == "rows", "RAGGED_K": op.ragged == "k"}


def _image(shape: tuple[int, int, int], pool: Window | None) -> tuple[int, ...]:
    """The fields of `Image` in ocl/products/image.cl."""
    return (*shape, *pool.kernel, *pool.target) if pool else (*shape, 0, 0, *shape[:2])
