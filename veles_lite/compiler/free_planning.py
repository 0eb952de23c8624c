"""From a graph that was traced with markers to the plain data of a `FreeProgram`."""

from __future__ import annotations

from collections.abc import Sequence

from veles_lite.array import Array
from veles_lite.compiler.executable import Executable
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.options import Options
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.kernels.free_plan import FreeLaunch, FreePlan, Port
from veles_lite.kernels.free_sizes import NotFreeError, factors, is_free
from veles_lite.kernels.launch import Launch, PackLaunch
from veles_lite.kernels.source import kernel_source
from veles_lite.ops.products import LiveRows


def free_plan(
    graph: Graph,
    options: Options,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    least: tuple[int, ...],
    most: tuple[int, ...],
) -> tuple[FreePlan, list[Array]]:
    """Also the constant arrays. While they live, other programs share their packed weights."""
    device = options.device
    assert isinstance(device, CPUDevice)
    launches = _compiled_launches(graph, options, device)
    temporaries, counters, constants = _sorted_arrays(launches, {*inputs, *outputs})
    scratch = max(launch.scratch_bytes for launch in launches)
    slots = {array: slot for slot, array in enumerate([*inputs, *outputs])}
    slots |= {array: slot for slot, tenants in enumerate(temporaries, len(slots)) for array in tenants}
    scratch_slot = len(inputs) + len(outputs) + len(temporaries)
    slots |= {array: slot for slot, array in enumerate([*counters, *constants], scratch_slot + 1)}
    sources: dict[tuple[str, str], int] = {}

    def planned(launch: Launch) -> FreeLaunch:
        source = kernel_source(launch, device.backend, device.target), launch.name
        own = [None if array is None else slots[array] for array in launch.arrays]
        if launch.scratch:
            own.append(scratch_slot)
        groups = launch.grid_on(device.target).groups
        return FreeLaunch(sources.setdefault(source, len(sources)), (*own,), (*launch.sizes.values(),), groups)

    planned_launches = [*map(planned, launches)]
    for array in constants:
        array.send(device)
    device.synchronize()  # the weights are packed
    plan = FreePlan(
        markers=options.free,
        least=least,
        most=most,
        sources=[*sources],
        launches=planned_launches,
        inputs=[Port(array.shape, array.dtype.name) for array in inputs],
        outputs=[Port(array.shape, array.dtype.name) for array in outputs],
        temporaries=[sorted({array.device_bytes for array in tenants}) for tenants in temporaries],
        counters=[scratch, *(array.device_bytes for array in counters)],
        constants=[array.reserve(device) for array in constants],
        largest_values=_largest_values(graph, options),
    )
    return plan, constants


def _compiled_launches(graph: Graph, options: Options, device: CPUDevice) -> list[Launch]:
    """Without those that pack constant weights, which have been submitted."""
    executable = Executable(graph, options)
    programs = executable.programs([0])
    if programs != executable.steps(0):
        raise NotFreeError("a part of it runs on the host.")
    device.precompile(source for program in programs for source in program.sources)
    for program in programs:
        program.compile()
    return [launch for program in programs for launch in program.launches]


def _sorted_arrays(launches: Sequence[Launch], ports: set[Array]) -> tuple[list[list[Array]], list[Array], list[Array]]:
    """The temporaries, in groups that can share memory; what is written but has one size; and what is only read."""
    arrays = dict.fromkeys(array for launch in launches for array in launch.arrays if array and array not in ports)
    written = {array for launch in launches for array in (*launch.updates, *launch.writes)}
    packed = {array for launch in launches if isinstance(launch, PackLaunch) for array in launch.writes if array}
    homes = Arena().assign_slots([launches], (), packed, lasting=False)
    temporaries: dict[Array, list[Array]] = {}
    counters, constants = [], []
    for array in arrays:
        if array.is_temporary and array not in packed:
            temporaries.setdefault(homes.get(array, array), []).append(array)
        elif array in written:
            counters.append(array)
        else:
            constants.append(array)
    return [*temporaries.values()], counters, constants


def _largest_values(graph: Graph, options: Options) -> list[int]:
    """For each way of growing with the batch."""
    values = (y for node in graph.nodes if not isinstance(node.op, LiveRows) for y in node.outputs)
    sizes = sorted({value.padded_size for value in values if is_free(value.padded_size, options.free[:1])})
    return [*{factors(size, options.free)[1:]: size for size in sizes}.values()]
