"""Where the lines of a report's charts and of its graph go. The template turns them into SVG."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 430, 12, 220
_ROW = 30


@dataclass(frozen=True)
class Chart:
    title: str
    curves: dict[str, list[tuple[float, float]]]
    across: list[tuple[float, str]]
    """Ticks: where each is, and its label."""
    up: list[tuple[float, str]]


def chart(title: str, curves: Mapping[str, Sequence[float]], label: str = "g") -> Chart:
    """Curves over the epochs from 1."""
    values, epochs = np.concatenate(list(curves.values())), max(map(len, curves.values()))
    levels = _ticks(values.min(), values.max())

    def x(epoch: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * ((epoch - 1) / (epochs - 1) if epochs > 1 else 0.5), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - levels[0]) / (levels[-1] - levels[0]), 1)

    return Chart(
        title,
        {name: [(x(epoch), y(value)) for epoch, value in enumerate(curve, start=1)] for name, curve in curves.items()},
        [(x(epoch), f"{epoch:.0f}") for epoch in {1.0, *_ticks(1, epochs)} if epoch in range(1, epochs + 1)],
        [(y(level), format(level, label)) for level in levels],
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (high - low) / 5)
    return [number * step for number in range(math.floor(low / step), math.ceil(high / step) + 1)]


@dataclass(frozen=True)
class Graph:
    """The units in a column, in firing order. Other control links arch to the right, and data links to the left."""

    height: int
    nodes: list[tuple[int, str, str]]
    paths: list[tuple[str, str]]
    """Each one's course, and the attributes that it links, if it is a data link."""


def graph(nodes: Sequence[tuple[str, str]], links: Iterable[tuple[int, int, str]]) -> Graph:
    """Of a workflow's `outline`."""
    paths = []
    for source, target, data in links:
        start, end = _ROW * source + 10, _ROW * target + 10
        if end - start == _ROW and not data:
            paths.append((f"M300 {start + 10}V{end - 10}", ""))
        elif end - start != _ROW:
            side, bulge = (150, -1) if data else (450, 1)
            out = side + bulge * round(min(180, 12 * math.sqrt(abs(end - start) / 4)))
            paths.append((f"M{side} {start}C{out} {start} {out} {end} {side} {end}", data))
    return Graph(_ROW * len(nodes), [(_ROW * row, path, kind) for row, (path, kind) in enumerate(nodes)], paths)
