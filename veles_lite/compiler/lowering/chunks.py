"""Launches over many flat arrays, in which a work-group takes one chunk of one part. See ocl/generated/chunks.cl."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

from veles_lite.compiler.expressions import Expression
from veles_lite.compiler.lowering.generated import kernel_macros
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Launch, ceil_div, teams

_CHUNK = {"cpu": 4096, "gpu": 1024}


def chunk_count(target: Target, sizes: Iterable[int]) -> int:
    return sum(ceil_div(size, _CHUNK[target.shapes]) for size in sizes)


def choose_part(
    target: Target, types: Mapping[str, str], parts: Sequence[Mapping[str, str]], sizes: Sequence[int], first: int = 0
) -> list[str]:
    """Statements that give variables of these C `types` their values in the work-group's own part.

    They also set `length` and `first`. The parts take the work-groups in order, from the `first` on.
    """
    *firsts, _ = itertools.accumulate((chunk_count(target, [size]) for size in sizes), initial=first)
    rows = [
        {**part, "length": str(size), "first": str(start)}
        for part, size, start in zip(parts, sizes, firsts, strict=True)
    ]
    statements, varying = [], []
    for name, kind in {**types, "length": "int", "first": "int"}.items():
        if all(row[name] == rows[0][name] for row in rows):
            statements.append(f"{kind} {name} = {rows[0][name]};")
        else:
            statements.append(f"{kind} {name};")
            varying.append(name)
    return statements + _bisection(rows, varying)


def over_the_chunk(target: Target, sizes: Sequence[int], body: Sequence[str]) -> list[str]:
    """A loop over `at`. Chunks of whole vectors get one of their own, which needn't look out for a part's end."""
    loop = ["FOR_CHUNK(at) {", *body, "}"]
    if target.width == 1:
        return loop
    # The inner `length` tells the compiler that no vector is cut short.
    whole = ["const int end = CHUNK_START + CHUNK_LENGTH;", "FOR_VECTORS_TO(at, end) {", "const int length = WIDTH;"]
    whole += [*body, "}"]
    if all(size % target.width == 0 for size in sizes):
        return whole
    return ["if (CHUNK_LENGTH % WIDTH == 0) {", *whole, "} else {", *loop, "}"]


def _bisection(rows: Sequence[Mapping[str, str]], names: Sequence[str]) -> list[str]:
    if len(rows) == 1:
        return [" ".join(f"{name} = {rows[0][name]};" for name in names)]
    lower, upper = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    test = f"if (GROUP_ID < {upper[0]['first']}) {{"
    return [test, *_bisection(lower, names), "} else {", *_bisection(upper, names), "}"]


def chunked_launch(kernel: str, target: Target, code: Expression, groups: int, **constants: object) -> Launch:
    chunk = _CHUNK[target.shapes]
    return Launch(
        f"generated/{kernel}.cl",
        grid=teams(target, groups, chunk),
        reads=code.reads,
        updates=code.updates,
        writes=code.writes,
        constants={"CHUNK": chunk} | constants | kernel_macros(code),
        includes=code.includes,
    )
