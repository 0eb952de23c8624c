"""RNN, LSTM and GRU: on the tuned cells where those do what the node asks, and otherwise step by step."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from veles_lite import ops
from veles_lite.errors import shape_text
from veles_lite.onnx.gates import CELLS, REVERSED
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor, is_constant
from veles_lite.ops.graph import Value
from veles_lite.ops.pending import transposed
from veles_lite.ops.recurrence import Recur, recur

Activation = Callable[[Value], Value]
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "sigmoid": (ops.sigmoid, ()),
    "tanh": (ops.tanh, ()),
    "relu": (lambda x: ops.maximum(x, 0), ()),
    "softplus": (ops.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "leakyrelu": (lambda x, alpha: ops.where(x < 0, x * alpha, x), (0.01,)),
    "hardsigmoid": (lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1), (0.2, 0.5)),
}
"""Each with the defaults of its alpha and beta."""


@dataclass(frozen=True)
class _Direction:
    """With the gates in ONNX's order."""

    x: Value
    """(batch, time, features)"""
    weights: Value
    recurrent: Value
    biases: tuple[Value, Value]
    memory: list[Value]
    lengths: Value | None
    reverse: bool


@computes("RNN LSTM GRU", direction=[*REVERSED], input_forget=[0])
def _recurrent(call: Call) -> tuple[Tensor, ...]:
    batch_first, (layer, _, usual) = bool(call["layout"]), CELLS[call.kind]
    x = call.value(0) if batch_first else transposed(call.value(0), [1, 0, 2])
    (batch, steps, _), hidden, reverses = x.shape, call[2].shape[2], REVERSED[call["direction"]]
    _require_fitting(call, x, len(reverses), hidden)
    lengths = None if is_constant(call[4]) and (call[4] == steps).all() else call.value(4)
    if lengths is not None:
        call.require((lengths >= 0) & (lengths <= steps), f"a sequence's length isn't from 0 to {steps}")
    names = (call["activations"] or usual * len(reverses))[: len(usual) * len(reverses)]
    activations, results = [*_activations(call, names)], []
    # The tuned cells' own gradient leaves out their memory.
    through_memory = lengths is not None or call.wants(2) or any(isinstance(call[place], Value) for place in (5, 6))
    tuned = names == usual * len(reverses) and call["clip"] is None and call[7] is None
    tuned &= (call.kind != "GRU" or bool(call["linear_before_reset"])) and not (
        call.walk.differentiated and through_memory
    )
    for side, reverse in enumerate(reverses):
        firsts = [call.value(place) for place in (5, 6)][: layer.CELL.MEMORIES]
        memory = [ops.zeros((batch, hidden)) if m is None else m[:, side] if batch_first else m[side] for m in firsts]
        first, second = ops.split(ops.zeros(2 * call[2].shape[1]) if call[3] is None else call.value(3)[side], 2)
        own = _Direction(x, call.value(1)[side], call.value(2)[side], (first, second), memory, lengths, reverse)
        if tuned:
            every, *lasts = _tuned(call, own)
        else:
            every, *lasts = _stepwise(call, own, activations[side * len(usual) :], side)
        if lengths is not None:
            every = ops.where(ops.arange(steps)[:, None] < lengths[:, None, None], every, 0)
            lasts = [ops.where(lengths[:, None] > 0, last, 0) for last in lasts]
        results.append([every, *lasts])
    every, *lasts = (ops.stack(sides, -2) for sides in zip(*results, strict=True))
    if batch_first:
        return every, *lasts
    return transposed(every, [1, 2, 0, 3]), *(transposed(last, [1, 0, 2]) for last in lasts)


def _require_fitting(call: Call, x: Value, sides: int, hidden: int) -> None:
    """The tuned cells trust their shapes."""
    (batch, _, features), rows = x.shape, len(CELLS[call.kind][1]) * hidden
    state = (batch, sides, hidden) if call["layout"] else (sides, batch, hidden)
    shapes = [(sides, rows, features), (sides, rows, hidden), (sides, 2 * rows), (batch,), state, state]
    for place, shape in enumerate(shapes, start=1):
        if call[place] is not None and call[place].shape != shape:
            raise ValueError(f"its input {place + 1} must be {shape_text(shape)}")


def _activations(call: Call, names: list[str]) -> Iterator[Activation]:
    settings = [iter(call[name] or ()) for name in ("activation_alpha", "activation_beta")]
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise RefusalError(f"with the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        given = [next(own, default) for own, default in zip(settings, defaults, strict=False)]
        yield lambda x, function=function, given=given: function(x, *given)  # type: ignore[misc]


def _tuned(call: Call, own: _Direction) -> list[Value]:
    layer, gates, _ = CELLS[call.kind]

    def ours(values: Value) -> Value:
        parts = ops.split(values.T, len(gates), -1)
        return ops.concatenate([parts[gate] for gate in np.argsort(gates)], -1)

    first, second = map(ours, own.biases)
    first, second = (first, second) if layer.CELL.TWO_BIASES else (first + second, ops.zeros_like(second))
    memory = ops.stack(own.memory)
    op, projected = Recur(layer.CELL, True, own.reverse), own.x @ ours(own.weights) + first
    every, last = recur(op, projected, ours(own.recurrent), second, memory, own.lengths)
    return [every, every[:, 0 if own.reverse else -1] if own.lengths is None else last[0], *[*last][1:]]


def _stepwise(call: Call, own: _Direction, activations: list[Activation], side: int) -> list[Value]:
    def apply(place: int, x: Value) -> Value:
        return activations[place](x if call["clip"] is None else ops.clip(x, -call["clip"], call["clip"]))

    projected, memory, outputs = own.x @ own.weights.T + own.biases[0], own.memory, []
    gates, steps = len(CELLS[call.kind][1]), range(own.x.shape[1])
    peepholes = [0.0] * 3 if call[7] is None else ops.split(call.value(7)[side], 3)
    for time in steps[::-1] if own.reverse else steps:
        new = ops.split(projected[:, time], gates, -1)
        old = ops.split(memory[0] @ own.recurrent.T + own.biases[1], gates, -1)
        if call.kind == "RNN":
            advanced = [apply(0, new[0] + old[0])]
        elif call.kind == "LSTM":
            entry, forget = (apply(0, new[gate] + old[gate] + memory[1] * peepholes[gate]) for gate in (0, 2))
            cell = forget * memory[1] + entry * apply(1, new[3] + old[3])
            advanced = [apply(0, new[1] + old[1] + cell * peepholes[1]) * activations[2](cell), cell]
        else:
            update, reset = (apply(0, new[gate] + old[gate]) for gate in (0, 1))
            weights, bias = (ops.split(values, 3)[2] for values in (own.recurrent, own.biases[1]))
            recalled = reset * old[2] if call["linear_before_reset"] else (reset * memory[0]) @ weights.T + bias
            advanced = [(1 - update) * apply(1, new[2] + recalled) + update * memory[0]]
        if own.lengths is not None:
            advanced = [ops.where(time < own.lengths[:, None], *pair) for pair in zip(advanced, memory, strict=True)]
        memory = advanced
        outputs.append(memory[0])
    return [ops.stack(outputs[::-1] if own.reverse else outputs, 1), *memory]
