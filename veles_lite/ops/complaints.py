"""Raising an error for what only a run's values show."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from veles_lite.array import Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.graph import INT, Node, Operation, Value, current_scope, emit, scoped


@dataclass(frozen=True, eq=False)
class Complain(Operation):
    """Raises if its last input is the number of a complaint, from 1. A token may come before it, as for a print."""

    PURE = False

    complaints: Sequence[tuple[str, object]]
    """The message for each, and the unit that it belongs to."""

    def compute(self, node: Node, *inputs: Values) -> Values:
        if number := int(inputs[-1].max()):
            message, owner = self.complaints[number - 1]
            error = BadFormatError(message)
            error.where = None if owner is None else str(owner)
            raise error
        return np.zeros((), INT)


def complain(number: Value, complaints: Sequence[tuple[str, object]]) -> None:
    """At each run, unless the number is 0. The host has to wait for it."""
    context = CONTEXT.get()
    assert context is not None
    token = context.load(context.token)
    with scoped(replace(current_scope(), on_host=True)):
        token = emit(Complain(complaints), [token, number], (), INT)
    context.store(context.token, token)
