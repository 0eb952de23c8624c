"""The unit: one node of a workflow."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from veles_lite.array import Array
from veles_lite.devices.device import Device
from veles_lite.errors import GraphError, blame
from veles_lite.flow import links, registry
from veles_lite.flow.gates import Bool
from veles_lite.transforms.guards import Watched

REWIRINGS = [0]
"""It goes up whenever any control link is made or undone, so that one comparison tells that none was."""

_ENGINE_CALLS = {
    "initialize": ["self", "device"],
    "run": ["self"],
    "prepare": ["self"],
    "state": ["self"],
    "launches": ["self", "target"],
}


@dataclass(eq=False, slots=True)
class Wiring:
    """What the engine keeps about a unit. It is apart from the unit, whose attribute names are its author's."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    constructed: bool = False
    sources: dict[Unit, None] = field(default_factory=dict)
    targets: dict[Unit, None] = field(default_factory=dict)
    demands: list[str] = field(default_factory=list)
    gate_block: Bool | None = None
    gate_skip: Bool | None = None
    optimized: bool = False
    """Whether its work or its memory is shared with its neighbours, so that it can't take a gate any more."""
    initializing: bool = False
    """Of a workflow, while it initializes its units."""
    ready: bool = False
    """Whether it was initialized."""
    program: Any = None
    """What a unit with kernels or operations runs."""
    programs: Any = None
    """Of a unit with kernels: those for all the shapes that it has met."""
    work: Any = None
    """Of a unit that is compiled from operations: see traced.py."""
    fused_into: Unit | None = None
    """The unit whose kernels do this one's work, if it has none left."""
    backend_run: Callable[[], None] | None = None
    shortcut: Any = None
    """Of a unit with backends that keeps firing alike: see shortcuts.py."""
    slow_firings: int = 0
    inputs: list[tuple[str, Array, object]] = field(default_factory=list)
    """The arrays that it demands, links or keeps, each with its name and the layout that it was prepared for."""
    prepared: dict[str, Any] = field(default_factory=dict)
    """What its last preparation left in its attributes."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Where the engine's attributes are, if the unit's author has taken their names."""
    own_device: Device | str | None = None
    around_runs: Callable[[], AbstractContextManager[object]] | None = None
    """What its workflow enters for the length of each run."""
    around_firings: Callable[[Unit, Callable[[], None]], None] | None = None
    """Of a workflow that is being checked: it is given each firing to make."""
    only_round: Any = None
    """Of a workflow whose last run was one round and nothing else: that `Round`."""

    @property
    def gated(self) -> bool:
        return self.gate_block is not None or self.gate_skip is not None


def wiring(unit: Unit) -> Wiring:
    return unit._wiring  # noqa: SLF001


def engine_name(unit: Unit, name: str) -> str:
    return wiring(unit).renamed.get(name, name)


class _TooLate(Bool):
    """What a gate reads as on a unit that was optimized without one."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        super().__init__(False)
        self._refuse = refuse

    def set(self, value: object) -> None:
        if value:
            self._refuse()


class _Gate:
    """A gate exists from its first use, so that units without one cost nothing and can be fused."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, unit: Unit, owner: type) -> Bool:
        if unit is None:
            return self
        if getattr(wiring(unit), self.name) is None:
            if wiring(unit).optimized:
                return _TooLate(lambda: self.__set__(unit, Bool(True)))
            self.__set__(unit, Bool(False))
        gate: Bool = getattr(wiring(unit), self.name)
        return gate

    def __set__(self, unit: Unit, gate: Bool) -> None:
        with blame(unit):
            if not isinstance(gate, Bool):
                raise GraphError(
                    f"{self.name} must be a Bool, not {gate!r}, which would never change. "
                    "Combine gates with ~, & and |, not with `not`, `and` and `or`."
                )
            if wiring(unit).optimized and getattr(wiring(unit), self.name) is None:
                raise GraphError(f"it was optimized as a unit without gates. Set {self.name} before initialize.")
        setattr(wiring(unit), self.name, gate)


class Unit(Watched):
    """Fires when all its sources have signalled. Subclasses override `initialize` and `run`.

    Examples:
        >>> class Greeter(Unit):
        ...     def run(self):
        ...         print("hello")
        >>> flow = Workflow()
        >>> _ = flow.end_point.link_from(Greeter().link_from(flow.start_point))
        >>> flow.initialize()
        >>> flow.run()
        hello
    """

    MAPPING: ClassVar[tuple[str, ...]] = ()
    """Type names for descriptions. The first is the one that `describe` writes."""
    NAME: ClassVar[str | None] = None
    """The stem of default names, if not the class's name in snake case."""
    STATE: ClassVar[tuple[str, ...]] = ()
    """The Array attributes that hold what the unit has learned."""
    UNIT_ARGUMENTS: ClassVar[tuple[str, ...]] = ()
    """Constructor arguments that are units; descriptions give them by name."""
    NESTS: ClassVar[bool] = False
    """Whether those units are its own parts, which its description then holds whole."""
    TRANSIENT: ClassVar[tuple[str, ...]] = ()
    """Attributes that may start afresh, on a resume or when the inputs change their shapes."""
    SHAPE_ONLY: ClassVar[tuple[str, ...]] = ()
    """Linked arrays whose values the unit never reads."""

    THREADED: bool = False
    """Whether `run` goes to a worker thread. It then sees its linked attributes as they were when it fired."""

    gate_block = _Gate()
    """While true, the unit neither runs nor signals."""
    gate_skip = _Gate()
    """While true, the unit signals without running."""

    device: Device
    _wiring: Wiring

    def __init_subclass__(cls) -> None:
        for method, parameters in _ENGINE_CALLS.items():
            try:
                if any(hasattr(base, method) for base in cls.__bases__):
                    inspect.signature(getattr(cls, method)).bind(*parameters)
            except TypeError:
                raise GraphError(f"{cls.__name__}.{method} must take ({', '.join(parameters)}).") from None
        registry.register(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        unit = super().__new__(cls)
        vars(unit).update(_wiring=Wiring((args, kwargs)), _slots={})
        return unit

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name and "/" not in name):
            raise GraphError(f"A unit's name is a string without '/', not {name!r}.")
        self.name = name
        self.workflow: Any = None
        """The Workflow that it belongs to."""
        self._wiring.constructed = True

    def initialize(self, device: Device) -> None:
        """Get ready to run. The units that this one depends on are initialized already."""
        self.device = device

    def run(self) -> None:
        """Do the unit's work, once per firing."""

    def link_from(self, *units: Unit) -> Self:
        """Wait for these units' signals."""
        for unit in units:
            self._require_unit(unit, "link_from")
            self._wiring.sources[unit] = wiring(unit).targets[self] = None
            REWIRINGS[0] += 1
        return self

    def unlink_from(self, *units: Unit) -> Self:
        """Stop waiting for these units, for instance to put another between."""
        for unit in units:
            if unit not in self._wiring.sources:
                raise GraphError(f"{self} isn't linked from {unit}.")
            del self._wiring.sources[unit], wiring(unit).targets[self]
            REWIRINGS[0] += 1
        return self

    def link_attrs(self, other: Unit, *names: str | tuple[str, str]) -> Self:
        """Share attributes of `other`, each given as "name" or ("mine", "theirs").

        Reading and assigning both go to `other`, so neither side ever holds a copy.
        """
        self._require_unit(other, "link_attrs")
        with blame(self):
            for name in names:
                match (name, name) if isinstance(name, str) else name:
                    case (str(mine), str(theirs)):
                        links.link(self, engine_name(self, mine), other, engine_name(other, theirs))
                    case _:
                        raise GraphError(f'link_attrs takes "name" or ("mine", "theirs"), not {name!r}.')
        return self

    def on_device(self, device: Device | str) -> Self:
        """Compute on this device from the next `initialize` on, whatever the workflow's is. Arrays cross as needed."""
        if not isinstance(device, Device | str):
            raise GraphError(f'{self}: on_device takes a Device, or a name such as "cuda:1", not {device!r}.')
        self._wiring.own_device = device
        return self

    def demand(self, *names: str) -> None:
        """Name attributes that must be linked or assigned before `initialize`."""
        self._wiring.demands += [name for name in names if name not in self._wiring.demands]

    def describe(self) -> dict[str, Any]:
        """The type name and constructor arguments, from which `build_unit` makes a new unit."""
        names, arguments = registry.type_names(type(self)), constructor_arguments(self)
        if not names:
            raise GraphError(f"{self}: its class needs a MAPPING of type names to be described.")
        if "type" in arguments:
            raise GraphError(f"{self}: an argument named type would hide its type name. Rename the argument.")

        def refer(other: Any) -> object:
            if isinstance(other, list | tuple):
                return [refer(item) for item in other]
            return other and (other.describe() if self.NESTS else _name_of(other))

        arguments |= {name: refer(arguments[name]) for name in self.UNIT_ARGUMENTS if name in arguments}
        return {"type": names[0], **arguments, **({"name": self.name} if self.name else {})}

    def state(self) -> dict[str, Array]:
        """The arrays that `STATE` names."""
        arrays = {name: getattr(self, name) for name in self.STATE}
        return {name: array for name, array in arrays.items() if array is not None}

    def random(self, *counters: int) -> np.random.Generator:
        """A generator that depends only on the run's seed, the unit's name and these counters."""
        words = [self._run_seed(), len(counters), *counters, *self.path.encode()]
        # numpy makes the same of a list, but takes twice as long.
        are_short = all(type(word) is int and 0 <= word < 2**32 for word in words[: 2 + len(counters)])
        return np.random.default_rng(np.array(words, np.uint32) if are_short else words)

    @property
    def path(self) -> str:
        """The name, after those of the nested workflows around it: "encoder/conv1"."""
        name = self.name or name_stem(type(self))
        return f"{self.workflow.path}/{name}" if self.workflow and self.workflow.workflow else name

    def __str__(self) -> str:
        kind = type(self).__name__
        return f"{self.path} ({kind})" if getattr(self, "name", None) else kind

    def __repr__(self) -> str:
        return f"<{self}>"

    def check_device(self, device: Device) -> None:
        """Refuse a device before any unit is initialized on it."""

    def _run_seed(self) -> int:
        return self.workflow.seed if self.workflow else 0

    def _require_unit(self, other: object, method: str) -> None:
        if not isinstance(other, Unit):
            raise GraphError(f"{self}: {method} takes units, not {other!r}.")
        for unit in (self, other):
            if not wiring(unit).constructed:
                raise GraphError(f"{type(unit).__name__}.__init__ must call super().__init__() first.")


class Repeater(Unit):
    """Fires when any of its sources has signalled. Every loop needs one."""

    MAPPING = ("repeater",)


def name_stem(kind: type[Unit]) -> str:
    return kind.NAME or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", kind.__name__).lower().strip("_")


def transient_names(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name in vars(base).get("TRANSIENT", ())}


def constructor_arguments(unit: Unit) -> dict[str, Any]:
    args, kwargs = wiring(unit).arguments
    positional = inspect.signature(type(unit).__init__).bind_partial(unit, *args).arguments
    return {**dict(list(positional.items())[1:]), **kwargs}


def root_of(unit: Unit) -> Unit:
    """The outermost workflow around it, or else the unit itself."""
    while unit.workflow is not None:
        unit = unit.workflow
    return unit


def is_being_initialized_by_a_workflow(unit: Unit) -> bool:
    return unit.workflow is not None and wiring(unit.workflow).initializing


def _name_of(unit: Unit) -> str:
    if unit.name is None:
        raise GraphError(f"{unit} has no name yet. Give it one, or put it in a workflow.")
    return unit.name
