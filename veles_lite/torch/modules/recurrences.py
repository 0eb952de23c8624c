"""Keeping the time of `nn.LSTM` and its like free. PyTorch finds their shapes by a loop, which fixes it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.export._patches import _register_rnn_while_loop_decomposition as replaced_by


@contextmanager
def shapes_without_loops() -> Iterator[None]:
    aten = torch.ops.aten
    recurrences = aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input
    with ExitStack() as stack:
        for recurrence in recurrences:
            forget = recurrence._dispatch_cache.clear  # noqa: SLF001
            forget()
            stack.callback(forget)
            stack.enter_context(replaced_by(recurrence, _empty_results))
        yield


def _empty_results(x: torch.Tensor, first: Any, weights: Sequence[torch.Tensor], *settings: Any) -> tuple[Any, ...]:
    *_, bidirectional, _ = settings
    states = [first] if isinstance(first, torch.Tensor) else first
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty((*x.shape[:-1], width)), *(state.new_empty(state.shape) for state in states)
