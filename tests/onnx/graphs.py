"""Small graphs, written in ONNX's text format, and onnxruntime's results for them."""

from collections import Counter

import numpy as np
import onnxruntime
from onnx import numpy_helper, parser

from veles_lite.models.imported import model_of
from veles_lite.selection import as_device
from veles_lite.testing import assert_close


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


def model_from(text, opset=20, device="numpy", batch_size=4, **constants):
    return model_of(parsed(text, opset, **constants), as_device(device), batch_size)


def check_against_onnxruntime(model, source, inputs):
    ours, theirs = model.run(inputs), by_onnxruntime(source, inputs)
    assert [*ours] == [*theirs]
    for name, expected in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            assert_close(ours[name], expected, name)
        else:
            np.testing.assert_array_equal(ours[name], expected)


def operations_of(model):
    """Those that its latest program computes, counted by their class, or by their name if they are elementwise."""
    groups = next(iter(model.session.function.programs)).executable.groups
    nodes = {node for group in groups for node in group.nodes}
    return Counter(getattr(node.op, "name", type(node.op).__name__) for node in nodes)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
