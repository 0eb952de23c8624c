"""What `predict` writes for odd ONNX files."""

import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from tests.onnx.graphs import parsed
from veles_lite.cli.app import app


def predict(*arguments):
    return CliRunner().invoke(app, ["predict", "model.onnx", *arguments, "--device", "numpy"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_classes_that_share_a_name_stay_apart():
    model = parsed("net (float[N, 3] x) => (float[N, 3] y) { z = Relu (x)  y = Softmax (z) }")
    onnx.helper.set_model_props(model, {"classes": json.dumps(["crane", "stork", "crane"])})
    onnx.save(model, "model.onnx")
    np.save("x.npy", np.float32([[5, 1, 0]]))
    answer = json.loads(predict("x.npy", "--format", "jsonl").stdout)
    assert (answer["prediction"], [*answer["probabilities"]]) == ("crane (0)", ["crane (0)", "stork", "crane (2)"])


@pytest.mark.parametrize("out", ["y.npy", "y.csv"])
def test_results_of_several_shapes_make_no_array_or_table(out, tmp_path):
    onnx.save(parsed("net (float[N, T] x) => (float[N, T] y) { y = Relu (x) }"), "model.onnx")
    for width in (2, 3):
        np.save(f"{width}.npy", np.ones((2, width), np.float32))
    result = predict("2.npy", "3.npy", "--out", out)
    assert result.exit_code == 1
    assert "gives 3 values, but those before it gave 2" in " ".join(result.stderr.split())
    assert not [*tmp_path.glob("*y.*")]
