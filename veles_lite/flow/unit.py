"""The unit: one node of a workflow."""

from __future__ import annotations

import difflib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from veles_lite.array import Array
from veles_lite.errors import GraphError, blame, suggest
from veles_lite.flow import links, registry
from veles_lite.flow.gates import Bool

if TYPE_CHECKING:
    from veles_lite.devices.device import Device
    from veles_lite.flow.readers import Readers
    from veles_lite.flow.workflow import Workflow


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
        self.name, self.field = name, f"_{name}"

    def __get__(self, unit: Unit, owner: type) -> Bool:
        if unit is None:
            return self
        if getattr(unit, self.field) is None:
            if unit._optimized:
                return _TooLate(lambda: self.__set__(unit, Bool(True)))
            self.__set__(unit, Bool(False))
        gate: Bool = getattr(unit, self.field)
        return gate

    def __set__(self, unit: Unit, gate: Bool) -> None:
        with blame(unit):
            if not isinstance(gate, Bool):
                raise GraphError(
                    f"{self.name} must be a Bool, not {gate!r}, which would never change. "
                    "Combine gates with ~, & and |, not with `not`, `and` and `or`."
                )
            if unit._optimized and getattr(unit, self.field) is None:
                raise GraphError(f"it was optimized as a unit without gates. Set {self.name} before initialize.")
        setattr(unit, self.field, gate)


class Unit:
    """Fires when all its sources have signalled. Subclasses override `initialize` and `run`."""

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
    SHAPE_ONLY: ClassVar[tuple[str, ...]] = ()
    """Linked arrays whose values the unit never reads."""

    gate_block = _Gate()
    """While true, the unit neither runs nor signals."""
    gate_skip = _Gate()
    """While true, the unit signals without running."""

    device: Device
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _slots: dict[str, links.Slot]

    def __init_subclass__(cls) -> None:
        for method, parameters in (("initialize", ["self", "device"]), ("run", ["self"])):
            try:
                inspect.signature(getattr(cls, method)).bind(*parameters)
            except TypeError:
                raise GraphError(f"{cls.__name__}.{method} must take ({', '.join(parameters)}).") from None
        registry.register(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        unit = super().__new__(cls)
        unit._arguments, unit._slots = (args, kwargs), {}
        return unit

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None and not (isinstance(name, str) and name and "/" not in name):
            raise GraphError(f"A unit's name is a string without '/', not {name!r}.")
        self.name = name
        self.workflow: Workflow | None = None
        self._sources: dict[Unit, None] = {}
        self._targets: dict[Unit, None] = {}
        self._demands: list[str] = []
        self._gate_block: Bool | None = None
        self._gate_skip: Bool | None = None
        self._optimized = False

    def initialize(self, device: Device) -> None:
        """Get ready to run. The units that this one depends on are initialized already."""
        self.device = device

    def run(self) -> None:
        """Do the unit's work, once per firing."""

    def link_from(self, *units: Unit) -> Self:
        """Wait for these units' signals."""
        for unit in units:
            self._require_unit(unit, "link_from")
            self._sources[unit] = unit._targets[self] = None
        return self

    def unlink_from(self, *units: Unit) -> Self:
        """Stop waiting for these units, for instance to put another between."""
        for unit in units:
            if unit not in self._sources:
                raise GraphError(f"{self} isn't linked from {unit}.")
            del self._sources[unit], unit._targets[self]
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
                        links.link(self, mine, other, theirs)
                    case _:
                        raise GraphError(f'link_attrs takes "name" or ("mine", "theirs"), not {name!r}.')
        return self

    def demand(self, *names: str) -> None:
        """Name attributes that must be linked or assigned before `initialize`."""
        self._demands += [name for name in names if name not in self._demands]

    def describe(self) -> dict[str, Any]:
        """The type name and constructor arguments, from which `build_unit` makes a new unit."""
        return registry.describe(self)

    def state(self) -> dict[str, Array]:
        """The arrays that `STATE` names."""
        arrays = {name: getattr(self, name) for name in self.STATE}
        return {name: array for name, array in arrays.items() if array is not None}

    def random(self, *counters: int) -> np.random.Generator:
        """A generator that depends only on the run's seed, the unit's name and these counters."""
        seed = self.workflow.seed if self.workflow else 0
        return np.random.default_rng([seed, len(counters), *counters, *self.path.encode()])

    @property
    def path(self) -> str:
        """The name, after those of the nested workflows around it: "encoder/conv1"."""
        name = self.name or self._stem()
        return f"{self.workflow.path}/{name}" if self.workflow and self.workflow.workflow else name

    def __str__(self) -> str:
        kind = type(self).__name__
        return f"{self.path} ({kind})" if getattr(self, "name", None) else kind

    def __repr__(self) -> str:
        return f"<{self}>"

    def _stem(self) -> str:
        return self.NAME or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower().strip("_")

    def _constructor_arguments(self) -> dict[str, Any]:
        args, kwargs = self._arguments
        positional = inspect.signature(type(self).__init__).bind_partial(self, *args).arguments
        return {**dict(list(positional.items())[1:]), **kwargs}

    def _require_unit(self, other: object, method: str) -> None:
        if not isinstance(other, Unit):
            raise GraphError(f"{self}: {method} takes units, not {other!r}.")
        for unit in (self, other):
            if not hasattr(unit, "_sources"):
                raise GraphError(f"{type(unit).__name__}.__init__ must call super().__init__() first.")

    def _gated(self) -> bool:
        return self._gate_block is not None or self._gate_skip is not None

    def _data_links(self) -> Iterator[tuple[str, links.Slot]]:
        return ((name, slot.source) for name, slot in self._slots.items() if slot.source is not None)

    def _attributes(self) -> dict[str, Any]:
        """Own and linked attributes together."""
        return {**vars(self), **{name: getattr(self, name, None) for name, _ in self._data_links()}}

    def _check_demands(self) -> None:
        for name in self._demands:
            if getattr(self, name, None) is None:
                self._check_links()
                near = difflib.get_close_matches(name, self._attributes().keys() - {name, *self._demands}, 1, 0.8)
                hint = f" It has {near[0]!r}: is that misspelt?" if near else ""
                raise GraphError(f"it needs {name!r}. Assign it, or link it with link_attrs.{hint}")

    def _check_links(self) -> None:
        for name, source in self._data_links():
            if not hasattr(source.unit, source.name):
                origin = source.origin()
                public = (known for known in dir(origin.unit) if known[0] != "_" and hasattr(origin.unit, known))
                outside = self.workflow is not None and origin.unit.workflow is None
                raise GraphError(
                    f"{name!r} is linked to {origin.name!r} of {origin.unit}, which has no such attribute"
                    f"{' and is not part of the workflow' if outside else ''}.{suggest(origin.name, public)}"
                )
        for name in vars(self):
            if name.startswith("gate") and difflib.get_close_matches(name, ("gate_block", "gate_skip"), 1, 0.8):
                raise GraphError(f"{name!r} is not a gate.{suggest(name, ('gate_block', 'gate_skip'))}")

    def _check_device(self, device: Device) -> None:
        """Refuse a device before any unit is initialized on it."""

    def _reset_optimizations(self) -> None:
        """Forget what the last `_optimize` decided."""
        self._optimized = False

    def _optimize(self, readers: Readers) -> None:
        """Called when every shape is known and no kernel is compiled yet: the moment to fuse with neighbours."""


class Repeater(Unit):
    """Fires when any of its sources has signalled. Every loop needs one."""

    MAPPING = ("repeater",)
