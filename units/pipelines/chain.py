"""Making units of a pipeline's stages, and linking each to the one before."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from veles_lite.errors import GraphError
from veles_lite.flow.links import data_links, slots
from veles_lite.flow.unit import Unit, wiring
from veles_lite.flow.workflow import Workflow
from veles_lite.units.layers.layer import Layer
from veles_lite.units.pipelines.models import ModelStage
from veles_lite.units.pipelines.outlets import HostUnit, entry_name
from veles_lite.units.pipelines.sink import Sink
from veles_lite.units.pipelines.source import Source
from veles_lite.units.pipelines.stages import Bypass, LayerStage, OnHost, Stage, stem_of


class Chain:
    def __init__(self, source: Source, given: Sequence[Any], sink: Sink) -> None:
        self.bypasses: dict[Unit, Bypass] = {}
        self._givers: dict[Unit, Unit] = {}
        """For each unit, the one whose values it takes."""
        self.stages = [_unit_for(stage, place, self._givers) for place, stage in enumerate(given, 1)]
        self._inputs: dict[Unit, list[str]] = {}
        _give_names(self.stages)
        before: Unit = source
        giver: Unit = source
        for unit in (*self.stages, sink):
            if unit in self._givers or unit.workflow is not None:
                raise GraphError(f"{unit} stands in two places. Each needs a unit of its own.")
            self._inputs[unit] = _input_names(unit)
            self._connect(unit.link_from(before), giver)
            # A unit without an output only looks at the values.
            before, giver = unit, unit if hasattr(unit, "output") else giver

    def follow_output(self, stage: Unit) -> None:
        """A unit may make its `output` only as it is initialized, or as it fires."""
        if stage in self.stages and hasattr(stage, "output") and stage not in (*self._givers.values(), *self.bypasses):
            if wiring(stage).gate_skip is not None:
                raise GraphError("it has a gate_skip, so it must have its `output` from its constructor on.")
            units = [*self._givers]
            for unit in units[units.index(stage) + 1 :]:
                if self._givers[unit] is self._givers[stage]:
                    self._connect(unit, stage)

    def add_bypasses(self) -> list[Unit]:
        """For the stages that have got a `gate_skip`. Gives the new units."""
        added: list[Unit] = []
        for stage in self.stages:
            if isinstance(stage, LayerStage):
                _take_over_the_wiring(stage)
            takers = [unit for unit, giver in self._givers.items() if giver is stage]
            if wiring(stage).gate_skip is None or stage in self.bypasses or not takers:
                continue
            giver, after = self._givers[stage], next(iter(self._givers.keys() & wiring(stage).targets))
            bypass = self.bypasses[stage] = Bypass(stage, giver)
            bypass.link_attrs(giver, ("before", _on_the_host(giver))).link_attrs(stage, ("after", _on_the_host(stage)))
            after.unlink_from(stage).link_from(bypass.link_from(stage))
            for unit in takers:
                self._connect(unit, bypass)
            added.append(bypass)
        return added

    def _connect(self, unit: Unit, giver: Unit) -> None:
        self._givers[unit], names = giver, self._inputs[unit]
        if isinstance(unit, HostUnit | Sink):
            unit.link_attrs(giver, ("input", _on_the_host(giver)))
        elif len(names) == 1:
            unit.link_attrs(giver, (names[0], "output"))
        else:
            is_ours = isinstance(giver, HostUnit | Stage)
            unit.link_attrs(giver, *((name, entry_name(name) if is_ours else name) for name in names))


def _unit_for(stage: Any, place: int, givers: Mapping[Unit, Unit]) -> Unit:
    if isinstance(stage, type):
        raise GraphError(f"Stage {place} is the class {stage.__name__}. Call it: {stage.__name__}().")
    if isinstance(stage, Source | Sink):
        raise GraphError(f"Stage {place} is a {type(stage).__name__}, and a Pipeline has only one, at its end.")
    if isinstance(stage, Unit):
        is_a_layer = isinstance(stage, Layer) or (isinstance(stage, Workflow) and callable(stage))
        return LayerStage(stage) if is_a_layer else stage  # type: ignore[arg-type]
    if hasattr(stage, "predict") and hasattr(stage, "signature"):
        return ModelStage(stage, givers)
    if not callable(stage):
        raise GraphError(f"Stage {place} must be a function, a unit, a layer or a loaded model, not {stage!r:.60}.")
    return Stage(stage)


def _give_names(units: Sequence[Unit]) -> None:
    """A function's stage has its name. Only those that would share one are numbered."""
    stems = {
        unit: "model" if isinstance(unit, ModelStage) else stem_of(unit.function)
        for unit in units
        if isinstance(unit, Stage | OnHost | ModelStage) and unit.name is None
    }
    counts = Counter([*stems.values(), *(unit.name for unit in units), "source", "sink", "loop", "stage"])
    numbers: Counter[str] = Counter()
    for unit, stem in stems.items():
        numbers[stem] += 1
        unit.name = stem if counts[stem] == 1 else f"{stem}{numbers[stem]}"


def _input_names(unit: Unit) -> list[str]:
    """What it demands and lacks. Several take the entries of a dict."""
    linked = dict(data_links(unit))
    lacking = [name for name in wiring(unit).demands if name not in linked and getattr(unit, name, None) is None]
    if "input" in lacking or not (lacking or "input" in linked):
        return ["input"]
    return lacking


def _on_the_host(giver: Unit) -> str:
    """The attribute that a unit on the host had best link."""
    return "values" if isinstance(giver, HostUnit) else "output"


def _take_over_the_wiring(stage: LayerStage) -> None:
    """What users have linked to the layer, and its gates and its device, are meant for the unit that stands for it."""
    layer: Any = stage.function
    theirs, ours = wiring(layer), wiring(stage)
    if layer.workflow is not None:
        return
    for name in ("gate_block", "gate_skip", "own_device"):
        if getattr(theirs, name) is not None:
            setattr(ours, name, getattr(theirs, name))
    for target in [*theirs.targets]:
        target.unlink_from(layer).link_from(stage)
    for slot in [*slots(layer)["output"].followers] if "output" in slots(layer) else ():
        if not isinstance(slot.unit, Layer):
            slot.unit.link_attrs(stage, (slot.name, "output"))
