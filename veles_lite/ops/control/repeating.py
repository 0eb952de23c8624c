"""`while_loop`: the loop whose number of turns the values decide."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from veles_lite import limits
from veles_lite.array import Values
from veles_lite.errors import NoGradientError
from veles_lite.ops.control.branches import as_predicate
from veles_lite.ops.control.nesting import Control, closed, float_type, trace_a_turn, varied_inputs
from veles_lite.ops.graph import INT, Gradients, Node, Operand, Value
from veles_lite.ops.leaves import scalar
from veles_lite.ops.subgraph import Subgraph, parameter


@dataclass(frozen=True, eq=False)
class While(Control):
    """Its inputs, and those of both subgraphs, are the carries and then what they have captured."""

    test: Subgraph
    body: Subgraph
    carries: int
    most: int | None = None
    """A run that would take more turns raises."""

    @property
    def subgraphs(self) -> Sequence[Subgraph]:
        return [self.test, self.body]

    @property
    def turns(self) -> None:
        return None

    def limit_turns(self, most: int) -> None:
        """In place, since only the whole graph of a file tells what share of its limits is this loop's."""
        object.__setattr__(self, "most", most if self.most is None else min(most, self.most))

    def __call__(self, inputs: Sequence[Value]) -> Sequence[Value]:
        return Node(self, inputs, [carry.type for carry in self.body.inputs[: self.carries]]).outputs

    def compute(self, node: Node, *inputs: Values) -> tuple[Values, ...]:
        carries, captured, dtype = inputs[: self.carries], inputs[self.carries :], float_type(node, inputs)
        for turn in itertools.count():
            if not self.test.compute([*carries, *captured], dtype)[0]:
                break
            if turn == self.most:
                raise limits.too_many_turns(turn)
            carries = tuple(self.body.compute([*carries, *captured], dtype))
        return carries

    def gradients(self, node: Node, dys: Gradients, wanted: Sequence[bool]) -> Gradients:
        if all(dys[place] is None for place in varied_inputs(self.body, self.carries, wanted) if place < self.carries):
            return ()  # the variables only decide the number of turns
        raise NoGradientError(
            "no gradient passes through a while_loop, since nobody knows how many turns to keep. Use ops.scan over "
            "the most turns that it may take, with ops.where to hold the carry still, or put the loop's inputs through "
            "ops.stop_gradient."
        )


def while_loop(test: Callable[[Any], Operand], step: Callable[[Any], Any], carry: Any) -> Any:
    """`carry = step(carry)` for as long as `test(carry)` holds. The carry keeps its tree of shapes and types.

    Examples:
        >>> from veles_lite import jit, ops
        >>> halved = jit(lambda x: ops.while_loop(lambda x: x > 1, lambda x: x / 2, x))
        >>> float(halved(20.0))
        0.625
    """
    count = parameter((), INT)

    def tested_step(before: Any) -> tuple[Any, Value]:
        goes_on = as_predicate(test(before), "what while_loop's test gives")
        return step(before), goes_on

    turn = trace_a_turn(tested_step, carry, count)
    (tester, body), captured = closed([*turn.befores, count], [turn.given], [*turn.afters, count + 1])
    op = While(tester, body, len(body.results))
    return turn.finished(carry, op([*turn.firsts, scalar(0, INT), *captured])[:-1])
