"""A stretch of one of Dynamo's graphs, compiled for each form of its arguments."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import forward_ad

from veles_lite.locks import Lock
from veles_lite.torch.aliases import memory_of
from veles_lite.torch.compiling.calls import compiled_call
from veles_lite.torch.compiling.recording import Recording, recorded
from veles_lite.torch.compiling.settings import Settings, operations
from veles_lite.torch.compiling.spares import Spares
from veles_lite.torch.compiling.splitting import outer_nodes, split

Run = Callable[..., Any]

MOST_FORMS = 64
FORMS_AT_ONCE, CALLS_BEFORE_COMPILING = 8, 32
"""Compiling takes as long as many calls. So after the first few forms, a new one must recur to be worth it."""
_SETTINGS = int, float, str, type(None), torch.Size, torch.dtype, torch.device
# The tracers of PyTorch's decompositions patch its classes for all threads.
_COMPILING = Lock()


def in_segments(module: fx.GraphModule, settings: Settings) -> Run:
    """What runs one of Dynamo's graphs."""
    outer = outer_nodes(module, settings.report, partial(in_segments, settings=settings))
    return split(module, outer, partial(Segment, settings=settings)).forward


class Segment:
    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        self._module, self._settings = module, settings
        self._forms: list[_Form] = []
        """The last one used comes first."""
        self._waiting = Counter[object]()
        self._spares: dict[object, Spares] = {}

    def __call__(self, *arguments: Any) -> Any:
        forms = self._forms
        form = forms[0] if forms and forms[0].fits(arguments) else self._find(arguments)
        return self._module.forward(*arguments) if form is None else form.run(*arguments)

    def _find(self, arguments: Sequence[Any]) -> _Form | None:
        with _COMPILING:
            form = next((form for form in self._forms if form.fits(arguments)), None)
            if form is None:
                if not self._is_worth_compiling(arguments):
                    self._leave("sizes or numbers that keep changing")
                    return None
                form = _Form(arguments, self._compiled(arguments))
            self._forms = [form, *(other for other in self._forms if other is not form)][:MOST_FORMS]
            return form

    def _is_worth_compiling(self, arguments: Sequence[Any]) -> bool:
        # A checkpoint must save the same tensors when it runs again.
        is_checkpointed = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        if len(self._forms) < FORMS_AT_ONCE or self._settings.report.is_strict or is_checkpointed:
            return True
        if len(self._waiting) > MOST_FORMS * CALLS_BEFORE_COMPILING:
            self._waiting.clear()
        sizes = hash(tuple(x.shape if isinstance(x, torch.Tensor) else repr(x) for x in arguments))
        self._waiting[sizes] += 1
        return self._waiting[sizes] > CALLS_BEFORE_COMPILING

    def _compiled(self, arguments: Sequence[Any]) -> Run:
        if reason := _refusal(arguments):
            self._leave(reason)
            return self._module.forward
        recording = recorded(self._module, arguments)
        if not recording.refusals:
            return self._unless_aliased(compiled_call(recording, self._settings, self._spares), recording)
        for node, reason in recording.refusals.items():
            self._settings.report.leave([node], reason)
        return split(self._module, recording.refusals, partial(Segment, settings=self._settings)).forward

    def _unless_aliased(self, run: Run, recording: Recording) -> Run:
        """The recording took each argument for a tensor of its own."""
        places, written = [*recording.inputs], [place for place, tensor in recording.inputs.items() if tensor.writes]
        if not written:
            return run

        def checked(*arguments: Any) -> Any:
            memories = [memory_of(arguments[place]) for place in places]
            has_aliases = len({*memories}) < len(memories)
            if has_aliases and any(memories.count(memory_of(arguments[place])) > 1 for place in written):
                self._leave("writing to arguments that share memory")
                return self._module.forward(*arguments)
            return run(*arguments)

        return checked

    def _leave(self, reason: str) -> None:
        self._settings.report.leave(operations(self._module.graph.nodes), reason)


class _Form:
    """Kernels read tensors by their addresses, so it checks their layouts itself, whatever Dynamo has guarded."""

    def __init__(self, arguments: Sequence[Any], run: Run) -> None:
        self.run = run
        places = [place for place, x in enumerate(arguments) if isinstance(x, torch.Tensor) and _is_dense(x)]
        self._tensors = _getter(places)
        self._others = _getter([place for place in range(len(arguments)) if place not in {*places}])
        self._check = TensorGuards(*self._tensors(arguments), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._key = self._key_of(arguments)

    def fits(self, arguments: Sequence[Any]) -> bool:
        return self._key_of(arguments) == self._key and self._check(*self._tensors(arguments))

    def _key_of(self, arguments: Sequence[Any]) -> list[Any]:
        key: list[Any] = [torch.is_grad_enabled(), forward_ad._current_level]
        for other in self._others(arguments):
            key.append((type(other), other) if isinstance(other, _SETTINGS) else _is_dense(other))
        return key


def _getter(places: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _is_dense(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def _refusal(arguments: Sequence[Any]) -> str | None:
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "a transform of torch.func"
    for argument in arguments:
        if isinstance(argument, _SETTINGS):
            continue
        if type(argument) not in (torch.Tensor, torch.nn.Parameter):
            return f"work on a {type(argument).__name__}"
        if not argument.is_cpu:
            return f"work on tensors on {argument.device.type}"
        if not _is_dense(argument) or argument.is_quantized or argument._is_zerotensor():
            return "work on sparse, nested or quantized tensors"
    return None
