"""Small graphs that are easy to get wrong, through both predict and run."""

import numpy as np
import pytest

from tests.onnx.graphs import by_onnxruntime, model_from, normal, parsed
from veles_lite import VelesError
from veles_lite.models.ensemble import Ensemble
from veles_lite.testing import assert_close

IMAGE = np.arange(25, dtype=np.float32).reshape(1, 1, 5, 5) + 0.7
CUT = {"starts": np.array([1]), "ends": np.array([3]), "axes": np.array([2]), "two": np.array(2)}
POOL = '<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID", ceil_mode = 1>'
BACKWARDS = {"starts": np.array([-9]), "ends": np.array([-99]), "axes": np.array([3]), "steps": np.array([-1])}


def text(body, x, kind="float"):
    shape = ", ".join(["N", *map(str, x.shape[1:])])
    return f"net ({kind}[{shape}] x) => ({kind}[{', '.join('?' * x.ndim)}] y) {{ {body} }}"


@pytest.mark.parametrize(
    ("body", "x", "constants"),
    [
        ("i = Cast <to = 7> (x)  j = Slice (i, starts, ends, axes)  y = Cast <to = 1> (j)", IMAGE, CUT),
        ("j = Slice (x, starts, ends, axes)  y = Div (j, two)", IMAGE.astype(np.int64), CUT),
        ("y = Slice (x, starts, ends, axes, steps)", IMAGE, BACKWARDS),
        (f"y = MaxPool {POOL} (x)", IMAGE, {}),
        (f"y = AveragePool {POOL} (x)", IMAGE, {}),
    ],
)
def test_both_give_what_onnxruntime_does(body, x, constants):
    graph = text(body, x, "float" if x.dtype.kind == "f" else "int64")
    model, expected = model_from(graph, **constants), by_onnxruntime(parsed(graph, **constants), {"x": x})["y"]
    assert_close(model.predict(x), expected)
    assert_close(model.run({"x": x})["y"], expected)


def test_an_old_prelu_has_a_slope_for_each_channel():
    x, slopes = -abs(normal(1, 2, 2, 2)), np.float32([0.1, 0.5])
    assert_close(model_from(text("y = PRelu (x, slopes)", x), 6, slopes=slopes).predict(x), x * slopes[:, None, None])


@pytest.mark.parametrize(
    ("body", "message"),
    [("y = Gather <axis = 1> (x, given)", "out of the range"), ("z, y = Split <axis = 1> (x, given)", "don't make up")],
)
def test_constants_that_dont_fit(body, message):
    with pytest.raises(VelesError, match=message):
        model_from(text(body, x := normal(1, 4)), given=np.array([1, 6])).predict(x)


@pytest.mark.parametrize("ending", ["Dropout (p)", "Flatten (p)", "Cast <to = 1> (p)"])
def test_a_softmax_is_not_applied_twice(ending):
    x = np.float32([[5, 1, 0], [0, 1, 5]])
    model = model_from(text(f"z = Relu (x)  p = Softmax (z)  y = {ending}", x).replace("?, ?", "N, 3"))
    expected = np.log(1 + np.exp(-4) + np.exp(-5))
    for own in (model, Ensemble([("one", model), ("two", model)])):
        assert_close(own.evaluate((x, np.array([0, 2]))).loss, expected)
