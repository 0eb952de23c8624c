"""Files in 16 bits, and any file in a lower precision."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn

from tests.onnx.graphs import model_from
from veles_lite import BadFormatError
from veles_lite.testing import assert_close
from veles_lite.units import load_model

X = np.random.default_rng(0).standard_normal((3, 16, 6, 6), np.float32)


class Gated(nn.Module):
    def forward(self, x):
        return x * torch.cumsum(x.float(), 1).to(x.dtype).cos()


def exported(path, middle, dtype):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(16, 20, 3, padding=1), middle(), nn.Flatten(), nn.Linear(720, 5)).to(dtype).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(net, (torch.zeros(X.shape, dtype=dtype),), path, input_names=["x"], dynamo=False)
    return net.float()(torch.tensor(X)).detach().numpy()


@pytest.mark.parametrize("middle", [nn.ReLU, Gated])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_file_in_16_bits_is_computed_in_float32(dtype, middle, tmp_path):
    expected = exported(tmp_path / "net.onnx", middle, dtype)
    model = load_model(tmp_path / "net.onnx", "numpy")
    assert_close(model.predict(X), expected)
    assert_close(*model.run({"x": X.astype(np.float16)}).values(), expected, tolerance=2e-3)


@pytest.mark.parametrize("middle", [nn.ReLU, Gated])
def test_lower_precisions_reach_predict_and_run(middle, tmp_path):
    expected = exported(tmp_path / "net.onnx", middle, torch.float32)
    for precision in ("bfloat16", "int8"):
        model = load_model(tmp_path / "net.onnx", "cpu", precision=precision)
        for y in (model.predict(X), *model.run({"x": X}).values()):
            assert assert_close(y, expected, tolerance=0.05) > 1e-4


def test_a_model_in_int8_refuses_to_hand_out_its_weights(tmp_path):
    exported(tmp_path / "net.onnx", nn.ReLU, torch.float32)
    model = load_model(tmp_path / "net.onnx", "numpy", precision="int8")
    for ask in (lambda: model.export(tmp_path / "again.onnx"), model.network, lambda: model.network("x")):
        with pytest.raises(BadFormatError, match="Load it again in float32"):
            ask()
    assert not (tmp_path / "again.onnx").exists()


def test_int8_leaves_integer_products_and_masks_alone():
    rng = np.random.default_rng(0)
    weights, mask = rng.integers(-99, 99, (32, 5), np.int8), np.triu(np.full((20, 20), -np.inf, np.float32), 1)
    text = """net (uint8[N, 32] x, int64[N] i) => (int32[N, 5] y, float[N, 20] z) {
        y = MatMulInteger (x, weights)  z = Gather (mask, i)
    }"""
    model = model_from(text, device="cpu", weights=weights, mask=mask).in_precision("int8")
    results = model.run({"x": (x := rng.integers(200, size=(3, 32), dtype=np.uint8)), "i": np.array([0, 7, 19])})
    assert np.array_equal(results["y"], x.astype(int) @ weights)
    assert np.array_equal(results["z"], mask[[0, 7, 19]])
