"""RNN, LSTM and GRU."""

import numpy as np

from veles_lite.array import Values
from veles_lite.onnx.gates import CELLS, REVERSED
from veles_lite.onnx.reading.builder import Builder, DataTensor, Node, reads
from veles_lite.onnx.reading.views import BatchAxisError, View
from veles_lite.onnx.refusals import RefusalError
from veles_lite.units.layers.joins import ConcatJoin
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.resampling import Crop


@reads("RNN LSTM GRU", "hidden_size activations layout linear_before_reset", direction=[*REVERSED], input_forget=[0])
def _recurrent(builder: Builder, node: Node) -> tuple[DataTensor | RefusalError, ...]:
    x, (kind, gates, _) = node.tensor(), CELLS[node.kind]
    batch, time = (0, 1) if node.attributes.get("layout") else (1, 0)
    if x.view.batch_axis not in (batch, None) or x.view.sizes[batch] > 1:
        raise BatchAxisError
    directions, steps = REVERSED[node.attributes.get("direction", "forward")], x.shape[time]
    _require_plain(node, steps, len(directions))
    weights, recurrent = node.given(1, "weights"), node.given(2, "weights")
    biases = node.given(3, "a bias", np.zeros((len(weights), 2 * weights.shape[1]))).reshape(len(weights), 2, -1)
    source, outputs = builder.materialize(x, [batch, time, 2], (steps, x.shape[2])), recurrent.shape[2]

    def ours(values: Values) -> Values:
        return values.reshape(len(gates), -1)[np.argsort(gates)].reshape(values.shape).T

    def joined(layers: list[Layer], view: View, sizes: list[int]) -> DataTensor:
        layer = builder.add(ConcatJoin(), *layers) if layers[1:] else layers[0]
        return DataTensor(layer, view.laid_out(range(len(sizes)), sizes))

    layers, lasts = [], []
    for side, reverse in enumerate(directions):
        first, second = map(ours, biases[side])
        bias = {"bias": first, "recurrent_bias": second} if kind.CELL.TWO_BIASES else {"bias": first + second}
        matrices = {"weights": ours(weights[side]), "recurrent_weights": ours(recurrent[side])}
        layers.append(builder.add(kind(outputs, reverse=reverse), source, **matrices, **bias))
        lasts.append(builder.add(Crop((0, steps - 1) if reverse else (steps - 1, 0)), layers[-1]))
    samples = x.view.axes[batch]
    every = joined(layers, View((samples, (), (), ())), [1, steps, len(layers), outputs])
    last = joined(lasts, View((samples, (), ())), [1, len(layers), outputs])
    if time == 0:
        every = DataTensor(every.source, every.view.transposed([1, 2, 0, 3]))
        last = DataTensor(last.source, last.view.transposed([1, 0, 2]))
    return every, last, RefusalError("with its cell as an output")


def _require_plain(node: Node, steps: int, directions: int) -> None:
    problems = {
        "other activations": node.attributes.get("activations") not in (None, CELLS[node.kind][2] * directions),
        "linear_before_reset=0": node.kind == "GRU" and not node.attributes.get("linear_before_reset"),
        "sequence_lens": np.any(node.given(4, "sequence_lens", steps) != steps),
        "a first state that isn't zero": any(np.any(node.given(place, "a first state", 0)) for place in (5, 6)),
        "peepholes": np.any(node.given(7, "peepholes", 0)),
    }
    if found := [name for name, present in problems.items() if present]:
        raise RefusalError(f"with {' and '.join(found)}")
