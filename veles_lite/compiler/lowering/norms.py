"""Plans a sum of squares over many arrays: the sum of each chunk, and then their total."""

from __future__ import annotations

from collections.abc import Iterator

from veles_lite.array import Array
from veles_lite.compiler.lowering.chunks import choose_part, chunk_count, chunked_launch
from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.launch import Launch, teams
from veles_lite.kernels.number_types import number_type
from veles_lite.ops.norms import SumOfSquares


@lowers(SumOfSquares)
def _sum_of_squares(site: Site, op: SumOfSquares) -> Iterator[Launch]:
    target, inputs, done = site.target, site.inputs, 0
    dtype, pointer_type = target.dtype, f"GLOBAL const {number_type(target.dtype).entry}*"
    sums = Array.zeros([chunk_count(target, (array.size for array in inputs))], dtype)
    most = target.argument_limit - 1
    for start in range(0, len(inputs), most):
        code, arrays = site.expression(1), inputs[start : start + most]
        parts, sizes = [{"values": code.pointer(array, dtype)} for array in arrays], [array.size for array in arrays]
        code.statements = choose_part(target, {"values": pointer_type}, parts, sizes)
        code.pointer(sums, dtype)  # other launches' sums must stay, which makes it an update
        pointer, groups = code.pointer(sums, dtype, writes=True), chunk_count(target, sizes)
        yield chunked_launch("square_chunks", target, code, groups, SUMS=pointer, FIRST_CHUNK=done)
        done += groups
    grid = teams(target, 1, done)
    yield Launch(
        "normalization/sum_chunks.cl", grid=grid, reads=[sums], writes=site.outputs, constants={"CHUNKS": done}
    )
