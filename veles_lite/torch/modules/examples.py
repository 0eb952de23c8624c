"""What operators give on fake tensors with free sizes.

PyTorch takes milliseconds to make each such tensor. A network's layers repeat, so most are copies of earlier ones.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.fake_tensor import in_kernel_invocation_manager

from veles_lite.torch.aliases import aten
from veles_lite.torch.graphs import SYMBOLS
from veles_lite.torch.recorder import Outcome, outcome_of, tensors_in
from veles_lite.trees import leaves_of, map_leaves


class Examples:
    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._known: dict[Hashable, Outcome] = {}
        self._layouts: dict[torch.Tensor, Hashable] = {}
        mode.cache_enabled = False  # PyTorch's own makes each tensor anew

    def of(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        sources = tensors_in((args, kwargs))
        key = func, self._key(args), self._key([*kwargs.items()])
        has_values = any(getattr(source, "constant", None) is not None for source in sources)
        if key in self._known and not has_values:
            result, is_a_view = self._known[key]
            return Outcome(map_leaves(self._copy, result), is_a_view)
        outcome = outcome_of(_SHAPE_RULES.get(func, func), args, kwargs)
        parts = leaves_of(outcome.result)
        is_new = all(isinstance(part, FakeTensor) and not any(part is x for x in sources) for part in parts)
        if is_new and not has_values:
            self._known[key] = outcome
        return outcome

    def _key(self, argument: Any) -> Hashable:
        if isinstance(argument, torch.Tensor):
            return self._layout(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self._key, argument))
        return type(argument), argument.node.expr if isinstance(argument, SYMBOLS) else argument

    def _layout(self, x: torch.Tensor) -> Hashable:
        if x not in self._layouts:
            self._layouts[x] = x.dtype, x.device, x.is_conj(), self._key([x.shape, x.stride(), x.storage_offset()])
        return self._layouts[x]

    def _copy(self, example: FakeTensor) -> FakeTensor:
        with in_kernel_invocation_manager(self._mode):
            meta = example.detach()
        copy = FakeTensor(self._mode, meta, example.fake_device)
        self._layouts[copy] = self._layout(example)
        return copy


def _linear(x: torch.Tensor, weights: torch.Tensor, bias: object = None) -> torch.Tensor:
    """PyTorch picks one of several products by the strides, and those go by which sizes are 1."""
    torch._check(x.shape[-1] == weights.shape[-1])  # type: ignore[no-untyped-call]
    return x.new_empty((*x.shape[:-1], *weights.shape[:-1]))


def _on_contiguous_tensors(func: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For the same reason. The result is contiguous in any case."""
    return func(*(x.new_empty(x.shape) if isinstance(x, torch.Tensor) else x for x in args), **kwargs)


def _recurrent(x: torch.Tensor, first: Any, weights: object, *settings: Any) -> tuple[torch.Tensor, ...]:
    """PyTorch finds these shapes by a loop, which would fix the time."""
    *_, bidirectional, _ = settings
    states = [first] if isinstance(first, torch.Tensor) else first
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty((*x.shape[:-1], width)), *(state.new_empty(state.shape) for state in states)


_SHAPE_RULES: dict[OpOverload, Any] = {aten.linear.default: _linear}
_SHAPE_RULES |= dict.fromkeys([aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input], _recurrent)
_SHAPE_RULES |= {
    func: partial(_on_contiguous_tensors, func)
    for func in (aten.conv1d.default, aten.conv1d.padding, aten.matmul.default)
}
