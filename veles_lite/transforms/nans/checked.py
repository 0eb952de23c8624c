"""`jit(debug_nans=True)`."""

from __future__ import annotations

from typing import Any

import numpy as np

from veles_lite.errors import DivergenceError, blame
from veles_lite.transforms.function import Function
from veles_lite.transforms.nans.inspector import Inspector
from veles_lite.transforms.nans.messages import describe


class CheckedFunction(Function):
    """A call that leaves NaN or an infinity in a result or in an array is undone, and raises."""

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inspector = Inspector()
        with self.lock, blame(self.name):
            with inspector.active():
                results = super().call(arguments, keywords)
            self._check(inspector)
        return results

    def _check(self, inspector: Inspector) -> None:
        caller = next(iter(self.programs)).recorded
        caller.publish()
        written = dict.fromkeys([*(output.array for output in caller.outputs), *inspector.stored_arrays])
        spoilt = [array for array in written if not np.isfinite(array.peek()).all()]
        if not spoilt:
            return
        findings = inspector.repeat()
        faults = [fault for array in spoilt for fault in findings.faults_in(array)]
        fault = next((fault for fault in faults if not fault.is_a_mask), None)
        if faults and fault is None:
            return
        for array, values in inspector.first_values.items():
            if array in written:
                array.write(values)
        if fault is None:
            raise DivergenceError(f"a result isn't finite on {self.device}, though it is when numpy repeats the call.")
        names = {feed.array: f"Array {place} of its arguments" for place, feed in enumerate(caller.inputs)}
        raise DivergenceError(f"a result, or an array that it writes, isn't finite.\n{describe(fault, names)}")
