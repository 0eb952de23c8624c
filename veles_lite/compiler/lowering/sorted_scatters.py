"""Plans ocl/lookups/sorted_scatter.cl, for a GPU's scatters with a long list of indices and a large table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from veles_lite.array import Array
from veles_lite.compiler.lowering.site import Site
from veles_lite.compiler.lowering.sorting import ordering
from veles_lite.kernels.launch import Launch, ceil_div
from veles_lite.ops.graph import INT

_FILE, _CHUNK = "lookups/sorted_scatter.cl", 16


def sorted_scatter(
    site: Site, sizes: tuple[int, int, int, int], combination: Mapping[str, object], *, along: bool
) -> Iterator[Launch]:
    (entries, indices), (table,), (outer, rows, count, inner) = site.inputs, site.outputs, sizes
    constants = {**combination, "ALONG": along, "OWN_ROWS": rows, "OWN_COUNT": count, "OWN_INNER": inner}
    lists = (outer * inner if along else 1, count)
    if along:
        outer, rows, count, inner = 1, table.size, entries.size, 1
    constants |= {"OUTER": outer, "ROWS": rows, "COUNT": count, "INNER": inner, "CHUNK": _CHUNK, "IS_FIRST": True}
    keys, first_order = Array.temporary(lists, INT), Array.temporary(lists, INT)
    grid = max(count, table.size)
    yield Launch(_FILE, "find_rows", grid=grid, reads=[indices], writes=[keys, table], constants=constants)
    yield from ordering(site.float_target or site.target, keys, first_order)

    def combined(entries: Array, keys: Array, order: Array | None) -> Iterator[Launch]:
        chunks = ceil_div(keys.size, _CHUNK)
        carried = Array.temporary([outer, chunks, inner], site.target.dtype), Array.temporary([chunks], INT)
        yield Launch(
            _FILE,
            "combine_runs",
            grid=outer * chunks * inner,
            reads=[entries, keys, order],
            updates=[table],
            writes=carried if chunks > 1 else [None, None],
            constants=constants | {"COUNT": keys.size, "IS_FIRST": order is not None},
        )
        if chunks > 1:
            yield from combined(*carried, None)

    yield from combined(entries, keys, first_order)
