"""Plans ocl/cpu/grouped.cl and grouped_gradient.cl."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from veles_lite.array import Array
from veles_lite.compiler.products.cpu.tasks import gradient_launches, task_launch
from veles_lite.compiler.products.cpu.tiles import L1_FLOATS, even_bands, registers, shift_of
from veles_lite.compiler.products.geometry import Correlation
from veles_lite.compiler.products.operands import Epilogue, Images
from veles_lite.compiler.products.packing import Packing
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, floor_power_of_two

_MOST_CHANNELS, _LONGEST_RUN, _LONGEST_TILE, _LARGEST_BLOCK = 8, 7, 16, 16
_VECTORS_PER_TASK = 4096
_MOST_TASKS, _PIXELS_PER_PART = 128, 128


class _Cut(NamedTuple):
    """A target, cut into patches so many columns wide, and its filters into blocks of so many vectors."""

    geometry: Correlation
    width: int
    columns: int
    block: int

    @property
    def blocks(self) -> int:
        return ceil_div(self.geometry.groups * self.geometry.filters, self.block * self.width)

    @property
    def rows(self) -> int:
        y = self.geometry.y
        most = max(_VECTORS_PER_TASK // (self.columns * self.block), 4 * y.reach // y.stride)
        return even_bands(y.target, most)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil_div(self.geometry.y.target, self.rows), ceil_div(self.geometry.x.target, self.columns)

    @property
    def patches(self) -> int:
        return self.geometry.batch * self.grid[0] * self.grid[1]

    @property
    def ring_rows(self) -> int:
        y = self.geometry.y
        return min(y.source, ceil_div(y.reach + 1, y.up))

    @property
    def staged_columns(self) -> int:
        x = self.geometry.x
        return ceil_div(x.cells_under(self.columns) + shift_of(x), x.up)

    @property
    def line_floats(self) -> int:
        """Of a staged row, for one vector of filters."""
        return self.staged_columns * ceil_div(self.geometry.channels, self.geometry.filters) * self.width

    @property
    def ring_floats(self) -> int:
        return self.ring_rows * self.block * self.line_floats

    @property
    def cost(self) -> float:
        """Of moving one vector. Memory is slow in short runs, and so is a ring that outgrows the cache."""
        x = self.geometry.x
        floats = self.ring_floats + self.columns * self.block * self.width
        run = self.block * self.width * (self.columns if self.blocks == 1 else 1)
        staging = self.grid[1] * (min(self.staged_columns, x.source) + 2) / x.source
        return staging + 32 / run + max(0, floats / L1_FLOATS - 1) / 10

    def constants(self) -> dict[str, Any]:
        geometry = self.geometry
        constants: dict[str, object] = {"PATCH_ROWS": self.rows, "PATCH_COLUMNS": self.columns, "BLOCK": self.block}
        constants["PATCHES_DOWN"], constants["PATCHES_ACROSS"] = self.grid
        constants |= {
            "RING_ROWS": self.ring_rows,
            "STAGED_COLUMNS": self.staged_columns,
        }
        constants["SHIFT_X"] = shift_of(geometry.x)
        return constants | {"FILTERS": geometry.groups * geometry.filters, "GROUP_FILTERS": geometry.filters}


def fits(target: Target, geometry: Correlation) -> bool:
    """Whether a vector holds the filters of several whole groups."""
    shares = geometry.filters < target.width and target.width % geometry.filters == 0
    return geometry.depthwise or (geometry.groups > 1 and shares and geometry.channels <= _MOST_CHANNELS)


def correlate(
    target: Target, geometry: Correlation, source: Images, weights: Array, epilogue: Epilogue
) -> Iterator[Launch]:
    x, packing = geometry.x, _packing(target, geometry)
    packed = Array.temporary([packing.size], target.dtype)
    yield packing.pack(target, weights, packed)

    run = _run_taps(geometry)
    tile = even_bands(x.target, min(_LONGEST_TILE, registers(target) - run - 2) // x.up * x.up, x.up)
    cut = _best_cut(target, geometry, tile)
    epilogue.cut_into(cut.patches)
    constants = geometry.constants() | cut.constants() | epilogue.constants(geometry.target_shape)
    yield task_launch(
        "cpu/grouped.cl",
        target,
        tasks=cut.patches * cut.blocks,
        scratch=cut.ring_floats,
        reads=[source.values, packed, *epilogue.reads],
        writes=epilogue.writes,
        constants=constants | {"SOURCE": source.layout(geometry.source_shape), "TILE_COLUMNS": tile, "RUN_TAPS": run},
        sizes={"BATCH": geometry.batch},
        schedule={},
        includes=epilogue.includes,
    )


def weight_gradient(
    target: Target, geometry: Correlation, source: Images, delta: Images, gradient: Array
) -> Iterator[Launch]:
    run = _run_taps(geometry)
    runs = even_bands(geometry.y.kernel * ceil_div(geometry.x.kernel, run), (registers(target) - 5) // run)
    # Beside the sums, the registers hold a value, and a delta for each column.
    tile = even_bands(geometry.x.target, min(_LONGEST_TILE // 2, registers(target) - 2 - runs * run))
    cut, pixels = _best_cut(target, geometry, tile), geometry.batch * geometry.y.target * geometry.x.target
    parts = floor_power_of_two(min(cut.patches, _MOST_TASKS // cut.blocks, pixels // _PIXELS_PER_PART))
    yield from gradient_launches(
        "cpu/grouped_gradient.cl", target, geometry, source, delta, gradient,
        packing=_packing(target, geometry), parts=parts, tasks_per_part=cut.blocks,
        scratch=cut.ring_floats + cut.line_floats, RUN_TAPS=run, TILE_RUNS=runs, TILE_COLUMNS=tile,
        **cut.constants(),
    )  # fmt: skip


def _run_taps(geometry: Correlation) -> int:
    return even_bands(geometry.x.kernel, _LONGEST_RUN) if geometry.x.dilation == 1 else 1


def _packing(target: Target, geometry: Correlation) -> Packing:
    """(vectors, taps, channels, lanes), with the filters of all groups on the lanes."""
    packing, filters = Packing.of(geometry, "yxcf", target.width), geometry.groups * geometry.filters
    if geometry.filters == 1:
        return replace(packing, cut=(filters, geometry.group_step), groups=(1, 0))
    is_steady = geometry.group_step == geometry.filters * geometry.filter_step
    bunch = None if is_steady else (geometry.filters, geometry.group_step)
    return replace(packing, cut=(filters, geometry.filter_step), groups=(1, 0), bunch=bunch)


def _best_cut(target: Target, geometry: Correlation, tile: int) -> _Cut:
    columns, vectors = geometry.x.target, ceil_div(geometry.groups * geometry.filters, target.width)
    widths = sorted({even_bands(columns, tiles * tile, tile) for tiles in range(1, 17)})
    blocks = sorted({even_bands(vectors, most) for most in range(1, _LARGEST_BLOCK + 1)})
    cuts = (_Cut(geometry, target.width, width, block) for width in widths for block in blocks)
    return min(cuts, key=lambda cut: cut.cost)
