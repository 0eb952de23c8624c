"""A model that is built only when something needs more than its stored programs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Hashable
from contextvars import Context
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import each_part
from veles_lite.errors import VelesError
from veles_lite.kernels.free_sizes import is_free
from veles_lite.locks import Lock
from veles_lite.models.stored.programs import Programs
from veles_lite.models.stored.shortcuts import Notes, Shortcut, form_of
from veles_lite.onnx.named_program import Declared, NamedProgram

if TYPE_CHECKING:
    from veles_lite.data.signature import Signature
    from veles_lite.models.imported.graph import GraphModel
    from veles_lite.models.model import Model
    from veles_lite.models.table_task import TableTask
    from veles_lite.sequences import Sequences

_TEXTS, _RUN = "texts", "\0run"
# The model decodes more images on all cores, and keeps them on disk.
_MOST_IMAGES = 8
# Each holds the weights, and a file that leaves its sizes free may meet any number of forms.
_MOST_SHORTCUTS = 4
_Key = tuple[str | None, Hashable]
"""The layer that is asked for, and the input's form."""


class Facts(NamedTuple):
    """What is known of a model without building it."""

    classes: tuple[str, ...] | None
    batch_size: int
    shown: str
    signature: str | None
    """As JSON, if it tells how texts, images or rows become the network's input."""
    pixel_range: tuple[float, float] | None
    """What the host scales pixels to, as for an ONNX file."""
    table: tuple[bool, str] | None
    """Of a model of tables: whether it picks a class, and the type of its floats."""


class DeferredModel:
    """Predicts from stored programs, and stores those that the model compiles.

    That is sound while nobody can have changed the model. So it ends for good with `hand_out`.
    """

    def __init__(self, facts: Facts, programs: Programs, build: Callable[[], Model], model: Model | None) -> None:
        self.facts, self.is_handed_out, self._programs, self._lock = facts, False, programs, Lock()
        self._build, self._model = None if model else build, model
        self._shortcuts: dict[_Key, Shortcut | None] = {}
        """None where the model has shown that there is none."""
        self._named: dict[_Key, NamedProgram | None] = {}
        self._last_run: NamedProgram | None = None

    def predict(self, x: Any, *, layer: str | None = None, **options: Any) -> Any:
        """As `Model.predict`."""
        if self.facts.table and not self.is_handed_out and type(x) is not np.ndarray:
            x, options = self._features(x, options)
        if not (options or self.is_handed_out) and (layer is None or type(layer) is str):
            x, form = self._decoded(x)
            if form is not None:
                return self._predicted(x, (layer, form))
        return _ask(self.built(), x, layer, **options)

    def run(self, inputs: Any) -> dict[str, Any]:
        """That of an ONNX file."""
        if self._last_run is not None and (results := self._last_run(inputs)) is not None:
            return results
        key = _RUN, type(inputs) is dict and form_of(inputs)
        with self._lock:
            if key[1] and self._has_room_for(key) and (found := self._programs.find(key)):
                self._named[key] = NamedProgram(found[0], Declared(*found[1]))
            named = self._last_run = self._named.get(key)
        if named is not None and (results := named(inputs)) is not None:
            return results
        model = cast("GraphModel", self.built())
        results = type(model).run(model, inputs)
        with self._lock:
            if key[1] and self._has_room_for(key):
                self._named[key] = named = model.named_program(inputs)
                if named is not None:
                    self._programs.store(key, named.program.plan, named.notes)
        return results

    def hand_out(self) -> Model:
        with self._lock:
            model = self.built()
            self.is_handed_out, self._shortcuts, self._named, self._last_run = True, {}, {}, None
        return model

    def built(self) -> Model:
        with self._lock:
            if self._model is None:
                assert self._build is not None
                self._model = Context().run(self._build)  # outside any trace that is under way
                self._build = None  # which lets go of the files' bytes
            return self._model

    def _predicted(self, x: Any, key: _Key) -> Any:
        shortcut = self._shortcuts.get(key) or self._stored(key)
        if shortcut and (y := self._through(shortcut, x, key)) is not None:
            return y
        expected = _ask(model := self.built(), x, key[0])
        with self._lock:
            if self._has_room_for(key):
                self._shortcuts[key] = shortcut = self._new_shortcut(model, x, key, expected)
                if shortcut:
                    self._programs.store(key, shortcut.program.plan, shortcut.notes)
        return expected

    def _stored(self, key: _Key) -> Shortcut | None:
        with self._lock:
            if self._has_room_for(key) and (found := self._programs.find(key)):
                program, notes = found
                self._shortcuts[key] = Shortcut(program, Notes(*notes))
            return self._shortcuts.get(key)

    def _has_room_for(self, key: _Key) -> bool:
        known = {*self._shortcuts, *self._named}
        return not self.is_handed_out and key not in known and len(known) < _MOST_SHORTCUTS

    def _through(self, shortcut: Shortcut, x: Any, key: _Key) -> Values | None:
        return shortcut.of_texts(x, self.facts.batch_size) if key[1] is _TEXTS else shortcut.of_arrays(x)

    def _new_shortcut(self, model: Model, x: Any, key: _Key, expected: object) -> Shortcut | None:
        """It must give the model's bits for the first sample."""
        (layer, form), first = key, each_part(lambda part: part[:1], x)
        if type(expected) is not np.ndarray or model.is_a_table(x) or not (found := model.whole_program(first, layer)):
            return None
        program, names = found
        plan, (result, *others) = program.plan, program.plan.outputs
        is_timed = any(is_free(size, plan.markers[1:]) for size in result.shape)
        if (
            not program.serves(1, *plan.least[1:])
            or any(port.shape for port in others)
            or (is_timed and form is _TEXTS)
        ):
            return None
        sample = None if is_timed or result.shape[1:] == expected.shape[1:] else expected.shape[1:]
        names = [*x] if isinstance(x, dict) and len(x) == 1 else names
        y = self._through(shortcut := Shortcut(program, Notes(names, expected.dtype.str, sample)), first, key)
        agrees = y is not None and y.shape == expected[:1].shape and y.tobytes() == expected[:1].tobytes()
        return shortcut if agrees else None

    def _decoded(self, x: Any) -> tuple[Any, Hashable]:
        """With its form. Texts become tokens, and images arrays of the right size, which the model takes as well."""
        form = form_of(x)
        if self.facts.signature is None or self.facts.table or type(x) is dict or (form and x.dtype != np.uint8):
            return x, form
        if form and x.shape[1:] == self._signature.sample and not self.facts.pixel_range:
            return x, form
        if self._signature.preprocessing.text:
            return (x, None) if (tokens := self._tokens(x)) is None else (tokens, _TEXTS)
        return (x, None) if (pixels := self._pixels(x)) is None else (pixels, form_of(pixels))

    def _features(self, x: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Those of a table, and the options that remain. Anything else stays as it is."""
        from veles_lite.data.tables.dialect import Dialect
        from veles_lite.data.tables.table import features_of

        assert self.facts.table is not None
        if options and not options.keys() <= vars(Dialect()).keys():  # the model has the words for it
            return x, options
        features = features_of(x, self.table_task.form, Dialect(**options), self.facts.table[1])
        return (x, options) if features is None else (features, {})

    def _tokens(self, x: Any) -> Sequences | None:
        from veles_lite.data.files import texts

        form, given = self._signature.preprocessing.text, isinstance(x, str | list | tuple) and texts.as_texts(x)
        return texts.tokenized(given, form) if form and given else None

    def _pixels(self, x: Any) -> Values | None:
        from veles_lite.data.samples import is_pixels
        from veles_lite.models.inputs import checked_samples, pixels_between

        if (form := self._signature.preprocessing.images) and (form.own_scale or form.resize == "none"):
            return None  # only the model knows whether they keep their size
        is_an_array = form_of(x) is not None
        listed = x if is_an_array or isinstance(x, list | tuple) else [x]
        if not 0 < len(listed) <= _MOST_IMAGES or not (is_an_array or all(map(_is_an_image, listed))):
            return None
        try:
            pixels, ends = np.asarray(checked_samples(x, self._signature, "")), self.facts.pixel_range
        except VelesError:  # the model has the words for it
            return None
        return pixels_between(pixels, *ends) if ends and is_pixels(pixels) else pixels

    @cached_property
    def table_task(self) -> TableTask:
        from veles_lite.models.table_task import TableTask

        assert self.facts.table is not None
        return TableTask(self._signature, self.facts.table[0])

    @cached_property
    def _signature(self) -> Signature:
        from veles_lite.data.signature import Signature

        return Signature.from_json(json.loads(self.facts.signature or "{}"))


def _ask(model: Model, x: Any, layer: str | None, **options: Any) -> Any:
    """By way of its class, since the user may have replaced its `predict` by what calls ours."""
    if layer is not None:
        options["layer"] = layer
    return type(model).predict(model, x, **options)


def _is_an_image(item: object) -> bool:
    from veles_lite.data.files import images, pixels

    if isinstance(item, str | os.PathLike):
        return str(item).lower().endswith(images.SUFFIXES)
    return isinstance(item, bytes | bytearray) or pixels.is_picture(item)


class StandIn:
    """What the user holds. Whatever could reveal the model's insides, or change them, goes to the model itself."""

    _deferred: DeferredModel

    def __init__(self, deferred: DeferredModel, **known: object) -> None:
        facts = deferred.facts
        known |= {"classes": facts.classes, "batch_size": facts.batch_size, "predict": deferred.predict}
        vars(self).update(known, _known=[*known], _deferred=deferred)

    def __getattr__(self, name: str) -> Any:
        if isinstance(found := getattr(_model_of(self), name), MethodType):
            vars(self)[name] = found  # so that later calls cost nothing more
        return found

    def __setattr__(self, name: str, value: object) -> None:
        setattr(_model_of(self), name, value)
        vars(self).pop(name, None)

    def __delattr__(self, name: str) -> None:
        delattr(_model_of(self), name)
        vars(self).pop(name, None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._deferred.built())

    def __dir__(self) -> list[str]:
        return dir(_model_of(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain model."""
        return _model_of(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self._deferred.built()) if self._deferred.is_handed_out else self._deferred.facts.shown


def _model_of(stand_in: StandIn) -> Model:
    own = vars(stand_in)
    model: Model = own["_deferred"].hand_out()
    for name in own.pop("_known", ()):
        own.pop(name, None)
    return model
