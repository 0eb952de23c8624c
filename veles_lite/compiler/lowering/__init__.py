"""From each group of nodes to its launches."""

from collections.abc import Iterable
from dataclasses import replace

from veles_lite.compiler.fusion import Group
from veles_lite.compiler.lowering import (  # noqa: F401 (they register)
    attention,
    cumulative,
    elimination,
    fourier,
    generated,
    lookups,
    normalization,
    norms,
    products,
    recurrence,
    sorting,
    windows,
)
from veles_lite.compiler.lowering.site import LOWERINGS, Opaque, Site
from veles_lite.compiler.memory import BufferAssignment
from veles_lite.compiler.patterns import kernel_type
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Choice, Launch
from veles_lite.ops.graph import FLOAT, DType
from veles_lite.ops.slicing import Assemble


def lower(
    group: Group, placement: BufferAssignment, target: Target, fused: bool, pairs: bool = False
) -> Iterable[Launch]:
    site = Site(group, placement, target, fused, pairs)
    if group.anchor is None:
        return generated.reduction(site) if group.space else generated.elementwise(site)
    if isinstance(op := group.anchor.op, Opaque):
        return op.launches(target, site.inputs, [*map(placement.wanted, group.anchor.outputs)])
    dtype = kernel_type(group.anchor)
    if dtype == FLOAT or isinstance(op, Assemble):
        return LOWERINGS[type(op)](site, op)
    site = replace(site, target=target.for_type(dtype), pairs=False, float_target=target)
    return (_in_type(launch, dtype) for launch in LOWERINGS[type(op)](site, op))


def _in_type(launch: Launch, dtype: DType) -> Launch:
    """A tuned kernel is written in floats, and computes in the type of its first operand."""
    if isinstance(launch, Choice):
        launch = replace(launch, variants=[_in_type(variant, dtype) for variant in launch.variants])
    return replace(launch, dtype=dtype) if launch.dtype is None else launch
