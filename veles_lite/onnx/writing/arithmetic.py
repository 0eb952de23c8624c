"""The ONNX nodes for elementwise operations, reductions, products and norms."""

from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from veles_lite.array import Values
from veles_lite.onnx.gates import CELLS
from veles_lite.onnx.writing.draft import Draft, Term, UnwritableError, stored_type, writes
from veles_lite.onnx.writing.formulas import FORMULAS, Terms
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import BOOL, Value
from veles_lite.ops.leaves import number_of
from veles_lite.ops.normalization import LayerNorm, LocalResponse, Softmax
from veles_lite.ops.norms import SumOfSquares
from veles_lite.ops.products import MatMul
from veles_lite.ops.reductions import Reduce
from veles_lite.ops.views import Broadcast, unviewed, with_shape

_ALIKE = "abs add ceil cos equal erf exp floor greater less log round sigmoid sign sin softplus sqrt tanh where"
_ALIKE += " tan asin acos atan sinh cosh asinh acosh atanh"
_SAME = {name: name.title() for name in _ALIKE.split()}
_SAME |= {"subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "power": "Pow", "maximum": "Max"}
_SAME |= {"minimum": "Min", "less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual", "invert": "BitwiseNot"}
_SAME |= {"bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"}
_ON_BOOLS = {"bitwise_and": "And", "multiply": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


def unbroadcast(inputs: tuple[Value, ...]) -> list[Value]:
    """ONNX broadcasts by itself, as long as one operand has the whole shape."""
    if all(isinstance(value.node.op, Broadcast) for value in inputs):
        return [inputs[0], *(value.node.inputs[0] for value in inputs[1:])]
    return [value.node.inputs[0] if isinstance(value.node.op, Broadcast) else value for value in inputs]


@writes(Elementwise)
def _elementwise(draft: Draft, node: Any, *operands: Value) -> Term:
    (result,), name = node.outputs, node.op.name
    if name == "maximum" and _is_zero(draft, operands[1]) and result.dtype.kind == "f":
        return draft.then(operands[0], "Relu")
    first = any(draft.term(x).channels_first for x in operands if x not in draft.fixed and x.ndim == result.ndim)
    names = [_aligned(draft, x, result.ndim) if first and x.ndim else draft.last(x) for x in operands]
    code = _composed(draft, name, names, operands[-1], result) or (name in _SAME and draft.node(_SAME[name], *names))
    if not code:
        raise UnwritableError(node, "random values" if name.endswith("_bits") else "")
    if stored_type(result.dtype) != result.dtype:
        bounds = np.iinfo(result.dtype)
        shift, ones = np.int32(-bounds.min), np.int32(bounds.max - bounds.min)
        code = draft.node("Sub", draft.node("BitwiseAnd", draft.node("Add", code, shift), ones), shift)
    return Term(code, result.ndim, first)


def _is_zero(draft: Draft, x: Value) -> bool:
    return number_of(x) == 0 and unviewed(x) in draft.fixed


def _composed(draft: Draft, name: str, names: list[str], given: Value, result: Value) -> str | None:
    node = draft.node
    if name.startswith("to_"):
        return node("Cast", *names, to=helper.np_dtype_to_tensor_dtype(stored_type(result.dtype)))
    if name == "not_equal":
        return node("Not", node("Equal", *names))
    if name == "where" and given.dtype == BOOL:
        return node("Or", node("And", names[0], names[1]), node("And", node("Not", names[0]), names[2]))
    if given.dtype == BOOL and name in _ON_BOOLS:
        return node(_ON_BOOLS[name], *names)
    if name in ("expm1", "log1p"):
        return node("Sub", node("Exp", *names), 1) if name == "expm1" else node("Log", node("Add", *names, 1))
    if name in FORMULAS:
        return FORMULAS[name](Terms(draft, given.dtype), *names)
    if name == "fmod":
        return node("Mod", *names, fmod=1)
    if name == "floor_divide":
        whole = stored_type(result.dtype).type
        nothing = node("Equal", names[1], whole(0))
        divisor = node("Where", nothing, whole(1), names[1])
        quotient = node("Div", node("Sub", names[0], node("Mod", names[0], divisor)), divisor)
        return node("Where", nothing, whole(0), quotient)
    return None


def _aligned(draft: Draft, x: Value, rank: int) -> str:
    """With the channels first, after it got the axes that broadcasting would give it."""
    if x.ndim == rank:
        return draft.first(x)
    whole = with_shape(x, (1,) * (rank - x.ndim) + x.shape)
    if x in draft.fixed:
        draft.fixed.add(whole)
    else:
        draft.terms[whole] = Term(draft.node("Unsqueeze", draft.last(x), np.arange(rank - x.ndim)), rank)
    return draft.first(whole)


@writes("gelu", "leaky_relu", "elu")
def _activation(draft: Draft, node: Any, x: Value) -> Term:
    return draft.then(x, node.op.name.title().replace("_", ""), **node.op.settings)


@writes("clip")
def _clip(draft: Draft, node: Any, x: Value) -> Term:
    return draft.then(x, "Clip", node.op.settings["low"], node.op.settings["high"])


@writes("softmax", Softmax)
def _softmax(draft: Draft, node: Any, x: Value) -> Term:
    settings = {"log": node.op.log, "axis": x.ndim - 1} if isinstance(node.op, Softmax) else node.op.settings
    return draft.then(x, "LogSoftmax" if settings["log"] else "Softmax", axis=draft.term(x).axis(settings["axis"]))


@writes(Reduce, "mean")
def _reduce(draft: Draft, node: Any, x: Value) -> Term:
    kind, axes = (node.op.kind, node.op.axes) if isinstance(node.op, Reduce) else ("mean", node.op.settings["axes"])
    theirs = np.array([draft.term(x).axis(axis) for axis in axes], np.int64)
    return draft.then(x, f"Reduce{kind.title()}", theirs) if axes else draft.term(x)


@writes(SumOfSquares)
def _sum_of_squares(draft: Draft, node: Any, *values: Value) -> Term:
    return Term(draft.node("Sum", *(draft.node("ReduceSumSquare", draft.term(x).name, keepdims=0) for x in values)), 0)


@writes(MatMul)
def _matmul(draft: Draft, node: Any, a: Value, b: Value) -> Term:
    return Term(draft.node("MatMul", draft.last(a), draft.last(b)), a.ndim)


@writes("dense")
def _dense(draft: Draft, node: Any, x: Value, *state: Value) -> Term:
    weights, *bias = map(draft.known, state)
    if x.ndim == 3:
        product = draft.node("MatMul", draft.last(x), weights)
        return Term(draft.node("Add", product, *bias) if bias else product, 3)
    if (term := draft.term(x)).channels_first:
        weights = np.moveaxis(weights.reshape(*x.shape[1:], -1), -2, 0).reshape(weights.shape)
    return Term(draft.node("Gemm", draft.node("Flatten", term.name) if x.ndim > 2 else term.name, weights, *bias), 2)


@writes("batch_norm")
def _batch_norm(draft: Draft, node: Any, x: Value, *state: Value) -> Term:
    settings = {"epsilon": node.op.settings["epsilon"], "momentum": 1.0 - node.op.settings["momentum"]}
    return Term(
        draft.node("BatchNormalization", draft.first(x), *map(draft.known, state), **settings), x.ndim, x.ndim > 2
    )


@writes(LayerNorm)
def _layer_norm(draft: Draft, node: Any, *operands: Value) -> Term:
    return Term(draft.node("LayerNormalization", *map(draft.last, operands), epsilon=node.op.epsilon), operands[0].ndim)


@writes(LocalResponse)
def _local_response(draft: Draft, node: Any, x: Value) -> Term:
    norm = node.op
    if x.ndim == 4 and norm.size % 2 and norm.alpha and norm.beta:  # all that runtimes take
        settings = {"size": norm.size, "alpha": norm.alpha, "beta": norm.beta, "bias": norm.k}
        return Term(draft.node("LRN", draft.first(x), **settings), 4, True)
    name, channels = draft.last(x), np.arange(x.shape[-1])
    distances = np.subtract.outer(channels, channels)
    band = ((distances >= -norm.reach[0]) & (distances <= norm.reach[1])) * norm.alpha / norm.size
    bases = draft.node("Add", draft.node("MatMul", draft.node("Mul", name, name), band), norm.k)
    return Term(draft.node("Mul", name, draft.node("Pow", bases, -norm.beta)), x.ndim)


@writes("recurrent")
def _recurrent(draft: Draft, node: Any, x: Value, *state: Value) -> Term:
    op = node.op.settings["op"]
    kind, gates = next((kind, gates) for kind, (ours, gates, _) in CELLS.items() if op.cell is ours.CELL)

    def theirs(values: Values) -> Values:
        return values.T.reshape(len(gates), -1)[gates].reshape(1, *values.T.shape)

    weights, recurrent, bias, *second = (theirs(draft.known(value)) for value in state)
    settings = {"hidden_size": recurrent.shape[2], "direction": "reverse" if op.reverse else "forward"}
    settings |= {"linear_before_reset": 1} if second else {}
    steps = draft.node("Transpose", (term := draft.term(x)).name, perm=[2, 0, 1] if term.channels_first else [1, 0, 2])
    biases = np.hstack([bias, *(second or [0 * bias])])
    every, last = draft.node_with(2, kind, steps, weights, recurrent, biases, **settings)
    if not op.all_steps:
        return Term(draft.node("Squeeze", last, np.array([0])), 2)
    return Term(draft.node("Transpose", draft.node("Squeeze", every, np.array([1])), perm=[1, 0, 2]), 3)


@writes("attention")
def _attention(draft: Draft, node: Any, q: Value, k: Value, v: Value, *mask: Value) -> Term:
    """Spelt out, since the operator of that name is newer than most runtimes."""
    op, make = node.op.settings["op"], draft.node
    if op.dropout:
        raise UnwritableError(node, "random values")
    keys = make("Transpose", draft.last(k), perm=[0, 1, 3, 2])
    scores = make("Mul", make("MatMul", draft.last(q), keys), op.scale)
    scores = make("Add", scores, draft.last(mask[0])) if mask else scores
    if op.causal:
        hidden = numpy_helper.from_array(np.array([-np.inf], draft.floats))
        square = make("ConstantOfShape", make("Shape", scores, start=2), value=hidden)
        scores = make("Add", scores, make("Trilu", square, np.array(1)))
    weights = make("Softmax", scores, axis=-1)
    if mask:
        weights = make("Where", make("Equal", make("ReduceMax", scores, np.array([-1])), -np.inf), 0.0, weights)
    return Term(make("MatMul", weights, draft.last(v)), 4)
