"""Preparing a unit again when its inputs change their shapes or types, without losing what its firings have left."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.flow.unit import Unit, transient_names, wiring


class _Prepared(NamedTuple):
    """What a preparation left in one attribute."""

    contents: Any
    version: tuple[int, int] | None
    """Of an Array, after its id."""


def allow_any_shape(units: Sequence[Unit]) -> None:
    """A plain unit has no `prepare` to call again, so its arrays take the shape of what it writes."""
    learned = {array for unit in units for array in type(unit).state(unit).values()}
    for unit in (unit for unit in units if not hasattr(unit, "prepare")):
        for array in vars(unit).values():
            if isinstance(array, Array) and array not in learned:
                array.takes_any_shape = True


def note_preparation(unit: Unit) -> None:
    wiring(unit).prepared = {name: _Prepared(_contents(value), _version(value)) for name, value in vars(unit).items()}


class Refit:
    """Prepares a unit for other inputs. A reset of its attributes is undone, and refused where they no longer fit.

    The next firing is known to read the attributes in `read`, and to overwrite the arrays in `results`.
    """

    def __init__(
        self, unit: Unit, prepare: Callable[[], object], read: Collection[str] = (), results: Collection[Array] = ()
    ) -> None:
        self._unit, self._running, self._earlier = unit, dict(vars(unit)), wiring(unit).prepared
        self._state = state = type(unit).state(unit)
        given = {name for name, _, _ in wiring(unit).inputs if name not in state and name not in read}
        self._values = {
            name: array.peek()
            for name, array in self._running.items()
            if _has_values(array) and name not in given and (name in state or array not in results)
        }
        self._versions = {name: _version(self._running[name]) for name in self._values}
        self._dropped: list[str] = []
        """The attributes whose values no longer fit. That is no loss if the next firing overwrites them."""
        try:
            prepare()
        except BaseException:
            self._undo()
            raise
        note_preparation(unit)
        for name in [name for name in vars(unit) if name in self._running]:
            self._carry_over(name)
        self._dropped = [name for name in self._dropped if name not in transient_names(type(unit))]
        if lost := [name for name in self._dropped if name in state or name in read]:
            self._refuse(lost[0])

    @contextmanager
    def watching_for_reads(self) -> Iterator[None]:
        """Goes around the next firing, which shows by reading a dropped array that it was state."""
        fresh: dict[Array, tuple[int, Values]] = {}
        for name in self._dropped:
            if isinstance(array := vars(self._unit)[name], Array):
                fresh[array] = array.version, array.peek()
                array.compact(partial(self._refuse, name))
            elif self._unit.device.backend == "numpy":  # nothing tells of the reads of a numpy array
                self._refuse(name)
        try:
            yield
        finally:
            for array, (version, values) in fresh.items():
                if array.version == version:
                    array.hold(values)

    def _carry_over(self, name: str) -> None:
        attributes, prepared = vars(self._unit), wiring(self._unit).prepared
        old, new = self._running[name], attributes[name]
        earlier = self._earlier.get(name, _Prepared(..., None))
        is_a_reset = _equal(prepared[name].contents, earlier.contents)
        if not isinstance(new, Array):
            if is_a_reset:
                attributes[name] = old
            elif _is_another_shape(old, new) and not _equal(old, earlier.contents):
                self._dropped.append(name)
        elif name in self._values and _version(new) == self._versions[name]:
            prepared[name] = earlier  # this preparation has left it alone
        elif name in self._values and _has_values(new):
            values, was_written = self._values[name], self._versions[name] != earlier.version
            is_state = name in self._state and (was_written or not _is_uniform(values))
            if not (was_written or is_state):
                return
            if values.shape != new.shape or not np.can_cast(values.dtype, new.dtype):
                self._dropped.append(name)
            elif is_a_reset or is_state:
                old.allocate(new.shape, new.dtype)
                old.hold(values.astype(new.dtype, copy=False))
                attributes[name] = old

    def _refuse(self, name: str) -> NoReturn:
        old, new = _text(self._values.get(name, self._running[name])), _text(vars(self._unit)[name])
        self._undo()
        raise BadFormatError(
            f"its {name!r} holds {old} values, and its new input needs {new} ones, so they would be lost. To start "
            f'afresh, initialize it again. If it may do so at each change, name it in TRANSIENT = ("{name}",).'
        )

    def _undo(self) -> None:
        """The unit keeps all that it had, and is prepared again when it next fires."""
        vars(self._unit).update(self._running)
        for name, values in self._values.items():
            if _version(array := self._running[name]) != self._versions[name]:
                array.allocate(values.shape, values.dtype)
                array.hold(values)
        own = wiring(self._unit)
        own.prepared, own.inputs = self._earlier, [(name, array, None) for name, array, _ in own.inputs]


def _has_values(item: object) -> bool:
    return isinstance(item, Array) and item.allocated and item.elided is None


def _version(item: object) -> tuple[int, int] | None:
    return (id(item), item.version) if isinstance(item, Array) else None


def _is_uniform(values: Values) -> bool:
    return not values.size or bool((values == values.flat[0]).all())


def _is_another_shape(old: object, new: object) -> bool:
    return isinstance(old, np.ndarray) and isinstance(new, np.ndarray) and old.shape != new.shape


def _text(values: Array | Values) -> str:
    return f"{shape_text(values.shape)} {values.dtype.name}"


def _contents(value: Any) -> Any:
    """As far as they can be told without asking a device."""
    if not isinstance(value, Array):
        return value.copy() if isinstance(value, list | dict | set | np.ndarray) else value
    if not _has_values(value) or (value.fresh_on and not value.on_host):
        return object()
    return value.peek() if value.on_host else np.broadcast_to(np.zeros((), value.dtype), value.shape)


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return isinstance(first, np.ndarray) and isinstance(second, np.ndarray) and np.array_equal(first, second)
    is_empty = isinstance(first, list | dict | set) and not first
    return (is_empty or isinstance(first, int | float | str | None)) and bool(first == second)
