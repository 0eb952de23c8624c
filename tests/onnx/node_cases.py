"""ONNX's node suite, unchanged, through its backend interface. As a script it prints the counts for the docs:

python -m tests.onnx.node_cases [DEVICE]
"""

import sys
import warnings
from collections import Counter
from functools import cache

import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from veles_lite import BadFormatError, open_device
from veles_lite.onnx import backend
from veles_lite.onnx.refusals import UnsupportedError
from veles_lite.onnx.running.tensors import TYPES
from veles_lite.testing import assert_close

OUR_TYPES = {*map(onnx.helper.np_dtype_to_tensor_dtype, TYPES)}
ONE_ROUNDING = "DFT, whose zeros the suite holds to less than one rounding of float32"


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def has_our_types(case):
    graph = case.model.graph
    return {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)} <= OUR_TYPES


def arrays(given):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in given]


def refusals(case, device):
    """Why it is refused, or nothing if all its outputs are right by the suite's own check. A wrong one raises."""
    try:
        prepared = backend.prepare(case.model, device)
        for data in case.data_sets:
            inputs, expected = map(arrays, data)
            try:
                Runner.assert_similar_outputs(expected, outputs := prepared.run(inputs), case.rtol, case.atol)
            except AssertionError:
                if not case.name.startswith("test_dft"):
                    raise
                assert_close(outputs[0], expected[0], tolerance=1e-7)
                return [ONE_ROUNDING]
    except UnsupportedError as error:
        return error.reasons
    except BadFormatError as error:
        if "out of the range of" not in str(error):
            raise
        return ["values beyond 32 bits"]
    return []


if __name__ == "__main__":
    device = open_device(sys.argv[1] if sys.argv[1:] else "numpy")
    outcomes = {name: refusals(case, device) for name, case in cases().items()}
    ours = [reasons for name, reasons in outcomes.items() if has_our_types(cases()[name])]
    print(f"onnx {onnx.__version__}: {[*outcomes.values()].count([])} of {len(outcomes)} pass.")
    print(f"Of the {len(ours)} that have our types, {ours.count([])} pass. The others are refused:")
    for reason, count in sorted(Counter(reasons[0] for reasons in ours if reasons).items()):
        print(f"{count:4} {reason}")
