"""ONNX's backend interface, and its node suite."""

import random
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.backends import open_backend
from tests.onnx import node_cases
from tests.onnx.graphs import parsed
from veles_lite.models.imported import model_of
from veles_lite.onnx import backend
from veles_lite.onnx.refusals import UnsupportedError
from veles_lite.testing import assert_close

SWEEP = pytest.mark.sweep


def passing(label, names, excused=()):
    """A wrong answer raises."""
    device, cases = open_backend(label), node_cases.cases()
    return [name for name in names if {*node_cases.refusals(cases[name], device)} <= {*excused}]


def test_no_node_case_gets_a_wrong_answer_and_the_docs_count_them():
    cases = node_cases.cases()
    ours = [name for name, case in cases.items() if node_cases.has_our_types(case)]
    passed = passing("numpy", cases)
    counts = len({*passed} & {*ours}), len(ours), len(passed), len(cases)
    assert counts[0] > 0.9 * len(ours)
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
    if f"onnx {onnx.__version__.rpartition('.')[0]} " in page:  # other versions have other cases
        stated = re.findall(r"([\d,]+) of (?:the|all) ([\d,]+)", page)
        assert tuple(int(number.replace(",", "")) for pair in stated for number in pair) == counts


def test_the_node_cases_through_predict():
    """With all inputs but the first as constants, as in a real file."""
    taken = 0
    for name, case in node_cases.cases().items():
        if len(case.model.graph.node) == 1 and node_cases.has_our_types(case) and case.model.graph.input:
            (x, *others), (expected, *_) = map(node_cases.arrays, case.data_sets[0])
            proto = onnx.ModelProto.FromString(case.model.SerializeToString())
            for given, values in zip(proto.graph.input[1:], others, strict=True):
                proto.graph.initializer.append(numpy_helper.from_array(np.asarray(values), given.name))
            if "training" in name or not np.size(x) or not np.isfinite(x).all():
                continue
            with suppress(UnsupportedError):
                actual, taken = model_of(proto, open_backend("numpy"), 2).predict(x), taken + 1
                # Some cases are written down in four digits, and come with a tolerance for that.
                if actual.shape != expected.shape or not np.allclose(actual, expected, case.rtol, case.atol):
                    assert_close(actual, expected, name)
    assert taken > 1100


@pytest.mark.parametrize(
    ("label", "count"),
    [
        ("cpu", 20),
        pytest.param("cpu", None, marks=SWEEP),
        *(pytest.param(label, 100, marks=SWEEP) for label in ("opencl", "opencl-gpu", "cuda")),
    ],
)
def test_the_node_cases_on_devices(label, count):
    names = [name for name, case in sorted(node_cases.cases().items()) if node_cases.has_our_types(case)]
    names = random.Random(0).sample(names, count) if count else names
    excused = [node_cases.ONE_ROUNDING]  # devices round in other places
    assert passing(label, names, excused) == passing("numpy", names, excused)


def test_the_interface():
    model = parsed(
        "net (float[2] a, float[2] b) => (float[2] sum, bool[2] less) { sum = Add (a, b) less = Less (a, b) }"
    )
    a, b = np.float32([1, 5]), np.float32([2, 3])
    outputs = backend.run_model(model, {"b": b, "a": a}, "numpy")
    assert (outputs["sum"].tolist(), outputs[1].tolist()) == ([3, 8], [True, False])
    assert backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [a, b], "numpy")[0].tolist() == [-1, 2]
    assert backend.is_compatible(model)
    assert not backend.is_compatible(parsed("net (float[2, 2] x) => (float y) { y = Unique (x) }"))
    assert backend.supports_device("numpy")
    assert not backend.supports_device("abacus")


def test_halves_are_computed_in_float32_and_rounded_once():
    model = parsed("net (float16[2] a, float16[2] b) => (float16[2] y) { sum = Add (a, b)  y = Sub (sum, a) }")
    (y,) = backend.run_model(model, [np.float16([2048, 4096]), np.float16([1, 0.5])], "numpy")
    assert (y.dtype, y.tolist()) == (np.float16, [1, 0.5])
    assert model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
