"""A graph, compiled for one device: the passes in their order, and the steps that they leave."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from veles_lite import limits
from veles_lite.array import Array
from veles_lite.compiler.attention_gradients import join_attention_gradients
from veles_lite.compiler.borders import fold_borders
from veles_lite.compiler.both_ways import join_directions
from veles_lite.compiler.byte_products import multiply_bytes, pool_bytes
from veles_lite.compiler.complex_numbers import split_complex, viewed_as
from veles_lite.compiler.control.histories import keep_histories
from veles_lite.compiler.control.inlining import inlined
from veles_lite.compiler.control.lifting import lift_products
from veles_lite.compiler.control.lowering import lower_control, moves_pointers
from veles_lite.compiler.control.pruning import prune
from veles_lite.compiler.excitation import excite_weights
from veles_lite.compiler.fields import align_fields
from veles_lite.compiler.folding import fold_scales
from veles_lite.compiler.fusion import Fusion, Group
from veles_lite.compiler.gelu import shorten_gelus
from veles_lite.compiler.graph import Graph
from veles_lite.compiler.index_checks import check_indices
from veles_lite.compiler.long_rows import spread_long_rows
from veles_lite.compiler.lookups import move_whole_lines
from veles_lite.compiler.lowering import lower
from veles_lite.compiler.lowering.merging import merged
from veles_lite.compiler.lowering.stages import staged
from veles_lite.compiler.memory import Arena, BufferAssignment
from veles_lite.compiler.moments import measure_in_epilogues
from veles_lite.compiler.narrowing import narrow_to_slices
from veles_lite.compiler.options import Options
from veles_lite.compiler.pooled import sink_unpools
from veles_lite.compiler.producers import join_producers
from veles_lite.compiler.product_updates import can_update_in_products, update_in_products
from veles_lite.compiler.quantization import quantize
from veles_lite.compiler.reference import GroupsReference
from veles_lite.compiler.rounding import round_to_bfloat16, round_to_tf32
from veles_lite.compiler.row_updates import update_by_rows
from veles_lite.compiler.selections import find_selections
from veles_lite.compiler.simplification import simplify
from veles_lite.compiler.stencils import expose_stencils
from veles_lite.compiler.sums import reshape_sums
from veles_lite.compiler.unfolding import unfold_for_pairs
from veles_lite.compiler.weight_orders import fold_weight_orders
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.control import Compound, Step, all_steps
from veles_lite.kernels.free_sizes import free_names
from veles_lite.kernels.launch import Launch
from veles_lite.kernels.program import Program
from veles_lite.kernels.tuning import tune
from veles_lite.ops.control.nesting import Control
from veles_lite.ops.convolution import Conv
from veles_lite.ops.cost import require_affordable
from veles_lite.ops.interpreter import Interpreter
from veles_lite.ops.leaves import Constant
from veles_lite.ops.narrow import IntegerConv, IntegerMatMul
from veles_lite.ops.pooling import SelectPool
from veles_lite.ops.subgraph import Parameter


class HostStep:
    """Groups that numpy computes, one after another."""

    def __init__(self, groups: Sequence[Group], placement: BufferAssignment, needed: Collection[object]):
        results = [value for group in groups for value in group.results]
        given = {value for group in groups for value in group.inputs} - {*results}
        kept = [value for value in results if value in needed]
        self._interpreter = Interpreter(kept, given.__contains__)
        self._inputs = {value: placement.array(value) for value in self._interpreter.given}
        self._outputs = [placement.array(value) for value in kept]

    @property
    def arrays(self) -> list[Array]:
        return [*self._inputs.values(), *self._outputs]

    def run(self) -> None:
        results = self._interpreter(
            {value: viewed_as(array.peek(), value.dtype) for value, array in self._inputs.items()}
        )
        for array, result in zip(self._outputs, results, strict=True):
            values = viewed_as(result, array.dtype)
            # A view of another array's values can be held too, since those never change.
            if array.is_temporary:
                array.hold(values.reshape(array.shape))
            else:
                array.write(values.reshape(array.shape))


def _optimized(graph: Graph, options: Options, target: Target | None) -> Graph:
    """Without a target, numpy is to interpret it, and it changes only as far as precision and bytes ask."""
    constants, fuse = options.constants, options.fuse and target is not None
    has_loops = any(isinstance(node.op, Control) for node in graph.nodes)
    if has_loops:
        graph = prune(graph)
    for node in graph.nodes:
        if isinstance(node.op, Parameter):
            with blame(node.scope.owner) if node.scope.owner else nullcontext():
                raise BadFormatError(node.op.why_unavailable)
    if target is not None or options.precision in ("tf32", "bfloat16", "int8"):
        graph = split_complex(graph, target)
    graph = check_indices(graph)
    if has_loops and target is not None:
        graph = prune(lift_products(graph, target)) if fuse else graph
        graph = keep_histories(graph, partial(moves_pointers, device=options.device))
    if fuse and target is not None and target.shapes == "cpu":
        graph = pool_bytes(shorten_gelus(graph))
    graph = multiply_bytes(graph, constants, target, options.free)
    if fuse and target is not None and target.shapes == "gpu":
        graph = spread_long_rows(graph)
    if fuse and not options.free:
        graph = move_whole_lines(graph)
    if target is not None or options.precision == "int8":
        graph = simplify(graph, constants, options.free)
    if fuse and not options.free and (by_rows := update_by_rows(graph)) is not graph:
        graph = simplify(by_rows, constants)
    if options.precision == "int8":
        graph = quantize(graph, constants, target)
    elif fuse and any(isinstance(node.op, Constant) for node in graph.nodes):
        graph = simplify(fold_scales(graph), constants, options.free)
    if fuse and options.precision != "int8":
        graph = narrow_to_slices(fold_borders(graph, options.free), options.free)
    if fuse and target is not None and target.shapes == "cpu" and options.precision == "float32":
        graph = excite_weights(graph, constants, options.free)
    if fuse and options.precision in ("float32", "float64") and not options.free:
        graph = align_fields(expose_stencils(graph))
    if fuse and target is not None and options.precision in ("float32", "float64"):
        graph = reshape_sums(graph, replace(target, free=options.free))
    if fuse and target is not None and target.shapes == "cpu" and target.width > 1:
        graph = find_selections(graph, replace(target, free=options.free))
    if fuse and target is not None and target.shapes == "cpu" and not options.free:
        graph = join_attention_gradients(graph)
    if fuse and any(isinstance(node.op, SelectPool) for node in graph.nodes):
        graph = sink_unpools(graph)
    if fuse and target is not None and target.shapes == "cpu" and _in_pairs(options, target):
        graph = unfold_for_pairs(graph, constants)
    if options.precision in ("tf32", "bfloat16"):
        on_gpu = target is not None and target.shapes == "gpu"
        rounded = round_to_tf32 if options.precision == "tf32" else round_to_bfloat16
        graph = rounded(graph, options.dtype, on_gpu=on_gpu)
        graph = graph if target is None else simplify(graph, constants, options.free)
    if fuse and target is not None and target.shapes == "cpu" and any(type(node.op) is Conv for node in graph.nodes):
        graph = fold_weight_orders(graph)
        if options.precision == "float32" and not options.free:
            graph = measure_in_epilogues(graph)
    if can_update_in_products(options):
        graph = update_in_products(graph)
    return graph


def _in_pairs(options: Options, target: Target) -> bool:
    return options.precision == "bfloat16" and "bfloat16" in target.dot_types


class Executable:
    """`steps(position)` compute the nodes whose scope has that position."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.options = options
        if options.precision == "bfloat16" and isinstance(options.device, KernelDevice):
            options.device.try_word_instructions()
        target = options.device.target if isinstance(options.device, KernelDevice) else None
        fuse, on_cpu = options.fuse and target is not None, target is not None and target.shapes == "cpu"
        self._pairs = target is not None and _in_pairs(options, target)
        require_affordable(graph.nodes)
        with limits.bounded(None):  # the passes' copies of the nodes don't count
            graph = _optimized(graph.unmarked(), options, target)
        has_bytes = any(isinstance(node.op, IntegerMatMul | IntegerConv) for node in graph.nodes)
        if has_bytes and isinstance(options.device, KernelDevice):
            options.device.try_word_instructions()
        fusion = Fusion(graph, fuse, on_cpu=on_cpu, fixed_sizes=not options.free)
        if fuse and target is not None and options.precision == "float32":
            join_producers(fusion, replace(target, free=options.free))
        if fuse and on_cpu:
            join_directions(fusion)
        self.placement = BufferAssignment(graph, fusion, options.constants, narrow=self._pairs, on_cpu=on_cpu)
        if fuse and on_cpu and not options.free:
            self.placement.overwrite_spent_operands()
        self.groups, self._fused = self.placement.groups, fusion.fuse
        self._steps: dict[int, list[Step]] = {}
        self._owners: dict[Program, object] = {}
        self._references: dict[Program, GroupsReference] = {}
        self._controls: dict[Group, Step | Launch] = {}
        """What runs each loop or branch."""
        self._subgraphs: list[Executable] = []
        self._seen_by_loops: set[Array] = set()
        self.shared: set[Array] = set()
        self._bound = False

    @property
    def private_bytes(self) -> int:
        """Of the arrays that only its bound steps see."""
        arrays: set[Array] = set()
        for step in all_steps(itertools.chain(*self._steps.values())):
            if isinstance(step, HostStep):
                arrays.update(array for array in step.arrays if array.is_temporary)
            elif isinstance(step, Compound):
                arrays.update(array for array in step.own_arrays if array.is_temporary)
            elif isinstance(step, Program) and step.bound is not None:
                arrays.update(filter(step.is_private, step.outputs))
        return sum(array.device_bytes for array in arrays)

    def steps(self, position: int) -> list[Step]:
        """They are planned when first asked for, and compiled by `bind` or at their first run."""
        if position not in self._steps:
            own = [group for group in self.groups if group.scope.position == position]
            self._controls |= {group: self._control(group) for group in own if _is_control(group)}
            self._steps[position] = [*map(self._step, (list(run) for _, run in itertools.groupby(own, self._kind)))]
            if self._bound:
                self._try_and_tune(self.programs([position]))
        return self._steps[position]

    def programs(self, positions: Iterable[int]) -> list[Program]:
        """With those in loops and branches."""
        steps = all_steps(step for position in positions for step in self.steps(position))
        return [step for step in steps if isinstance(step, Program)]

    def release_outgrown_buffers(self) -> None:
        """While it is idle."""
        for step in itertools.chain(*self._steps.values()):
            if isinstance(step, Program):
                step.release_outgrown_buffers()

    def bind(self, regions: Sequence[Sequence[int]], arena: Arena | None = None, *, lasting: bool = False) -> None:
        """Compile the steps of these positions. With an arena, they must be all, and their arrays share memory."""
        programs = self.programs(itertools.chain(*regions))
        self._try_and_tune(programs)
        self._bound = True
        if programs:
            programs[0].device.precompile(source for program in programs for source in program.sources)
        for program in programs:
            with blame(self._owners[program]):
                program.compile()
        if arena is not None:
            self._share_memory(regions, arena, lasting=lasting)
        for program in programs:
            with blame(self._owners[program]):
                program.bind()

    def _try_and_tune(self, programs: Sequence[Program]) -> None:
        if programs and (trials := programs[0].device.trials) is not None:
            trials.require(programs, self._references)
        tune(programs)

    def _share_memory(
        self, regions: Sequence[Sequence[int]], arena: Arena, outer: Collection[Array] = (), *, lasting: bool = False
    ) -> None:
        """What the host or a loop sees has memory of its own, and so have the `outer` graph's arrays."""
        unshared = {*outer}
        for step in itertools.chain(*self._steps.values()):
            if isinstance(step, HostStep):
                unshared.update(step.arrays)
        unshared |= self._seen_by_loops
        by_region = [[step for at in own for step in self.steps(at) if isinstance(step, Program)] for own in regions]
        launches = ([launch for program in own for launch in program.launches] for own in by_region)
        slots = arena.assign_slots(launches, self.placement.labelled, unshared, lasting=lasting)
        self.shared = {*slots}
        for program in itertools.chain(*by_region):
            program.redirect(slots)
        for subgraph in self._subgraphs:
            subgraph._share_memory([[0]], Arena(), unshared)  # noqa: SLF001

    def _control(self, group: Group) -> Step | Launch:
        node, device = group.anchor, self.options.device
        assert node is not None
        assert isinstance(device, KernelDevice)
        self._seen_by_loops.update(map(self.placement.array, (*group.inputs, *group.results)))
        subgraphs: list[Executable] = []

        def compiled(graph: Graph) -> list[Step]:
            subgraphs.append(Executable(graph, self.options))
            return subgraphs[-1].steps(0)

        with blame(group.scope.owner), limits.bounded(None):
            step = lower_control(node, self.placement, device, compiled)
        if self._fused and not self.options.free and (launch := inlined(step, device.target)):
            return launch
        self._subgraphs += subgraphs
        for subgraph in subgraphs:
            self._references |= subgraph._references  # noqa: SLF001
        programs = [part for part in all_steps([step]) if isinstance(part, Program)]
        self._owners |= dict.fromkeys(programs, group.scope.owner)
        # A script looks at the versions of weights only once. An outer loop narrows this further.
        steady = {*map(self.placement.array, group.inputs)}
        for program in programs:
            program.keep_packed_weights(steady.__contains__)
        return step

    def _step(self, groups: list[Group]) -> Step:
        device, placement = self.options.device, self.placement
        if groups[0].scope.on_host:
            needed = {value for group in {*self.groups} - {*groups} for value in group.inputs}
            needed |= {value for group in groups for value in group.results if placement.is_stored(value)}
            return HostStep(groups, placement, needed)
        if (control := self._controls.get(groups[0])) and not isinstance(control, Launch):
            return control

        def lowered(target: Target) -> Iterator[Launch]:
            for group in groups:
                if isinstance(control := self._controls.get(group), Launch):
                    yield control
                    continue
                with blame(group.scope.owner):
                    yield from lower(group, placement, target, self._fused, self._pairs)

        def launches(target: Target) -> Iterator[Launch]:
            free = self.options.free
            own = lowered(replace(target, precision=self.options.precision, free=free))
            if free:  # what is small now needn't stay so, so nothing is merged or staged
                return (replace(launch, sizes={**launch.sizes, **free_names(free)}) for launch in own)
            return staged(merged(own, target), target)

        assert isinstance(device, KernelDevice)
        with blame(groups[0].scope.owner):
            program = Program(device, launches, self.options.constants.prepared)
        self._owners[program] = groups[0].scope.owner
        self._references[program] = GroupsReference(groups, placement, self.options.precision)
        return program

    def _kind(self, group: Group) -> object:
        """Neighbours of one kind make one step. A host step reads all before it writes, so a copy stands alone."""
        if group.scope.on_host:
            return group if group in self.placement.copies else True
        return group in self._controls and not isinstance(self._controls[group], Launch) and group


def _is_control(group: Group) -> bool:
    return group.anchor is not None and isinstance(group.anchor.op, Control) and not group.scope.on_host
