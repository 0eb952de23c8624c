"""The last step of initializing a workflow: cutting its traced units into regions, and compiling all its kernels."""

import itertools
from collections.abc import Collection, Sequence

from veles_lite.array import Array
from veles_lite.devices.device import KernelDevice
from veles_lite.errors import blame
from veles_lite.flow.kernel_unit import KernelUnit, plan_launches, try_and_bind
from veles_lite.flow.plan import Plan
from veles_lite.flow.readers import holders_of_arrays
from veles_lite.flow.traced import CompiledUnit, Work, work_of
from veles_lite.flow.unit import Repeater, Unit, wiring
from veles_lite.kernels.program import Program

Region = list[Work]


def build(flow: Unit, units: Sequence[Unit], *, fuse: bool, keep_all: bool) -> None:
    """The units are in firing order, nested ones included."""
    plans = _plans(flow, units, fuse, keep_all)
    own: dict[KernelUnit, Program] = {}
    for unit in units:
        if (
            isinstance(unit, KernelUnit)
            and not isinstance(unit, CompiledUnit)
            and isinstance(unit.device, KernelDevice)
        ):
            with blame(unit):
                own[unit] = plan_launches(unit)
    for device in {
        unit.device for unit in units if isinstance(unit, KernelUnit) and isinstance(unit.device, KernelDevice)
    }:
        programs = itertools.chain(own.values(), *(plan.programs for plan in plans))
        device.precompile(source for program in programs if program.device is device for source in program.sources)
    for plan in plans:
        plan.bind()
    for unit, program in own.items():
        with blame(unit):
            try_and_bind(unit, program)


def _plans(flow: Unit, units: Sequence[Unit], fuse: bool, keep_all: bool) -> list[Plan]:
    regions: list[Region] = []
    region_of: dict[Unit | None, Region] = {}
    for before, unit in zip([flow, *units], units, strict=False):
        if isinstance(unit, CompiledUnit):
            if not (fuse and _continues(before, unit, region_of)):
                regions.append([])
            regions[-1].append(work_of(unit))
            region_of[unit] = regions[-1]
    private = set() if keep_all or not regions else _private_arrays([flow, *units], region_of)
    followers: dict[int, list[Region]] = {id(region): [] for region in regions}
    strays: dict[Plan, Region] = {}
    for region in regions:
        if (leader := region[0].traced_with()) in region_of:
            followers[id(region_of[leader])].append(region)
        elif leader is not None:
            strays.setdefault(wiring(leader).program.plan, []).extend(region)
    plans = [plan.joined_by(own) for plan, own in strays.items()]
    for region in (region for region in regions if region[0].traced_with() is None):
        later = followers[id(region)]
        in_order = all(_follows(own[0].unit, region[-1].unit) and own[0].is_fusible() for own in [region, *later][1:])
        plans.append(Plan(region, later, private, fuse=fuse, in_order=in_order and region[0].is_fusible()))
    return plans


def _continues(before: Unit, unit: Unit, region_of: dict[Unit | None, Region]) -> bool:
    """Whether the unit always fires right after the one before it, in the same mode, on the same device."""
    if not isinstance(before, CompiledUnit) or [*wiring(unit).sources] != [before] or unit.device is not before.device:
        return False
    first, second = work_of(before), work_of(unit)
    leaders = [first.traced_with(), second.traced_with()]
    if any(leaders) and (region_of.get(leaders[0]) is not region_of.get(leaders[1]) or leaders[0] not in region_of):
        return False
    plain = isinstance(unit.device, KernelDevice) and first.is_fusible() and second.is_fusible()
    return plain and not second.has_own_shapes() and first.training_flag() is second.training_flag()


def _private_arrays(units: Sequence[Unit], region_of: dict[Unit | None, Region]) -> set[Array]:
    holders, traced = holders_of_arrays(units), [unit for unit in units if isinstance(unit, CompiledUnit)]
    for unit in traced:
        for array in work_of(unit).touched_arrays():
            holders[array].add(unit)

    def confined(array: Array) -> Collection[Unit]:
        regions = {id(region_of.get(unit)) for unit in holders[array]}
        private = len(regions) == 1 and id(None) not in regions and not array.kept
        return holders[array] if private else ()

    fused = (work_of(unit) for unit in traced if len(region_of[unit]) > 1)
    return {array for work in fused for array in work.intermediate_arrays(confined)}


def _follows(later: Unit, earlier: Unit) -> bool:
    """Whether a unit fires only after another has, in the same round: no join or loop lies between them."""
    while later is not earlier and len(wiring(later).sources) == 1 and not isinstance(later, Repeater):
        (later,) = wiring(later).sources
    return later is earlier
