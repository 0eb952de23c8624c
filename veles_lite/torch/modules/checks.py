"""Raising where PyTorch would, as for an index out of range."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.complaints import complain
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Value
from veles_lite.ops.leaves import Load
from veles_lite.ops.views import unviewed
from veles_lite.torch.operators.requirements import Requirement, first_failure, spoilt
from veles_lite.units.batches.tensor import known_values
from veles_lite.units.layers.tracer import check_on_the_host, current_tracer


def checked(outputs: Sequence[Value], required: Sequence[Requirement]) -> Sequence[Value]:
    """The same outputs, of a run that raises if a requirement fails. A graph for a file can only give NaN."""
    tracer = current_tracer()
    trace = tracer.trace
    if trace.conditions is not None and not trace.is_nested:
        trace.conditions += (own.holds for own in required)
    elif not trace.shows_prints:
        return [spoilt(y, required) for y in outputs]
    elif open_ones := [own for own in required if not _holds_for_all_data(own)]:
        complain(first_failure(open_ones), [(f"{own.complaint}.", tracer.callers[-1]) for own in open_ones])
    return outputs


def _holds_for_all_data(requirement: Requirement) -> bool:
    """Tokens that come straight from a loader are checked once, so that a step needn't wait for the host."""
    if requirement.test is None:
        return False
    x, test = requirement.test
    while isinstance(op := (x := unviewed(x)).node.op, Elementwise) and op.name in ("to_int32", "to_int64"):
        x = x.node.inputs[0]
    known = known_values(op.array).values() if isinstance(op, Load) else ()
    if not known or not all(map(test, known)):
        return False
    check_on_the_host(current_tracer().trace, x, partial(_require, requirement))
    return True


def _require(requirement: Requirement, values: Values) -> None:
    assert requirement.test is not None
    if not requirement.test[1](values):
        raise BadFormatError(f"{requirement.complaint}.")
