"""From each group of nodes to its launches."""

from collections.abc import Iterable

from veles_lite.compiler.fusion import Group
from veles_lite.compiler.lowering import (  # noqa: F401 (they register)
    attention,
    generated,
    lookups,
    normalization,
    norms,
    products,
    recurrence,
    windows,
)
from veles_lite.compiler.lowering.site import LOWERINGS, Opaque, Site
from veles_lite.compiler.memory import BufferAssignment
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError
from veles_lite.kernels.launch import Launch
from veles_lite.ops.leaves import Load, value_type


def lower(
    group: Group, placement: BufferAssignment, target: Target, fused: bool, pairs: bool = False
) -> Iterable[Launch]:
    for array in (value.node.op.array for value in group.inputs if isinstance(value.node.op, Load)):
        if array.dtype.kind != "f" and array.dtype != value_type(array.dtype):
            raise BadFormatError(f"it takes float32 or int32 arrays, not {array.dtype.name}.")
    site = Site(group, placement, target, fused, pairs)
    if group.anchor is None:
        return generated.reduction(site) if group.space else generated.elementwise(site)
    if isinstance(op := group.anchor.op, Opaque):
        return op.launches(target, site.inputs, [*map(placement.wanted, group.anchor.outputs)])
    return LOWERINGS[type(op)](site, op)
