"""A node that is written in operations, as a layer.

Its function gets each operand as (batch, ...), where ... is one sample's share of the ONNX tensor. So it serves any
batch, whatever size and place the file gives that.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from veles_lite import ops
from veles_lite.array import Shape, Values
from veles_lite.onnx.reading.builder import Builder, Flow, Node
from veles_lite.onnx.reading.views import MixingError, View, require_one_batch
from veles_lite.ops.graph import DType
from veles_lite.ops.leaves import value_type
from veles_lite.units.layers.layer import Layer

Function = Callable[..., ops.Value]
Operand = Flow | Values


class Operator(Layer):
    """`operands` are constants, or else the shape and the type in which it takes its next input."""

    def __init__(self, function: Function, operands: Sequence[Values | tuple[Shape, DType]]) -> None:
        super().__init__()
        self.function, self.operands = function, operands
        self.input_names += [f"input{n + 1}" for n in range(1, sum(isinstance(one, tuple) for one in operands))]
        self.demand(*self.input_names)

    def forward(self, *inputs: ops.Value) -> ops.Value:
        batch, waiting = inputs[0].shape[0], iter(inputs)
        values = (
            next(waiting).reshape(batch, *one[0]).astype(one[1]) if isinstance(one, tuple) else _constant(one)
            for one in self.operands
        )
        y = self.function(*values)
        return y if y.ndim > 1 else y[:, None]


def operands_of(node: Node) -> list[Operand]:
    return [v if isinstance(v, np.ndarray) else node.flow(at, whole=True) for at, v in enumerate(node.inputs)]


def traced(builder: Builder, function: Function, operands: Sequence[Operand], *axes: int, moves: bool = False) -> Flow:
    """The operands' axes line up from the last, and the result has as many. `function` also gets these `axes`.

    Unless it `moves` values between axes, it takes them in the order that they lie in memory.
    """
    rank = max(len(operand.shape) for operand in operands)
    whole = [_of_rank(operand, rank) for operand in operands]
    flows = [operand for operand in whole if isinstance(operand, Flow)]
    require_one_batch([flow.view for flow in flows])
    like = max((flow.view for flow in flows), key=lambda view: math.prod(view.shape))
    order = [*range(rank)] if moves else like.memory_order
    places = [1 + order.index(axis) for axis in like.within_samples(*axes)]
    given = [
        (tuple(one.view.sizes[axis] for axis in order), one.dtype)
        if isinstance(one, Flow)
        else _of_one_sample(one, like).transpose(order)
        for one in whole
    ]
    layer = Operator(lambda *values: function(*values, *places), given)
    builder.add(layer, *(builder.lay(flow, order, lambda _: True) for flow in flows))
    sizes = [layer.output.shape[1 + order.index(axis)] for axis in range(rank)]
    return Flow(layer, like.laid_out(order, sizes), value_type(layer.output.dtype))


def without(flow: Flow, axes: Sequence[int]) -> Flow:
    """Those axes have the size 1."""
    gone = flow.view.within_samples(*axes)
    return replace(flow, view=View(tuple(runs for axis, runs in enumerate(flow.view.axes) if axis not in gone)))


def _constant(values: Values) -> ops.Value:
    """A single number is compiled in."""
    shape = (1, *values.shape)
    return ops.broadcast_to(values.reshape(()), shape) if values.size == 1 else ops.asarray(values.reshape(shape))


def _of_rank(operand: Operand, rank: int) -> Operand:
    if isinstance(operand, Flow):
        return replace(operand, view=View(((),) * (rank - len(operand.shape)) + operand.view.axes))
    return operand.reshape((1,) * (rank - operand.ndim) + operand.shape)


def _of_one_sample(constant: Values, like: View) -> Values:
    """An exporter may have repeated it for each sample."""
    if (axis := like.batch_axis) is None or constant.shape[axis] == 1:
        return constant
    if constant.shape[axis] != like.shape[axis]:
        raise MixingError
    runs, before, after = like.axes[axis], constant.shape[:axis], constant.shape[axis + 1 :]
    values = constant.reshape(*before, *(run.size for run in runs), *after)
    first = values.take([0], axis + [run.stride for run in runs].index(0))
    if not np.array_equal(values, np.broadcast_to(first, values.shape), equal_nan=True):
        raise MixingError
    return first.reshape(*before, -1, *after)
