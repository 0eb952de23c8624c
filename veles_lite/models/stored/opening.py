"""Opening a model, by way of what an earlier process has learnt of the same files."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from veles_lite.devices.device import Device
from veles_lite.errors import blame
from veles_lite.models import hub
from veles_lite.models.background import meanwhile
from veles_lite.models.contents import Contents, Findings
from veles_lite.models.source import CONFIG, Source
from veles_lite.models.stored import entries
from veles_lite.models.stored.software import software
from veles_lite.selection import as_device

if TYPE_CHECKING:
    from veles_lite.models.building import Built
    from veles_lite.models.imported.graph import GraphModel
    from veles_lite.models.model import Model


def open_model(source: Source, device: Device | str) -> Model:
    """On the cpu device it is a stand-in, which builds the model only if its programs aren't stored."""
    wanted = device.backend if isinstance(device, Device) else str(device)
    if not wanted.startswith(("auto", "cpu")) or (code := software()) is None:
        return _built(source, device).model
    place = (source.given, hub.settings()) if source.kind == "hub" else os.path.abspath(source.path)
    ends = [*source.input_range] if isinstance(source.input_range, Sequence) else source.input_range
    recipe = code, source._replace(given="", path=Path(source.path.name), input_range=ends)
    key = repr((recipe, place))
    if known := entries.find(key):
        contents, device = _confirmed(source, known, device)
        if contents is not None and device.backend == "cpu":
            return _stand_in(source, device, recipe, known, contents, None)
    model, contents, may_be_deferred = _built(source, device)
    if not may_be_deferred or model.device.backend != "cpu":
        return model
    known = {"folder": str(contents.folder), "findings": contents.findings(), "facts": _facts_of(source, model)}
    known["precision"] = model.precision
    if software():
        entries.store(key, known)
    return _stand_in(source, model.device, recipe, known, contents, model)


def _confirmed(source: Source, known: dict[str, Any], device: Device | str) -> tuple[Contents | None, Device]:
    """The contents, if they are still as they were. They are read while the device opens and the Hub answers."""
    findings: Findings = known["findings"]
    contents = Contents(Path(known["folder"]) if source.kind == "hub" else source.folder)
    questions = [partial(hub.is_current, source.given, contents.folder)] if source.kind == "hub" else []
    with meanwhile(questions) as answers, meanwhile(contents.checks(findings)) as verdicts:
        opened = as_device(device)
    if not all(verdicts):
        return None, opened
    with blame(source.given):
        is_current = all(answers) or hub.download(source.given, [CONFIG]) == contents.folder
    return contents if is_current else None, opened


def _facts_of(source: Source, model: Model) -> tuple[Any, ...]:
    own, ends = model.signature.preprocessing, None
    decodes = bool(own.text or own.images) and not model.signature.inputs
    if source.kind == "onnx":
        ends = cast("GraphModel", model).pixel_range
        decodes = decodes and not own.text and ends is not None
    task = None if source.kind == "onnx" else model.table_task
    described = json.dumps(model.signature.to_json()) if decodes or task else None
    return model.classes, model.batch_size, repr(model), described, ends, task and (task.picks_a_class, model.dtype.str)


def _stand_in(
    source: Source, device: Any, recipe: object, known: dict[str, Any], contents: Contents, model: Model | None
) -> Model:
    from veles_lite.models.stored.deferred import DeferredModel, Facts, StandIn
    from veles_lite.models.stored.programs import Programs

    programs = Programs(repr((recipe, known["findings"])), device)
    deferred = DeferredModel(Facts(*known["facts"]), programs, lambda: _built(source, device, contents).model, model)
    methods: dict[str, Any] = {"run": deferred.run} if source.kind == "onnx" else {}
    methods |= {"table_task": deferred.table_task} if deferred.facts.table else {}
    return cast("Model", StandIn(deferred, device=device, precision=known["precision"], **methods))


def _built(source: Source, device: Device | str, contents: Contents | None = None) -> Built:
    from veles_lite.models.building import build_model  # slow to import

    return build_model(source, device, contents)
