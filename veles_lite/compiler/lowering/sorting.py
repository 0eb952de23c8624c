"""Plans sorts, searches and selections. A sort's tiles are sorted in local memory, and then merged in pairs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from veles_lite.array import Array
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.compiler.products.cpu.tiles import registers
from veles_lite.compiler.selections import FirstExtreme, SortedHead
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import require_fixed, size_code
from veles_lite.kernels.launch import Launch, ceil_div, floor_power_of_two, looping_teams, round_up, spread
from veles_lite.kernels.number_types import is_wide, number_type
from veles_lite.ops.dtypes import LONG
from veles_lite.ops.graph import FLOAT, INT, DType
from veles_lite.ops.sorting import Search, Sort

_CPU_TILE_BYTES, _GPU_TILE_BYTES = 2**18, 2**14
_SLOTS_OF_SHORT_ROWS = {"cpu": 64, "gpu": 1024}
_SMALLEST_SHARED_TILE = 512
"""In vectors. Cutting a row finer for more cores costs more launches than it gains."""
_LONGEST_PART = 2**15
"""Of a row in which one core looks for the largest value."""


@lowers(Sort)
def _sort(site: Site, op: Sort) -> Iterator[Launch]:
    (x,), (y,) = site.node.inputs, site.outputs
    require_fixed(site.target.free, length := x.shape[-1])
    network, (values,) = _Network(site.target, op, x.dtype, x.size // length, length), site.inputs
    if op.gives_places and is_wide(x.dtype):
        by_lower_halves = Array.temporary([x.size], INT)
        yield from network.launches(values, None, by_lower_halves)
        yield from network.launches(values, by_lower_halves, y)
    else:
        yield from network.launches(values, None, y)


def ordering(target: Target, keys: Array, order: Array) -> Iterator[Launch]:
    """The launches of a stable `argsort` of each row of ints."""
    network = _Network(target.for_type(INT), Sort(descending=False, gives_places=True), INT, *keys.shape)
    return network.launches(keys, None, order)


@lowers(SortedHead)
def _sorted_head(site: Site, op: SortedHead) -> Iterator[Launch]:
    (x,) = site.node.inputs
    network = _Network(site.target, op.sort, x.dtype, x.size // x.shape[-1], x.shape[-1])
    yield network.selection(*site.inputs, *site.outputs, count=op.count, candidates=op.candidates)


@lowers(FirstExtreme)
def _first_extreme(site: Site, op: FirstExtreme) -> Iterator[Launch]:
    (x,), (values,), (result,), target = site.node.inputs, site.inputs, site.outputs, site.target
    length = x.shape[-1]
    rows, parts = x.size // length, ceil_div(length, _LONGEST_PART)

    def launch(length: int, part: int, reads: list[Array | None], writes: list[Array | None]) -> Launch:
        return Launch(
            "cpu/first_extreme.cl",
            grid=spread(target, rows * ceil_div(length, part), least=ceil_div(4096, part)),
            reads=reads,
            writes=writes,
            constants={"LENGTH": length, "PART": part, "LARGEST": op.is_largest, "LOOKS_UP": reads[1] is not None},
            sizes={"ROWS": rows},
        )

    if parts == 1:
        yield launch(length, length, [values, None], [None, result])
        return
    winners, places = Array.temporary([rows, parts], x.dtype), Array.temporary([rows, parts], INT)
    yield launch(length, _LONGEST_PART, [values, None], [winners, places])
    yield launch(parts, parts, [winners, places], [None, result])


@lowers(Search)
def _search(site: Site, op: Search) -> Iterator[Launch]:
    length, count = (value.size for value in site.node.inputs)
    together = 128 if site.target.shapes == "cpu" else 1
    yield Launch(
        "sorting/search.cl",
        grid=spread(site.target, ceil_div(count, together), least=2),
        reads=site.inputs,
        writes=site.outputs,
        constants={"RIGHT": op.side == "right", "TOGETHER": together},
        sizes={"LENGTH": length, "COUNT": count},
    )


class _Network:
    def __init__(self, target: Target, op: Sort, dtype: DType, rows: int, length: int) -> None:
        self._op, self._dtype, self._rows, self._length = op, dtype, rows, length
        self._key = LONG if op.gives_places or is_wide(dtype) else INT
        self._target = target.for_type(self._key) if self._key.itemsize > dtype.itemsize else target
        self._unsigned_key = np.dtype(f"u{self._key.itemsize}")
        self._vectors = ceil_div(length, self._target.width)
        self._bits = (self._vectors - 1).bit_length()
        self._depth = 4 if registers(replace(self._target, dtype=self._key)) == 32 else 3
        self._tile_bits = min(self._bits, self._largest_tile().bit_length() - 1)

    def launches(self, values: Array, order: Array | None, result: Array) -> Iterator[Launch]:
        if self._tile_bits == self._bits:
            yield self._in_tiles(values, order, None, result)
            return
        keys = Array.temporary([self._rows, self._vectors * self._target.width], self._key)
        yield self._in_tiles(values, order, keys, None)
        for level in range(self._tile_bits + 1, self._bits + 1):
            for top in range(level, self._tile_bits, -self._depth):
                yield self._across_tiles(keys, top, mirrors=top == level)
            is_last = level == self._bits
            yield self._in_tiles(None, order if is_last else None, keys, result if is_last else None)

    def selection(self, values: Array, result: Array, *, count: int, candidates: int) -> Launch:
        slots = candidates // self._target.width
        bits = slots.bit_length() - 1
        constants = {"LENGTH": self._length, "COUNT": count, "SLOTS": slots, "TILE_BITS": bits, "UPPER": False}
        return Launch(
            "sorting/select.cl",
            "select_first",
            grid=spread(self._target, self._rows, least=1),
            reads=[values],
            writes=[result],
            dtype=FLOAT,
            constants=self._of_keys() | self._of_values() | constants | {"DEPTH": min(self._depth, bits)},
            includes=[*number_type(self._dtype).files, *number_type(self._unsigned_key).files],
            sizes={"ROWS": self._rows},
        )

    def _largest_tile(self) -> int:
        target, on_cpu = self._target, self._target.shapes == "cpu"
        room = target.local_memory * target.dtype.itemsize // FLOAT.itemsize // 2
        fitting = min(room, _CPU_TILE_BYTES if on_cpu else _GPU_TILE_BYTES) // (target.width * self._key.itemsize)
        if on_cpu and not target.free and self._rows < 4 * target.cores:
            return min(fitting, max(_SMALLEST_SHARED_TILE, self._rows * self._vectors // (4 * target.cores)))
        return fitting

    def _in_tiles(self, values: Array | None, order: Array | None, keys: Array | None, result: Array | None) -> Launch:
        """Without `values` it reads the keys, and without a `result` it writes them."""
        target, tile, bundle = self._target, 2**self._tile_bits, 2**self._depth
        wanted = min(_SLOTS_OF_SHORT_ROWS[target.shapes], floor_power_of_two(self._largest_tile()))
        wanted = wanted if target.free else min(wanted, self._rows * tile)
        slots = round_up(max(tile, wanted), max(tile, bundle))
        groups = ceil_div(self._rows * ceil_div(self._vectors, tile), slots // tile)
        rows = size_code(self._rows, target.free)
        constants = {"ROWS": rows, "LENGTH": self._length, "TILE_BITS": self._tile_bits, "SLOTS": slots}
        constants |= {"FIRST": values is not None, "LAST": result is not None, "UPPER": order is not None}
        includes = [*number_type(self._dtype).files, *number_type(self._unsigned_key).files]
        return Launch(
            "sorting/sort_tiles.cl",
            grid=looping_teams(target, groups, slots // bundle),
            reads=[values, order],
            updates=[keys] if values is None else [],
            writes=[result] if values is None else [keys, result],
            dtype=FLOAT,
            constants=self._of_keys() | self._of_values() | constants,
            includes=includes,
        )

    def _across_tiles(self, keys: Array, top: int, *, mirrors: bool) -> Launch:
        """Its widest step spans half of 2^top vectors."""
        low = top - self._depth
        whole, rest = divmod(self._vectors, 2**top)
        bundles = whole * 2**low + min(rest, 2**low)
        return Launch(
            "sorting/merge_tiles.cl",
            grid=spread(self._target, self._rows * bundles),
            updates=[keys],
            dtype=FLOAT,
            constants=self._of_keys() | {"MIRRORS": mirrors},
            includes=number_type(self._unsigned_key).files,
            sizes={"ROWS": self._rows, "COUNT": self._vectors, "BUNDLES": bundles, "LOW": low}
            | {"STEPS": min(self._depth, top - self._tile_bits)},
        )

    def _of_keys(self) -> dict[str, object]:
        key, unsigned = number_type(self._key), number_type(self._unsigned_key)
        return {
            "WIDTH": self._target.width,
            "DEPTH": self._depth,
            "KEY": key.entry,
            "KEYS": key.vector,
            "UNSIGNED_KEYS": unsigned.vector,
            "LARGEST_KEY": np.iinfo(self._key).max,
            "LOAD_KEYS": f"load{key.suffix}",
            "STORE_KEYS": f"store{key.suffix}",
            "TILE_ARRAY": "WIDE_LOCAL_ARRAY" if is_wide(self._key) else "LOCAL_ARRAY",
        }

    def _of_values(self) -> dict[str, object]:
        own, bits, is_float = number_type(self._dtype), np.dtype(f"i{self._dtype.itemsize}"), self._dtype.kind == "f"
        return {
            "VALUE": own.entry,
            "VALUES": own.vector,
            "VALUE_BITS": number_type(bits).vector,
            "LARGEST_BITS": np.iinfo(bits).max,
            "INFINITY_BITS": np.array(np.inf, self._dtype).view(bits).item() if is_float else 0,
            "IS_FLOAT": is_float,
            "IS_UNSIGNED": self._dtype.kind == "u",
            "LOAD_VALUES": f"load_row{own.suffix}",
            "STORE_VALUES": f"store_row{own.suffix}",
            "RESULT": "int" if self._op.gives_places else own.entry,
            "PLACES": self._op.gives_places,
            "DESCENDING": self._op.descending,
        }
