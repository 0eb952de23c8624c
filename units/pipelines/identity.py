"""What decides a pipeline's results, apart from its items, so that a resumed run doesn't mix two kinds."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from veles_lite.errors import BadFormatError
from veles_lite.files import replace_file
from veles_lite.flow.unit import Unit
from veles_lite.snapshot import understanding
from veles_lite.units.pipelines.models import ModelStage
from veles_lite.units.pipelines.stages import OnHost, Stage
from veles_lite.units.training.settings_survey import Entries, SettingsSurvey, digest, first_change

if TYPE_CHECKING:
    from veles_lite.units.pipelines.pipeline import Pipeline

Facts = dict[str, dict[str, str]]
_LOG = logging.getLogger("veles_lite.run")


class Identity:
    """Settings by name, as text.

    `read` and `write` are what users mend after a failure, and may hold what differs in each run, such as a start time.
    So what they have in closures counts only if the workflow's settings have changed too.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._facts: Facts = {}
        self._after_the_last_run: Facts = {}

    @contextmanager
    def around_a_run(self) -> Iterator[None]:
        """What a run changes is state. Only what the user changes between two runs is another setting."""
        facts: Facts = {}
        for kind, entries in self._surveyed().items():
            left, first = self._after_the_last_run.get(kind, {}), self._facts.get(kind, {})
            facts[kind] = first | {name: text for name, text in entries.items() if left.get(name) != text}
        self._facts = facts
        try:
            yield
        finally:
            self._after_the_last_run = self._surveyed()

    def _surveyed(self) -> Facts:
        pipeline = self._pipeline
        stages = {"the list of stages": ", ".join(unit.path for unit in pipeline.stages)}
        stages |= {"the seed": str(pipeline.seed), "the precision": pipeline.precision}
        for unit in pipeline.stages:
            stages.update(_entries_of(unit))
        ends: dict[str, str] = {}
        for name, function in ("read", pipeline.source.read), ("write", pipeline.sink.write):
            if isinstance(function, partial):
                stages.update(
                    SettingsSurvey(is_an_end=True).entries(name, dict(enumerate(function.args)) | function.keywords)
                )
            ends.update(SettingsSurvey(is_an_end=True).entries(name, function))
        settings = {name: str(value) for name, value in pipeline.settings.items()}
        return {"settings": settings, "stages": stages, "ends": ends}

    def write(self, path: Path) -> None:
        replace_file(path, json.dumps(self._facts, indent=1).encode() + b"\n")

    def require_as_in(self, path: Path) -> None:
        with understanding(path):
            earlier = json.loads(path.read_bytes())
            changes = {kind: first_change(earlier[kind], own) for kind, own in self._facts.items()}
        if change := changes["stages"] or (changes["settings"] and changes["ends"]):
            raise BadFormatError(
                f"{path.parent} can't be resumed, since {change}. Change that back, or choose another folder. "
                f"To keep the earlier results beside the new ones, delete its {path.name}."
            )
        if changes["ends"]:
            _LOG.warning("The run in %s goes on, though %s.", path.parent, changes["ends"])


def _entries_of(unit: Unit) -> Entries:
    if isinstance(unit, ModelStage):
        layers = [layer for model in getattr(unit.model, "models", [unit.model]) for layer in model.layers]
        weights = [digest(array) for layer in layers for array in type(layer).state(layer).values()]
        settings: object = {"weights": weights, "precision": getattr(unit.model, "precision", None)}
    else:
        settings = unit.function if isinstance(unit, Stage | OnHost) else unit
    return SettingsSurvey().entries(unit.path, settings)
