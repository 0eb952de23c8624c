"""The ONNX nodes for sorts and running totals."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from veles_lite.onnx.writing.draft import Draft, Input, Term, stored_type, writes
from veles_lite.ops.cumulative import Accumulate
from veles_lite.ops.graph import Value
from veles_lite.ops.sorting import Sort


@writes(Sort)
def _sort(draft: Draft, node: Any, x: Value) -> Term:
    places = _places(draft, x, draft.node("Shape", draft.last(x), start=-1), descending=node.op.descending)
    return Term(
        places if node.op.gives_places else draft.node("GatherElements", draft.last(x), places, axis=-1), x.ndim
    )


@writes("top_k")
def _top_k(draft: Draft, node: Any, x: Value) -> Term:
    return Term(_places(draft, x, np.array([node.op.settings["k"]]), descending=True), x.ndim)


def _places(draft: Draft, x: Value, count: Input, *, descending: bool) -> str:
    """Runtimes give NaN no certain place, so it ties with infinity here."""
    keys = draft.last(x)
    if x.dtype.kind == "f":
        keys = draft.node("Where", draft.node("IsNaN", keys), draft.node("CastLike", np.inf, keys), keys)
    _, places = draft.node_with(2, "TopK", keys, count, largest=int(descending))
    return draft.node("Cast", places, to=TensorProto.INT32)


@writes(Accumulate)
def _accumulate(draft: Draft, node: Any, x: Value) -> Term:
    if node.op.kind == "sum":
        return draft.then(x, "CumSum", np.array(draft.term(x).axis(node.op.axis)))
    # CumProd is newer than most runtimes.
    own, axis = helper.np_dtype_to_tensor_dtype(stored_type(x.dtype)), node.op.axis
    before, factor, product, kept = names = [*map(draft.new_name, ("before", "factor", "product", "kept"))]
    steps = [helper.make_node("Mul", [before, factor], [product]), helper.make_node("Identity", [product], [kept])]
    ports = [helper.make_tensor_value_info(name, own, [None] * (x.ndim - 1)) for name in names]
    body = helper.make_graph(steps, draft.new_name("body"), ports[:2], ports[2:])
    line = draft.node("Shape", draft.node("Gather", draft.last(x), np.array(0), axis=axis))
    ones = draft.node("Cast", draft.node("Expand", 1.0, line), to=own)
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return Term(draft.node_with(2, "Scan", ones, draft.last(x), body=body, num_scan_inputs=1, **axes)[1], x.ndim)
