"""What the wrong values of a result have in common, which often points to the fault."""

import numpy as np

from veles_lite.array import Values
from veles_lite.sanitizer.bands import UNWRITTEN

# Fewer values than this show any pattern by chance.
_FEWEST = 4


def symptom(actual: Values, expected: Values, wrong: Values) -> str:
    """A sentence, or nothing."""
    with np.errstate(all="ignore"):
        return _of_the_values(actual[wrong], expected[wrong]) or _of_the_order(actual, expected, wrong)


def _of_the_values(actual: Values, expected: Values) -> str:
    if actual.dtype.kind in "fc" and (actual.view(np.uint8) == UNWRITTEN).all():
        return "They were never written, or come from values that weren't."
    if np.isnan(actual).all():
        return "They are NaN, as from a variable without a first value, or a read outside an array."
    if not actual.any():
        return "They are 0."
    if "c" in (actual.dtype.kind, expected.dtype.kind):
        return ""
    found, wanted = actual.astype(float), expected.astype(float)
    for bits in (32, 16, 8):
        turns = (wanted - found) / 2**bits
        are_whole = (np.abs(turns) > 0.5) & (np.abs(turns) < 2**31) & (np.abs(turns - np.round(turns)) < 1e-5)
        if are_whole.all() and np.abs(found).max() <= 2**bits:
            return f"They are off by multiples of 2^{bits}, as when an integer of {bits} bits overflows."
    if len(found) < _FEWEST:
        return ""
    if (found == np.round(found)).all() and (np.abs(found - wanted) < 1).all():
        return "They have lost their fractions, as in an integer's type or division."
    if actual.dtype == np.float64 and _are_close(found, wanted, 1e-6):
        return "They are only as precise as float32."
    if _are_close(found, (factor := found[0] / wanted[0]) * wanted, 1e-6) and np.ptp(wanted):
        return f"They are {factor:.6g} times what they should be."
    return ""


def _of_the_order(actual: Values, expected: Values, wrong: Values) -> str:
    if wrong.sum() < _FEWEST or wrong.mean() < 0.5 or _are_close(actual, expected):
        return ""
    for axis in (axis for axis in range(actual.ndim) if actual.shape[axis] > 2):
        found, wanted = np.moveaxis(actual, axis, 0), np.moveaxis(expected, axis, 0)
        if _are_close(found[1:], wanted[:-1]) or _are_close(found[:-1], wanted[1:]):
            return f"The values are shifted by one along axis {axis}."
    if _are_close(np.sort(actual, None), np.sort(expected, None)):
        return "The right values are there, in other places, as from swapped strides."
    return ""


def _are_close(first: Values, second: Values, rtol: float = 1e-4) -> bool:
    return bool(np.allclose(first, second, rtol=rtol, atol=0))
