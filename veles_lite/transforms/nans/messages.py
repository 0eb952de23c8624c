"""A fault in words."""

from __future__ import annotations

import cmath
from collections.abc import Mapping

from veles_lite.array import Array
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.gathering import Gather
from veles_lite.transforms.nans.sources import Source
from veles_lite.transforms.nans.taints import Fault


def number_text(number: complex) -> str:
    return "NaN" if cmath.isnan(number) else f"{number:.3g}"


def describe(fault: Fault, names: Mapping[Array, str]) -> str:
    """A line for each link from the first cause on, with the user's code below it. `names` are for arrays."""
    chain = [fault]
    while (cause := chain[0].cause) is not None:
        chain.insert(0, cause)
    if len(chain) > 1 and chain[0].is_a_mask and chain[0].array is None:
        del chain[0]  # the next link shows the infinity as its operand
    lines, shown = [], None
    for link in chain:
        lines.append(_event(link, names))
        if link.array is None and link.source.line not in (None, shown):
            lines += _quoted(link.source)
            shown = link.source.line
    if where := next((link.hidden_by for link in chain if link.hidden_by), None):
        place = f" in line {where.line[1]}" if where.line else ""
        lines.append(
            f"The where{place} drops that value, but the gradient of its untaken side is still computed, and 0 × inf "
            "is NaN. Give that side a safe operand, as in where(ok, f(where(ok, x, 1)), y)."
        )
    elif fault.root.source.is_gradient and not is_an_overflow(fault.root):
        lines.append("Its value is finite there, but its slope isn't. Keep clear of that point, as x + 1e-12 does.")
    return "\n".join(lines)


def is_an_overflow(fault: Fault) -> bool:
    """Whether its operands were too large, rather than outside the operation's domain."""
    if not fault.node.inputs or isinstance(fault.node.op, Gather):
        return False
    if isinstance(fault.node.op, Elementwise):
        return cmath.isinf(fault.number) and 0 not in fault.operands and fault.node.op.name != "log1p"
    return fault.node.op.PURE


def _event(fault: Fault, names: Mapping[Array, str]) -> str:
    source, number = fault.source, number_text(fault.number)
    if fault.array is not None and fault.array in names:
        return f"{names[fault.array]} holds {number}."
    if fault.array is not None:
        event = f"an array that it reads holds {number}"
    elif not fault.node.inputs:
        event = f"a constant is {number}"
    elif fault.cause is not None and cmath.isnan(fault.cause.number) == cmath.isnan(fault.number):
        event = f"that reached the gradient of {source.operation}"
    else:
        event = f"{'the gradient of ' if source.is_gradient else ''}{source.operation} made {number}{_operands(fault)}"
    if fault.steps:
        event += f", in step {' and '.join(map(str, fault.steps))} of {'its loops' if fault.steps[1:] else 'a loop'}"
    return f"In {source.layer}, {event}." if source.layer else f"{event[0].upper()}{event[1:]}."


def _operands(fault: Fault) -> str:
    op = fault.node.op
    if isinstance(op, Elementwise):
        return f", as {op.name}({', '.join(map(number_text, fault.operands))})"
    if fault.cause is not None:
        return f" from {number_text(fault.cause.number)}"
    if isinstance(op, Gather):
        return ", since an index is out of range"
    return f" from values of up to {number_text(max(fault.operands))}" if fault.operands else ""


def _quoted(source: Source) -> list[str]:
    assert source.line is not None
    file, number = source.line
    return [f'  File "{file}", line {number}', *([f"    {source.code}"] if source.code else [])]
