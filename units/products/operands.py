"""What goes into a product, and what becomes of its sums."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from veles_lite.array import Array
from veles_lite.units.window import Window


@dataclass(frozen=True)
class Elementwise:
    """An activation, as kernels take it."""

    file: str | Path | None = None
    needs_input: bool = False
    settings: Mapping[str, object] | None = None

    @property
    def includes(self) -> list[str | Path]:
        return ["vectors.cl", self.file] if self.file else []

    @property
    def constants(self) -> dict[str, object]:
        return {
            "ACTIVATED": self.file is not None,
            "SLOPE_NEEDS_INPUT": self.needs_input,
            **(self.settings or {}),
        }


@dataclass(frozen=True)
class Images:
    """A batch of images. With a pool, `values` and `offsets` stand for its wide side, which is otherwise zero."""

    values: Array
    offsets: Array | None = None
    pool: Window | None = None

    @property
    def window(self) -> tuple[int, int]:
        return self.pool.kernel if self.pool else (1, 1)

    def layout(self, shape: tuple[int, int, int]) -> tuple[int, ...]:
        """The fields of `Image` in ocl/products/image.cl."""
        return (*shape, *self.pool.kernel, *self.pool.narrow) if self.pool else (*shape, 0, 0, *shape[:2])


@dataclass(frozen=True)
class Matrix:
    """A row-major matrix as stored, which a product may read transposed."""

    values: Array
    rows: int
    columns: int
    transposed: bool = False

    @classmethod
    def of(cls, array: Array, columns: int) -> Matrix:
        return cls(array, array.size // columns, columns)

    @property
    def T(self) -> Matrix:
        return Matrix(self.values, self.columns, self.rows, not self.transposed)

    @property
    def steps(self) -> tuple[int, int]:
        return (1, self.rows) if self.transposed else (self.columns, 1)


@dataclass(frozen=True)
class Result:
    """The sums get a bias and an activation, and go to `images`. See ocl/products/result.cl.

    If `images` has a pool, each window keeps the value that `rank` puts first and writes its offset, or without
    a rank the value that its offset names.
    """

    images: Images
    live: Array
    bias: Array | None = None
    activation: Elementwise = Elementwise()
    rank: str | None = None
    unactivated: Array | None = None
    """Where to keep the chosen values as they were before the activation, for a backward pass."""
    only_in_training: bool = False
    """Whether the backward pass runs only on batches whose `live` says that they are trained on."""
    offsets_watched: bool = True
    """Whether anything besides the backward pass reads the offsets."""

    @property
    def reads(self) -> list[Array | None]:
        return [self.bias, None if self.rank else self.images.offsets, self.live]

    @property
    def writes(self) -> list[Array | None]:
        return [self.images.values, self.unactivated, self.images.offsets if self.rank else None]

    def constants(self, shape: tuple[int, int, int]) -> dict[str, object]:
        for_backward = "IN_TRAINING" if self.only_in_training else "ALWAYS"
        offsets = "ALWAYS" if self.offsets_watched else for_backward
        return {
            "TARGET": self.images.layout(shape),
            "BIASED": self.bias is not None,
            "PICKING": self.images.pool is not None and self.rank is None,
            "STORE_UNACTIVATED": "NEVER" if self.unactivated is None else for_backward,
            "STORE_OFFSETS": "NEVER" if self.writes[2] is None else offsets,
            **({"RANK(x)": f"({self.rank})"} if self.rank else {}),
            **self.activation.constants,
        }


def matmul_constants(left: Matrix, right: Matrix, result: Result, depth_per_sample: int) -> dict[str, object]:
    constants = result.constants((1, left.rows, right.columns))
    constants |= {"ROWS": left.rows, "DEPTH": left.columns, "FILTERS": right.columns}
    constants["LEFT_ROW_STEP"], constants["LEFT_DEPTH_STEP"] = left.steps
    constants["RIGHT_DEPTH_STEP"], constants["RIGHT_COLUMN_STEP"] = right.steps
    return constants | {"DEPTH_PER_SAMPLE": depth_per_sample}
