"""A model that is built only when something needs more than its stored programs."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import Context
from functools import cached_property
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import each_part
from veles_lite.errors import VelesError
from veles_lite.kernels.free_sizes import is_free
from veles_lite.locks import Lock
from veles_lite.models.stored.programs import Programs
from veles_lite.models.stored.shortcuts import Notes, Shortcut, form_of

if TYPE_CHECKING:
    from veles_lite.data.signature import Signature
    from veles_lite.models.model import Model

_TEXTS = "texts"
# The model decodes more images on all cores, and keeps them on disk.
_MOST_IMAGES = 8


class Facts(NamedTuple):
    """What is known of a model without building it."""

    classes: tuple[str, ...] | None
    batch_size: int
    signature: dict[str, Any] | None
    """As JSON, if it tells how texts or images become the network's input."""


class DeferredModel:
    """Predicts from stored programs, and stores those that the model compiles.

    That is sound while nobody can have changed the model. So it ends for good with `hand_out`.
    """

    def __init__(self, facts: Facts, programs: Programs, build: Callable[[], Model], model: Model | None) -> None:
        self.facts, self._programs, self._lock = facts, programs, Lock()
        self._build, self._model, self._is_handed_out = None if model else build, model, False
        self._shortcuts: dict[Hashable, Shortcut | None] = {}
        """By their forms. None where the model has shown that there is none."""

    def predict(self, x: Any, **options: Any) -> Any:
        if not (options or self._is_handed_out):
            x, form = self._decoded(x)
            if form is not None:
                return self._predicted(x, form)
        model = self._built()
        return type(model).predict(model, x, **options)

    def hand_out(self) -> Model:
        with self._lock:
            model = self._built()
            self._is_handed_out, self._shortcuts = True, {}
        return model

    def _built(self) -> Model:
        with self._lock:
            if self._model is None:
                assert self._build is not None
                self._model = Context().run(self._build)  # outside any trace that is under way
                self._build = None  # which lets go of the files' bytes
            return self._model

    def _predicted(self, x: Any, form: Hashable) -> Any:
        shortcut = self._shortcuts.get(form) or self._stored(form)
        if shortcut and (y := self._through(shortcut, x, form)) is not None:
            return y
        model = self._built()
        expected = type(model).predict(model, x)
        with self._lock:
            if form not in self._shortcuts and not self._is_handed_out:
                self._shortcuts[form] = shortcut = self._new_shortcut(model, x, form, expected)
                if shortcut:
                    self._programs.store(form, shortcut.program.plan, shortcut.notes)
        return expected

    def _stored(self, form: Hashable) -> Shortcut | None:
        with self._lock:
            if form not in self._shortcuts and not self._is_handed_out and (found := self._programs.find(form)):
                program, notes = found
                self._shortcuts[form] = Shortcut(program, Notes(*notes))
            return self._shortcuts.get(form)

    def _through(self, shortcut: Shortcut, x: Any, form: Hashable) -> Values | None:
        return shortcut.of_texts(x, self.facts.batch_size) if form is _TEXTS else shortcut.of_arrays(x)

    def _new_shortcut(self, model: Model, x: Any, form: Hashable, expected: object) -> Shortcut | None:
        """It must give the model's bits for the first sample."""
        first = each_part(lambda part: part[:1], x)
        if type(expected) is not np.ndarray or (found := model.whole_program(first)) is None:
            return None
        program, keys = found
        plan, (result, *others) = program.plan, program.plan.outputs
        is_timed = any(is_free(size, plan.markers[1:]) for size in result.shape)
        if plan.least[0] > 1 or any(port.shape for port in others) or (is_timed and form is _TEXTS):
            return None
        sample = None if is_timed or result.shape[1:] == expected.shape[1:] else expected.shape[1:]
        keys = [*x] if isinstance(x, dict) and len(x) == 1 else keys
        y = self._through(shortcut := Shortcut(program, Notes(keys, expected.dtype.str, sample)), first, form)
        agrees = y is not None and y.shape == expected[:1].shape and y.tobytes() == expected[:1].tobytes()
        return shortcut if agrees else None

    def _decoded(self, x: Any) -> tuple[Any, Hashable]:
        """With its form. Texts become tokens, and images pixels of the right size, which the model takes as well."""
        described, form = self.facts.signature, form_of(x)
        if (
            described is None
            or type(x) is dict
            or (form and (x.dtype != np.uint8 or x.shape[1:] == described["sample"]))
        ):
            return x, form
        from veles_lite.data.files import texts

        if text := self._signature.preprocessing.text:
            given = texts.as_texts(x) if isinstance(x, str | list | tuple) else None
            return (texts.tokenized(given, text), _TEXTS) if given else (x, None)
        from veles_lite.models.inputs import checked_samples

        listed = x if form or isinstance(x, list | tuple) else [x]
        if 0 < len(listed) <= _MOST_IMAGES and (form or all(map(_is_an_image, listed))):
            with suppress(VelesError):  # the model has the words for it
                pixels = np.asarray(checked_samples(x, self._signature, ""))
                return pixels, form_of(pixels)
        return x, None

    @cached_property
    def _signature(self) -> Signature:
        from veles_lite.data.signature import Signature

        return Signature.from_json(self.facts.signature or {})


def _is_an_image(item: object) -> bool:
    from veles_lite.data.files import images

    if isinstance(item, str | os.PathLike):
        return str(item).lower().endswith(images.SUFFIXES)
    return isinstance(item, bytes | bytearray) or images.is_picture(item)


class StandIn:
    """What the user holds. Whatever could reveal the model's insides, or change them, goes to the model itself."""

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
        return type(_model_of(self))

    def __dir__(self) -> list[str]:
        return dir(_model_of(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy is a plain model."""
        return _itself, (_model_of(self),)

    def __repr__(self) -> str:
        return repr(_model_of(self))


def _model_of(stand_in: StandIn) -> Model:
    own = vars(stand_in)
    model: Model = own["_deferred"].hand_out()
    for name in own.pop("_known", ()):
        own.pop(name, None)
    return model


def _itself(model: Model) -> Model:
    return model
