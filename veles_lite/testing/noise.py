"""How large an error rounding alone causes in each result, found by trying it on numpy.

Where terms cancel, that can be far more than a share of the result. A fixed allowance for it would hide the faults
in small values that stand beside a large one.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial

import numpy as np

from veles_lite.array import Values
from veles_lite.devices.device import NumpyDevice
from veles_lite.errors import VelesError
from veles_lite.testing.closeness import Comparison
from veles_lite.testing.inputs import Inputs, arrays_of, map_arrays
from veles_lite.testing.subject import Label, Run, Subject

_LOG = logging.getLogger("veles_lite.run")
# A kernel may add up one term after another, where numpy adds in pairs.
_MARGIN = 32


class Noise:
    def __init__(self, subject: Subject, inputs: Inputs, expected: Mapping[Label, Values], device: NumpyDevice) -> None:
        self._subject, self._inputs, self._expected, self._device = subject, inputs, expected, device

    def of(self, label: Label, comparison: Comparison, share: float) -> Values:
        """For each element.

        An error that is small beside the inputs and results may turn up anywhere. A larger one, as in the logarithm
        of what is left of a cancellation, counts only near the place where numpy has it.
        """
        most = share * self._largest
        anywhere, nearby = self._of_integers(comparison, share), np.zeros(comparison.errors.shape)
        for results in self._samples:
            if label in results and results[label].shape == nearby.shape:
                errors = Comparison(results[label], self._expected[label], "").errors
                # A large value's own rounding says nothing of the others.
                errors = np.where((errors > share / 100 * comparison.magnitudes) & (errors < np.inf), errors, 0)
                anywhere = max(anywhere, _MARGIN * float(errors[errors <= most].max(initial=0)))
                nearby = np.maximum(nearby, _spread(np.where(errors > most / _MARGIN, errors, 0)))
        # Where numpy itself misses the limit, errors no longer grow in proportion to the rounding.
        if (is_lost := nearby > most).any():
            _LOG.warning(
                "%s: %d of the %d values of %s can hardly be checked, since rounding spoils them on numpy too.",
                label.unit, is_lost.sum(), is_lost.size, label.array,
            )  # fmt: skip
        return np.maximum(min(anywhere, most), np.where(is_lost, _MARGIN**2, _MARGIN) * nearby)

    def _of_integers(self, comparison: Comparison, share: float) -> float:
        """numpy computes with integers in doubles, so it shows none of the rounding that a kernel's floats have."""
        integers = [values for values in arrays_of(self._inputs) if values.dtype.kind in "iu" and values.size]
        typical = max((float(np.median(np.abs(values.astype(float)))) for values in integers), default=0.0)
        return share * min(typical / 50, 100 * comparison.typical)

    @cached_property
    def _largest(self) -> float:
        floats = [
            values for values in [*arrays_of(self._inputs), *self._expected.values()] if values.dtype.kind in "fc"
        ]
        return max((float(np.abs(values[np.isfinite(values)]).max(initial=0)) for values in floats), default=0.0)

    @cached_property
    def _samples(self) -> list[dict[Label, Values]]:
        """From the inputs as they are, and with one of their last bits flipped."""
        flipped = [map_arrays(partial(_flipped, bit), self._inputs) for bit in (1, 2) if arrays_of(self._inputs)]
        runs = [Run(self._device, inputs, lambda _: self._device) for inputs in [self._inputs, *flipped]]
        for run in runs:
            with suppress(VelesError):
                self._subject.observe(run)
        return [run.results for run in runs]


def _spread(errors: Values) -> Values:
    """The largest of each element and its neighbours, since any one error may be small by chance."""
    for axis in range(errors.ndim):
        errors = np.max([np.roll(errors, shift, axis) for shift in range(-2, 3)], axis=0)
    return errors


def _flipped(bit: int, values: Values) -> Values:
    """Equal values stay equal, and whole numbers, which may be labels or counts, stay as they are."""
    if values.dtype.kind not in "fc":
        return values
    parts = np.ascontiguousarray(values).reshape(-1).view(values.real.dtype)
    moved = (parts.view(f"u{parts.itemsize}") ^ bit).view(parts.dtype)
    return np.where(parts == np.round(parts), parts, moved).view(values.dtype).reshape(values.shape)
