"""Launches that are compiled and bound once, and then only replayed."""

from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from veles_lite.array import Array, Layout
from veles_lite.devices.cpu.device import CPUDevice
from veles_lite.devices.device import (
    ALL_TYPES,
    Buffer,
    Kernel,
    KernelDevice,
    MissingTypeError,
    NeedsOpenCLError,
    Target,
)
from veles_lite.errors import BadFormatError, DeviceError, GraphError
from veles_lite.kernels.brief import BriefRun
from veles_lite.kernels.launch import Counter, Grid, Launch, PackLaunch, floor_power_of_two
from veles_lite.kernels.pointers import checked
from veles_lite.kernels.source import is_built_in, kernel_source, wide_types_in

Submit = Callable[[tuple[object, ...]], None]
_RUNS_BEFORE_BRIEF, _RUNS_BETWEEN_TRIES = 8, 256
_BINDING = attrgetter("layout", "generation")


class _PackedWeights(Array):
    versions: Sequence[int] = ()
    """Those of the arrays that it was last made of."""


@dataclass
class _Packing:
    """A launch that runs only when the weights that it reads have changed."""

    launch: Launch
    kernel: Kernel
    weights: list[Array]
    result: _PackedWeights
    bound: object = None


class Program:
    """The launches of one firing. `describe` gives them for a target.

    Programs that share `prepared` share what their launches make of constant arrays.
    """

    def __init__(
        self,
        device: KernelDevice,
        describe: Callable[[Target], Iterable[Launch]],
        prepared: MutableMapping[Hashable, Array] | None = None,
    ) -> None:
        self.device, self._describe, self._prepared = device, describe, {} if prepared is None else prepared
        self.bound: tuple[object, ...] | None = None
        self._checked_at = -1
        self._buffers: dict[Array, Buffer] = {}
        self._arrays: list[Array] = []
        self._as_bound: list[tuple[Layout, int]] = []
        """The layout and the generation that each array had at `bind`."""
        self._brief: BriefRun | None = None
        self._runs = 0
        """Since it was bound."""
        self._compiled = False
        self._is_steady: Callable[[Array], bool] = lambda array: False
        self._packings: list[_Packing] = []
        self._slots: set[Array] = set()
        self.launches: list[Launch]
        self.sources: list[tuple[str, str]]
        """Until they are compiled, each launch's text and its kernel's name."""
        self._plan(device.target)

    def compile(self) -> None:
        """`bind` does this if it isn't done yet."""
        self.device.precompile(self.sources)
        while not self.load():
            pass
        self._run_preparations()
        self._compiled, self.sources = True, []

    def load(self) -> bool:
        """Whether its kernels run in the work-groups that they ask for. If not, it is planned again, with smaller."""
        if (limit := self._load_kernels()) is not None:
            self._plan(replace(self.target, group_limit=limit))
        return limit is None

    def keep_packed_weights(self, is_steady: Callable[[Array], bool]) -> None:
        """Before `compile`: pack the steady arrays that it only reads again only when their version has changed."""
        self._is_steady = is_steady

    def redirect(self, arrays: Mapping[Array, Array]) -> None:
        """Put other arrays in the place of these, before `bind`."""
        self.launches = [launch.redirected(arrays) for launch in self.launches]
        self._slots = {*arrays.values()}

    def substitute(self, launches: Sequence[Launch]) -> None:
        """Put others that do the same in the place of its launches, before `compile`."""
        for place, (old, new) in enumerate(zip(self.launches, launches, strict=True)):
            if new is not old:
                self.sources[place] = kernel_source(new, self.device.backend, self.target), new.name
        self.launches = [*launches]

    def _find_inputs_and_outputs(self) -> None:
        inputs: dict[Array, None] = {array: None for packing in self._packings for array in packing.weights}
        outputs: dict[Array, None] = {}
        for launch in self.launches:
            inputs |= {array: None for array in filter(None, (*launch.reads, *launch.updates)) if array not in outputs}
            outputs |= dict.fromkeys(filter(None, (*launch.updates, *launch.writes)))
        packed = {packing.result for packing in self._packings}
        self.inputs, self.outputs = [array for array in inputs if array not in packed], [*outputs]

    def is_private(self, array: Array) -> bool:
        """Whether only launches see it."""
        return array.is_temporary or array in self._slots or isinstance(array, Counter)

    def launches_with_kernels(self) -> Iterable[tuple[Launch, Kernel]]:
        return zip(self.launches, self._kernels, strict=True)

    def bind(self) -> tuple[object, ...]:
        """Allocate what has no buffer yet, and fix the arguments."""
        if not self._compiled:
            self.compile()
        self._find_inputs_and_outputs()
        self._brief, self._runs = None, 0
        self._buffers = {array: array.reserve(self.device) for array in self.inputs + self.outputs}
        self._arrays, self._as_bound = [*self._buffers], [*map(_BINDING, self._buffers)]
        for packing in self._packings:
            packing.bound = self._bind(packing.launch, packing.kernel)
        self.bound = tuple(map(self._bind, self.launches, self._kernels))
        return self.bound

    def fits_its_arrays(self) -> bool:
        """Whether they have the shapes and types that it was bound with."""
        return all(array.layout == layout for array, (layout, _) in zip(self._arrays, self._as_bound, strict=True))

    def release_outgrown_buffers(self) -> None:
        """An idle program would keep alive the buffers that its arrays have left. Its next run binds it again."""
        arrays = zip(self._arrays, self._as_bound, strict=True)
        if self.bound is not None and any(array.generation != generation for array, (_, generation) in arrays):
            self.bound, self._brief, self._buffers, self._checked_at = None, None, {}, -1
            for packing in self._packings:
                packing.bound = None

    def update(self, inputs: Iterable[Array], submit: Submit) -> None:
        """Get ready for a run: follow the arrays' buffers, upload those `inputs` that are stale, and pack weights."""
        device = self.device
        if self._checked_at != Array.reshapings[0]:
            self._follow_the_arrays()
        for array in inputs:
            if device not in array.fresh_on:
                array.send(device)
        for packing in self._packings:
            if (versions := [array.version for array in packing.weights]) != packing.result.versions:
                for array in packing.weights:  # another thread may have written it just now
                    array.send(device)
                with device.lock:
                    submit((packing.bound,))
                    packing.result.versions = versions

    def run(self) -> None:
        if self._brief is not None and self._checked_at == Array.reshapings[0] and self._brief.run():
            return
        device = self.device
        if not self._as_bound and self.bound is None:
            self.bind()
        self.update(self.inputs, device.submit)
        if bound := self.bound:
            self._runs += 1
            if self._runs == _RUNS_BEFORE_BRIEF and isinstance(device, CPUDevice) and not self._packings:
                self._brief = BriefRun(device, bound, self.inputs, self.outputs)
            with device.lock:
                device.submit(bound)
                Array.all_written_on(self.outputs, (device,))
            if self._brief is not None and self._runs % _RUNS_BETWEEN_TRIES == _RUNS_BEFORE_BRIEF:
                self._brief.empty_the_queue()

    @staticmethod
    def run_repeatedly(programs: Sequence["Program"], times: int) -> None:
        """Run programs of one device in their order, so many times. They have just run, with the same shapes."""
        device, bound = programs[0].device, list[object]()
        with device.lock:
            for program in programs:
                program.update(program.inputs, device.submit)
            for program in programs:
                Array.all_written_on(program.outputs, (device,), times)
                bound += program.bound or ()
            if bound:
                device.submit_repeatedly(tuple(bound), times)

    def _follow_the_arrays(self) -> None:
        """They may have had other shapes meanwhile, and may have other buffers now."""
        now = Array.reshapings[0]
        if self.bound is None or [*map(_BINDING, self._arrays)] != self._as_bound:
            if not self.fits_its_arrays():
                raise GraphError("one of its arrays was allocated anew. Initialize the workflow again.")
            self.bind()
        self._checked_at = now

    def _plan(self, target: Target) -> None:
        self.target, self.launches = target, list(self._describe(target))
        for launch in self.launches:
            self._check_arguments(launch)
        self.sources = []
        for place, given in enumerate(self.launches):
            source = kernel_source(given, self.device.backend, target)
            launch = self.launches[place] = checked(given, source, target, is_built_in=is_built_in(given))
            if launch is not given:
                source = kernel_source(launch, self.device.backend, target)
            if target.types != ALL_TYPES:
                self._require_types(launch, source)
            self.sources.append((source, launch.name))

    def _require_types(self, launch: Launch, source: str) -> None:
        needed = {array.device_dtype.name for array in launch.arrays if array} | wide_types_in(source)
        if missing := (needed & ALL_TYPES) - self.target.types:
            raise MissingTypeError(
                f"it computes in {min(missing)}, which {self.device.name} lacks. "
                "Use the device auto or cpu, or a type of 32 bits."
            )

    def _load_kernels(self) -> int | None:
        """If some can't run in the work-groups that they ask for, the limit to plan with next."""
        kernels, limits = [], []
        for launch, source in zip(self.launches, self.sources, strict=True):
            size = launch.grid_on(self.target).group_size
            try:
                kernels.append(kernel := self.device.kernel(*source))
            except NeedsOpenCLError:
                # A unit that sizes its groups by the target's limit may do without barriers.
                if isinstance(launch.grid, Grid) and self.target.group_limit > 1:
                    return 1
                raise
            if kernel.arguments not in (None, given := launch.argument_count):
                raise DeviceError(f"kernel {launch.name!r} takes {kernel.arguments} arguments, but gets {given}.")
            # A kernel that needs many registers may not get the largest groups of its device.
            if size > kernel.group_limit:
                if kernel.group_limit >= self.target.group_limit:
                    raise DeviceError(
                        f"a launch asks for work-groups of {size}, and {kernel.group_limit} is the limit."
                    )
                limits.append(floor_power_of_two(kernel.group_limit))
        self._kernels = kernels
        return min(limits, default=None)

    def _run_preparations(self) -> None:
        """Constant weights are packed only once, and the others that it keeps packed whenever they have changed."""
        made: dict[Array, Array] = {}
        written = {array for launch in self.launches for array in (*launch.updates, *launch.writes)}

        def is_steady(array: Array) -> bool:
            return array not in written and self._is_steady(array)

        rest = []
        for launch, kernel, source in zip(self.launches, self._kernels, self.sources, strict=True):
            weights = [*filter(None, launch.reads)]
            if not (isinstance(launch, PackLaunch) and all(array.is_constant or is_steady(array) for array in weights)):
                rest.append((launch, kernel))
                continue
            (result,), key = filter(None, launch.writes), (self.device, source, *launch.sizes.values(), *weights)
            if not all(array.is_constant for array in weights):
                made[result] = packed = self._prepared.setdefault(key, _PackedWeights.zeros(result.shape, result.dtype))
                assert isinstance(packed, _PackedWeights)
                self._packings.append(_Packing(launch.redirected(made), kernel, weights, packed))
                continue
            made[result] = self._prepared.setdefault(key, result)
            if made[result] is result:
                result.is_temporary = False
                self._pack_once(launch, kernel, result)
        self.launches, self._kernels = [launch.redirected(made) for launch, _ in rest], [kernel for _, kernel in rest]

    def _pack_once(self, launch: Launch, kernel: Kernel, result: Array) -> None:
        """Weights that nothing holds are computed into a copy, which goes once it is packed."""
        copies = {array: Array.constant(array.peek()) for array in launch.reads if array and array.is_compact}
        with self.device.lock:
            self.device.submit((self._bind(launch.redirected(copies), kernel),))
            result.written_on((self.device,))
            if copies:
                self.device.synchronize()

    def _bind(self, launch: Launch, kernel: Kernel) -> object:
        buffers = [None if array is None else array.reserve(self.device) for array in launch.arrays]
        if launch.scratch:
            buffers.append(self.device.scratch(launch.scratch_bytes))
        grid = launch.grid_on(self.target)
        bound = self.device.bind(kernel, buffers, grid.groups, grid.group_size, [*launch.sizes.values()])
        return self.device.annotate(bound, launch, self.is_private)

    def _check_arguments(self, launch: Launch) -> None:
        for array in launch.arrays:
            if not isinstance(array, Array | None):
                raise BadFormatError(f"a kernel's arguments are Arrays, not {array!r}. Pass numbers as constants.")
            if array is not None:
                array.check_fits(self.device)
