"""Constants that an operator we lack makes. They depend on no input's values, so ONNX's reference computes them."""

from collections.abc import Sequence

import numpy as np
from onnx import helper, numpy_helper, shape_inference

from veles_lite.array import Values
from veles_lite.onnx.file import Node
from veles_lite.onnx.refusals import LONGEST_TABLE, RefusalError, require_room

# Shape inference can't tell their sizes, which are within those of their inputs.
_SELECTING = ("Unique", "NonMaxSuppression")


def by_the_reference(node: Node, inputs: Sequence[Values | None], room: int) -> tuple[Values, ...]:
    from onnx.reference import ReferenceEvaluator  # which takes long to import

    feeds = {name: values for name, values in zip(node.inputs, inputs, strict=True) if values is not None}
    for values in feeds.values():
        require_room(values.shape, LONGEST_TABLE)
    # Given a bare node, the evaluator would take the operator's newest version.
    made = [helper.make_empty_tensor_value_info(name) for name in node.outputs if name]
    constants = [numpy_helper.from_array(values, name) for name, values in feeds.items()]
    graph = helper.make_graph([node.proto], "constants", [], made, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.opset)])
    try:
        for output in shape_inference.infer_shapes(model).graph.output if node.kind not in _SELECTING else ():
            tensor = output.type.tensor_type
            if not tensor.HasField("shape") or not all(axis.HasField("dim_value") for axis in tensor.shape.dim):
                raise RefusalError("on constants, with a result of unknown size")
            require_room([axis.dim_value for axis in tensor.shape.dim], min(room, LONGEST_TABLE))
        results = iter(ReferenceEvaluator(model).run(None, {}))
    except RefusalError:
        raise
    except Exception as error:  # it raises every kind
        raise RefusalError(f"on constants ({type(error).__name__})") from None
    return tuple(np.asarray(next(results) if name else 0) for name in node.outputs)
