"""The running state of a workflow between two steps: capturing it, and putting it back."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError, GraphError, blame, shape_text
from veles_lite.flow.attributes import Attribute, Survey
from veles_lite.flow.library_values import fingerprint, hides_its_place
from veles_lite.flow.traced import CompiledUnit, work_of
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.variables import Variables, name_in_code, variable_of
from veles_lite.flow.workflow import Workflow
from veles_lite.snapshot import Snapshot
from veles_lite.transforms.places import is_ours

_LOG = logging.getLogger("veles_lite.run")


@runtime_checkable
class Resumable(Protocol):
    """A unit whose progress takes more to restore than assigning its attributes."""

    def saved_progress(self) -> dict[str, Any]:
        """Keywords for `resume_from`: JSON, numpy arrays, or lists of those."""

    def resume_from(self, *args: Any, **progress: Any) -> None:
        """Called in firing order, once all arrays and attributes are back."""


@runtime_checkable
class Minimizer(Resumable, Protocol):
    """An optimizer. One that a unit holds for its own step learns only in that step which arrays it trains."""

    def arrays_with_moments(self) -> list[Array]: ...

    def keep_moments_for(self, arrays: Sequence[Array]) -> None: ...


def state_of(unit: Unit) -> dict[str, Array]:
    """By way of the class, since a layer may have an attribute named `state`."""
    return type(unit).state(unit)


class Checkpointer:
    """Make it as a run begins. Attributes that stay as they are then aren't saved, so they may differ on resuming.

    Args:
        flow: An initialized workflow.
        names: What to call some units in place of their paths. These come first, and needn't be in the graph.
        is_batch: Given this, built-in units' Arrays aren't saved unless they are state, nor are the arrays that it
            picks. It gets an array's holder, the array, and whether the attribute had none as the run began.
        variables: What the units' code keeps outside their attributes. One that can't be kept never ends a run.
    """

    def __init__(
        self,
        flow: Workflow,
        names: Mapping[Unit, str] | None = None,
        is_batch: Callable[[object, Array | Values, bool], bool] | None = None,
        variables: Variables | None = None,
    ) -> None:
        self._flow, self._is_batch, self._variables = flow, is_batch, variables
        self._names = dict(names or {})
        for unit in flow.walk():
            self._names.setdefault(unit, unit.path)
        self._names[flow] = ""
        self._had_arrays: set[str] | None = None
        self._first = self._survey(None)
        self._had_arrays = {*self._first.numpy}
        self._fingerprints = self._fingerprints_of(self._first)
        self._warnings: set[str] = set()
        self._versions = {key: (array, array.version) for key, array in self._first.arrays.items()}

    def require_resumable(self) -> None:
        """Refuse at once what a checkpoint would lose if it were captured now."""
        self._flow.wait_for_workers()
        now = self._survey(self._first)
        for attribute, value in now.unknown:
            _refuse_if_it_matters(attribute, value)
        for key, message in self._unkept(now).items():
            if variable_of(key) is None:
                raise GraphError(message)
            self._warn_once(message)

    def capture(self, *, to_resume: bool = True, only_finite: bool = True) -> Snapshot | None:
        """None if the weights have diverged. A checkpoint `to_resume` refuses changes that it can't hold."""
        self._flow.wait_for_workers()
        tensors = {key: array.read() for key, array in self._state().items() if _has_values(array)}
        facts: dict[str, Any] = {"state": [*tensors], "values": {}, "progress": {}}
        now = self._survey(self._first)
        held = {key: unit for key, unit in now.objects.items() if isinstance(unit, Unit) and unit not in self._names}
        for key, array in _own_state(held).items():
            if now.arrays.get(key) is array and self._has_changed(key, array):
                facts["state"].append(key)
                tensors[key] = array.read()
        optimizers = {unit: key for key, unit in held.items() if to_resume and isinstance(unit, Minimizer)}
        strays = {key: unit for unit, key in optimizers.items() if variable_of(key) and not _is_surveyed(unit, now)}
        optimizers = {unit: key for unit, key in optimizers.items() if key not in strays}
        facts["trained"] = {key: _trained_keys(unit, key, now) for unit, key in optimizers.items()}
        for unit, name in (*self._names.items(), *optimizers.items()):
            if isinstance(unit, Resumable):
                progress = unit.saved_progress().items()
                facts["progress"][name] = {k: _stored(value, f"{name}/progress/{k}", tensors) for k, value in progress}
        data = self._users_state()
        bad = [key for key, values in tensors.items() if key not in data and not np.isfinite(values).all()]
        if bad and only_finite:
            self._warn_once(f"{bad[0]} is NaN or infinite, so no snapshot is written while that lasts.")
            return None
        if to_resume:
            for attribute, value in now.unknown:
                _refuse_if_it_matters(attribute, value)
            unkept = self._unkept(now) | {key: _unkept_variable_text(key) for key in strays}
            facts["unkept"] = [*unkept]
            for message in unkept.values():
                self._warn_once(message)
        for key, array in now.arrays.items():
            if key not in tensors and self._has_changed(key, array):
                tensors[key] = array.read()
        for key, encoded in now.values.items():
            if key not in self._first.values or encoded != self._first.values[key]:
                facts["values"][key] = encoded
                tensors |= now.numpy.get(key, {})
        return Snapshot({"checkpoint": facts}, tensors)

    def restore(self, snapshot: Snapshot) -> None:
        facts, tensors = snapshot.facts["checkpoint"], snapshot.tensors
        for key in facts.get("unkept", ()):
            if (variable := variable_of(key)) and self._variables is not None and variable in self._variables:
                raise BadFormatError(_unkept_variable_text(key))
        if lost := [self._first.opaque[key] for key in facts.get("unkept", ()) if key in self._first.opaque]:
            raise BadFormatError(_unkept_text(*lost[0]))
        self.restore_state(snapshot)
        for key, array in self._first.arrays.items():
            if key in tensors and array.elided is None:
                # A batch may have had fewer rows.
                array.allocate(tensors[key].shape, array.dtype if array.allocated else tensors[key].dtype)
                array.write(tensors[key])
        for key, encoded in facts["values"].items():
            self._first.assign(key, encoded, tensors)
            self._first.values.pop(key, None)  # it counts as changed from now on
        resumed: list[tuple[object, str]] = [*self._names.items()]
        for name, keys in facts.get("trained", {}).items():
            if isinstance(optimizer := self._first.objects.get(name), Minimizer):
                optimizer.keep_moments_for([cast(Array, self._first.objects[key]) for key in keys])
                resumed.append((optimizer, name))
        for holder, name in resumed:
            if isinstance(holder, Resumable) and name in facts["progress"]:
                holder.resume_from(**{key: _loaded(value, tensors) for key, value in facts["progress"][name].items()})

    def restore_state(self, snapshot: Snapshot) -> None:
        """Put back only what the units had learned."""
        state, tensors = {key: array for key, array in self._state().items() if array.elided is None}, snapshot.tensors
        for key, array in state.items():
            if array.allocated and (key not in tensors or tensors[key].shape != array.shape):
                found = shape_text(tensors[key].shape) if key in tensors else "missing"
                raise BadFormatError(f"its {key} is {found}, and this run has {array}.")
        for key in state.keys() & tensors.keys():
            state[key].write(tensors[key])
        for key in snapshot.facts["checkpoint"]["state"]:
            if key not in state and (held := self._held_array(key)) is not None:
                with blame(key):
                    held.write(tensors[key])
                self._first.objects[key] = held

    def state_keys(self) -> dict[Array, str]:
        """A shared array has the key of its first holder."""
        keys: dict[Array, str] = {}
        for unit, path in self._names.items():
            if not isinstance(unit, Workflow):  # a block's state is that of its layers
                for name, array in state_of(unit).items():
                    keys.setdefault(array, f"{path}/{name}")
        return keys

    def _users_state(self) -> set[str]:
        """The keys of state that is nobody's weights. A NaN there is data, as from a masked pixel."""
        learning = (unit for unit in self._names if is_ours(type(unit).__module__) or wiring(unit).work is not None)
        weights = {array for unit in learning for array in state_of(unit).values()}
        return {key for key, array in self._state().items() if array not in weights}

    def _fingerprints_of(self, survey: Survey) -> dict[str, bytes | None]:
        return {key: fingerprint(value) for key, (_, value) in survey.opaque.items()}

    def _unkept(self, now: Survey) -> dict[str, str]:
        """By key, a message for each object that can't be stored, and that has changed or may have."""
        prints = self._fingerprints_of(now)
        changed = {key for key, own in prints.items() if own != self._fingerprints.get(key, own)}
        found = now.opaque.items()
        unkept = {key: _unkept_text(*own) for key, own in found if key in changed or hides_its_place(own[1])}
        keys = [*unkept, *(attribute.key for attribute, value in now.unknown if _matters(attribute, value))]
        return unkept | {key: _unkept_variable_text(key) for key in keys if variable_of(key)}

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            _LOG.warning("%s", message)

    def _held_array(self, key: str) -> Array | None:
        """State of a layer that is in no graph. It may not exist yet."""
        path, _, name = key.rpartition("/")
        unit = self._first.objects.get(path)
        if not isinstance(unit, CompiledUnit) or unit in self._names:
            return None
        state = state_of(unit)
        return state[name] if name in state else work_of(unit).state_array(name)

    def _has_changed(self, key: str, array: Array) -> bool:
        return _has_values(array) and self._versions.get(key) != (array, array.version)

    def _state(self) -> dict[str, Array]:
        return {key: array for array, key in self.state_keys().items()}

    def _survey(self, first: Survey | None) -> Survey:
        known = {**self._state(), **{name: unit for unit, name in self._names.items()}}
        return Survey(known, self._is_skipped, first, self._variables)

    def _is_skipped(self, attribute: Attribute, array: Array | Values) -> bool:
        holder = attribute.holder
        if isinstance(holder, CompiledUnit) and isinstance(array, Array) and array in state_of(holder).values():
            return False
        if isinstance(array, Array) and not attribute.is_users:
            if holder not in self._names:  # what a sub-layer computes lasts for one call
                return array not in state_of(holder).values()
            return self._is_batch is not None
        is_new = self._had_arrays is not None and attribute.key not in self._had_arrays
        return self._is_batch is not None and self._is_batch(holder, array, is_new)


class Mark(Checkpointer):
    """The state of a workflow as it is now, in memory, for the same process to go back to.

    Without `with_progress`, it leaves out what only `Resumable` units can restore.
    """

    def __init__(
        self,
        flow: Workflow,
        is_batch: Callable[[object, Array | Values, bool], bool],
        variables: Variables | None = None,
        *,
        with_progress: bool,
    ) -> None:
        flow.wait_for_workers()
        super().__init__(flow, None, is_batch, variables)
        arrays = (*self._state().values(), *self._first.arrays.values())
        self._values = {array: array.peek() for array in arrays if _has_values(array) and not array.is_constant}
        self._numpy = {name: own.copy() for arrays in self._first.numpy.values() for name, own in arrays.items()}
        units = [unit for unit in self._names if with_progress and isinstance(unit, Resumable)]
        self._progress = {unit: _with_own_lists(unit.saved_progress()) for unit in units}

    def _fingerprints_of(self, survey: Survey) -> dict[str, bytes | None]:
        """It is never written, so it has nothing to refuse."""
        return {}

    def rewind(self) -> None:
        self._flow.wait_for_workers()
        now = self._survey(self._first)
        for key, encoded in self._first.values.items():
            if key not in now.values or now.values[key] != encoded:
                self._first.assign(key, encoded, self._numpy)
        for array, values in self._values.items():
            if array.elided is None:
                array.allocate(values.shape, values.dtype)
                array.hold(values)
        for unit, progress in self._progress.items():
            unit.resume_from(**_with_own_lists(progress))


def _with_own_lists(progress: dict[str, Any]) -> dict[str, Any]:
    return {key: [*value] if isinstance(value, list) else value for key, value in progress.items()}


def _has_values(array: Array) -> bool:
    return array.allocated and array.elided is None


def _own_state(units: Mapping[str, Unit]) -> dict[str, Array]:
    """Sub-layers are among the units, under keys of their own."""
    states = ((path, state_of(unit)) for path, unit in units.items() if isinstance(unit, CompiledUnit))
    return {f"{path}/{name}": array for path, state in states for name, array in state.items() if "/" not in name}


def _is_surveyed(optimizer: Minimizer, survey: Survey) -> bool:
    """Whether the survey has found all the weights that it trains."""
    return all(id(array) in survey.keys for array in optimizer.arrays_with_moments())


def _trained_keys(optimizer: Minimizer, name: str, survey: Survey) -> list[str]:
    if not _is_surveyed(optimizer, survey):
        raise GraphError(
            f"{name} trains weights that no unit holds, so the run couldn't be resumed. Keep the network in an "
            "attribute, beside its optimizer."
        )
    return [survey.keys[id(array)] for array in optimizer.arrays_with_moments()]


def _matters(attribute: Attribute, value: object) -> bool:
    """Skipped arrays don't matter, nor do the engine's own objects in a layer, such as traced values."""
    of_the_engine = isinstance(attribute.holder, CompiledUnit) and (
        is_ours(type(value).__module__) or isinstance(value, np.dtype)
    )
    return attribute.is_users and value is not None and not of_the_engine


def _refuse_if_it_matters(attribute: Attribute, value: object) -> None:
    kind = type(attribute.holder)
    if _matters(attribute, value) and variable_of(attribute.key) is None:
        with blame(attribute.holder if isinstance(attribute.holder, Unit) else attribute.key.rpartition("/")[0]):
            raise GraphError(
                f"its {attribute.name!r} was given a new {getattr(value, '__name__', type(value).__name__)}, which a "
                "snapshot can't hold, so the run couldn't be resumed. Make that object before the run, or keep "
                f"numbers, text and arrays. If resuming needs none of it, give {kind.__name__} the class attribute "
                f'TRANSIENT = ("{attribute.name}",).'
            )


def _unkept_text(attribute: Attribute, value: object) -> str:
    return (
        f"{attribute.key} holds a {type(value).__name__}, whose state a snapshot can't hold, so the run can't be "
        "resumed. Keep numbers, text and arrays instead, such as an index into a list. If resuming needs none of it, "
        f'give {type(attribute.holder).__name__} the class attribute TRANSIENT = ("{attribute.name}",).'
    )


def _unkept_variable_text(key: str) -> str:
    name = name_in_code(variable := str(variable_of(key)))
    return (
        f"The variable {variable} holds an object whose state a snapshot can't hold, so the run can't be resumed. Keep "
        "numbers, text and arrays in it instead. If resuming needs none of it, give the unit that uses it the "
        f'attribute TRANSIENT = ("{name}",).'
    )


def _stored(value: Any, key: str, tensors: dict[str, Values]) -> Any:
    if isinstance(value, np.ndarray):
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, list):
        return [_stored(item, f"{key}/{place}", tensors) for place, item in enumerate(value)]
    return value


def _loaded(value: Any, tensors: Mapping[str, Values]) -> Any:
    if isinstance(value, list):
        return [_loaded(item, tensors) for item in value]
    return tensors[value["tensor"]] if isinstance(value, dict) and "tensor" in value else value
