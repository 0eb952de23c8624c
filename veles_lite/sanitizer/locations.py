"""Says in words where in an array some marked elements lie."""

from typing import Any

import numpy as np

from veles_lite.array import Values


def location(marked: Values) -> str:
    """Such as "everywhere" or "in the last column". At least one element is marked."""
    if marked.all():
        return "everywhere"
    axes = range(marked.ndim)
    hit: list[Any] = [marked.any(axis=tuple(other for other in axes if other != axis)) for axis in axes]
    parts = [_along(own, *_nouns(axis, marked.ndim)) for axis, own in enumerate(hit) if not own.all()]
    block = " and ".join(part for part in parts if part) if all(parts) else ""
    if block and marked[np.ix_(*hit)].all():
        return f"in {block}"
    if stretch := _along(marked.reshape(-1), "value", "values"):
        return f"in {stretch}"
    if _is_on_the_border(marked):
        return "on the border"
    return f"here and there in {block}" if block else "here and there"


def _nouns(axis: int, axes: int) -> tuple[str, str]:
    if axes == 1:
        return "value", "values"
    if axes == 2:
        return (("row", "rows"), ("column", "columns"))[axis]
    return f"slice of axis {axis}", f"slices of axis {axis}"


def _along(marked: Values, one: str, many: str) -> str:
    """The marked places of one axis, or nothing if they form no pattern."""
    places = np.flatnonzero(marked)
    first, last, count, end = int(places[0]), int(places[-1]), len(places), len(marked) - 1
    some = one if count == 1 else f"{count} {many}"
    if last - first + 1 == count:
        if count == end > 2:
            return f"all but the {'last' if first == 0 else 'first'} {one}"
        if first == 0 or last == end:
            return f"the {'first' if first == 0 else 'last'} {some}"
        return f"the {one} at {first}" if count == 1 else f"the {many} from {first} to {last}"
    if (first, last, count) == (0, end, 2):
        return f"the first and the last {one}"
    steps = np.unique(np.diff(places))
    return f"one of every {steps[0]} {many}" if len(steps) == 1 and count > 2 else ""


def _is_on_the_border(marked: Values) -> bool:
    inner = marked[tuple(slice(1, -1) if size > 4 else slice(None) for size in marked.shape)]
    return marked.sum() > 4 and not inner.any()
