"""Small graphs, written in ONNX's text format, and onnxruntime's results for them."""

import onnxruntime
from onnx import numpy_helper, parser


def parsed(text, opset=20, **constants):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "ai.onnx.ml": 3]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in constants.items())
    return model


def by_onnxruntime(model, inputs):
    """`model` is a path or a ModelProto. Its outputs come by name."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(getattr(model, "SerializeToString", model.__str__)(), options)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))
