"""ONNX's own cases for the operators that we import. Run as a script, it prints the counts for the docs."""

import warnings
from collections import Counter
from functools import cache

import numpy as np
import onnx
from onnx import numpy_helper

from veles_lite import open_device
from veles_lite.models.imported import model_of
from veles_lite.onnx.reading.builder import LAYERS, OPERATIONS
from veles_lite.onnx.reading.graph import UnsupportedError
from veles_lite.testing import assert_close

OPERATORS = LAYERS | OPERATIONS
WINDOWED = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "MaxUnpool")


@cache
def cases():
    """Those of one node on finite float32 tensors, without windows in three dimensions."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        found = collect_testcases()
    chosen = {}
    for case in found:
        nodes, x = case.model.graph.node, (case.data_sets[0][0] or [None])[0]
        plain = (
            len(nodes) == 1 and nodes[0].op_type in OPERATORS and isinstance(x, np.ndarray) and x.dtype == np.float32
        )
        if plain and x.size and np.isfinite(x).all() and not (nodes[0].op_type in WINDOWED and x.ndim > 4):
            chosen[case.name] = case
    return chosen


def attempt(case, device):
    """None if its first output is right, or else why it is refused. All inputs but the first become constants."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    (x, *others), (expected, *_) = case.data_sets[0]
    for given, values in zip(model.graph.input[1:], others, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), given.name))
    try:
        imported = model_of(model, device, batch_size=2)
    except UnsupportedError as error:
        return "; ".join(error.reasons)
    actual = imported.predict(x)
    # Some cases are written down in four digits, and come with a tolerance for that.
    if actual.shape != expected.shape or not np.allclose(actual, expected, case.rtol, case.atol):
        assert_close(actual, expected, case.name)
    return None


if __name__ == "__main__":
    outcomes = Counter(attempt(case, open_device("numpy")) for case in cases().values())
    print(f"onnx {onnx.__version__}: {outcomes.pop(None)} of {len(cases())} pass. Refused:")
    for reason, count in sorted(outcomes.items()):
        print(f"{count:3} {reason}")
