"""Whether two arrays differ by more than rounding."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from veles_lite.array import Values
from veles_lite.errors import BadFormatError, MismatchError, shape_text
from veles_lite.sanitizer.locations import location
from veles_lite.testing.symptoms import symptom

TOLERANCE = 1e-4
"""For float32."""
_TOLERANCE_OF_HALVES, _TOLERANCE_OF_DOUBLES = 4e-3, 1e-9


@dataclass(frozen=True)
class Limits:
    """`tolerance` is for the whole, as a share of its largest magnitude. `rtol` and `atol` are for each element."""

    tolerance: float | None = None
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            if limit is not None and not (isinstance(limit, Real) and float(limit) >= 0):
                raise BadFormatError(f"{name} must be a number from 0 up, not {limit!r}.")

    @property
    def are_per_element(self) -> bool:
        return self.rtol is not None or self.atol is not None


def default_tolerance(dtype: np.dtype[Any], *, from_doubles: bool) -> float:
    """Doubles that were computed from float32 are no more precise than that."""
    if dtype == np.float16:
        return _TOLERANCE_OF_HALVES
    return _TOLERANCE_OF_DOUBLES if from_doubles and dtype.char in "dD" else TOLERANCE


class Comparison:
    """`errors` are the absolute differences: 0 between equal NaN or infinities, and infinite between unequal ones."""

    def __init__(self, actual: ArrayLike, expected: ArrayLike, what: str) -> None:
        self._actual, self._expected, self._what = np.asarray(actual), np.asarray(expected), what
        actual, expected = self._actual, self._expected
        if actual.shape != expected.shape:
            raise MismatchError(f"{what} is {shape_text(actual.shape)}, but should be {shape_text(expected.shape)}.")
        self.is_exact = actual.dtype.kind in "biu" and expected.dtype.kind in "biu"
        wide = np.result_type(actual, expected, np.float64)
        with np.errstate(all="ignore"):
            equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
            differences = np.abs(actual.astype(wide) - expected.astype(wide))
            if self.is_exact:  # doubles can't tell all integers of 64 bits apart
                differences = np.maximum(differences, 1)
            self.errors: Values = np.where(equal, 0.0, np.where(np.isnan(differences), np.inf, differences))
            self.magnitudes: Values = np.where(np.isfinite(expected), np.abs(expected.astype(wide)), 0.0)
            self.largest = float(self.magnitudes.max(initial=0.0))
            worst = self.errors.max(initial=0.0)
            self.worst = float(worst / self.largest) if worst else 0.0
            """The largest error, as a share of the largest expected magnitude."""

    @property
    def typical(self) -> float:
        """The median magnitude, zeros aside."""
        nonzero = self.magnitudes[self.magnitudes > 0]
        return float(np.median(nonzero)) if nonzero.size else 0.0

    def require_whole(self, tolerance: float, noise: float | Values = 0.0) -> None:
        self._require(np.maximum(tolerance * self.largest, noise), f"{tolerance:g} of the largest, {self.largest:g}")

    def require_each(self, rtol: float, atol: float, noise: float | Values = 0.0) -> None:
        self._require(noise + atol + rtol * self.magnitudes, f"rtol={rtol:g} and atol={atol:.3g}")

    def require_integers(self, atol: float | None) -> None:
        self._require(atol or 0, f"atol={atol:g}" if atol else "")

    def require(self, limits: Limits, default: float, noise: Callable[[], Values]) -> None:
        """Both for the whole and for each element. What the caller has left open makes room for `noise`.

        That is the error which rounding alone is seen to cause here. It is asked for only if it is needed.
        """
        if self.is_exact:
            self.require_integers(limits.atol)
        elif limits.are_per_element:
            rtol = default if limits.rtol is None else limits.rtol
            self.require_each(rtol, rtol * self.typical if limits.atol is None else limits.atol)
            if limits.tolerance is not None:
                self.require_whole(limits.tolerance)
        else:
            share = default if limits.tolerance is None else limits.tolerance
            if self.worst > share:
                self.require_whole(share, noise() if limits.tolerance is None and self.errors.max() < np.inf else 0.0)
            atol = share * self.typical
            if (self.errors > atol + share * self.magnitudes).any():
                self.require_each(share, atol, noise())

    def _require(self, limit: float | Values, stated: str) -> None:
        wrong = self.errors > limit
        if not wrong.any():
            return
        index = tuple(map(int, np.unravel_index(np.where(wrong, self.errors, 0).argmax(), wrong.shape)))
        actual, expected = self._actual, self._expected
        message = f"{self._what} is {actual[index]!s} at {index}, but should be {expected[index]!s}. "
        message += f"{wrong.sum()} of {wrong.size} values " + (f"are off by more than {stated}" if stated else "differ")
        raise MismatchError(f"{message}, {location(wrong)}. {symptom(actual, expected, wrong)}".strip(), self.worst)


def assert_close(
    actual: ArrayLike,
    expected: ArrayLike,
    what: str = "the result",
    tolerance: float = TOLERANCE,
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> float:
    """Return the largest error as a share of the largest expected magnitude, or raise if that exceeds `tolerance`.

    With `rtol` or `atol`, each element must also lie within `atol + rtol * abs(expected)`. Integers, NaN and infinities
    must be equal.

    Examples:
        >>> assert_close([1.00001, 2], [1, 2]) < 1e-5
        True
    """
    limits, comparison = Limits(tolerance, rtol, atol), Comparison(actual, expected, what)
    if comparison.is_exact:
        comparison.require_integers(None)
    comparison.require_whole(tolerance)
    if limits.are_per_element:
        comparison.require_each(rtol or 0.0, atol or 0.0)
    return comparison.worst
