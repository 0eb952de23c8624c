"""GroupNorm and RMSNorm on each kind of input, in a snapshot and in an ONNX file."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch.nn import functional

from veles_lite import units as u
from veles_lite.testing import assert_close

NORMS = {
    "group": (lambda: u.GroupNorm(2), lambda x: functional.group_norm(x.movedim(-1, 1), 2).movedim(1, -1)),
    "rms": (u.RMSNorm, lambda x: functional.rms_norm(x, (6,), eps=1e-6)),
}


def drawn(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", NORMS)
def test_each_sequence_gives_what_pytorch_gives_for_it_alone(device, name):
    (make, theirs), x = NORMS[name], u.Sequences(drawn(3, 5, 6), [5, 1, 3])
    for given, y in zip(x, u.Sequences(make()(x, device), x.lengths), strict=True):
        assert_close(y, theirs(torch.tensor(given[None]))[0])


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("shape", [(4, 6), (4, 5, 6), (4, 3, 2, 6)], ids=["vectors", "steps", "images"])
def test_its_files_give_pytorchs_results(tmp_path, name, shape):
    (make, theirs), x = NORMS[name], drawn(*shape)
    training, expected = u.Training(u.Dataset(x, x), [make()], u.MeanSquaredError()), theirs(torch.tensor(x))
    training.initialize("numpy")
    training.save(tmp_path / "norm.safetensors")
    model = u.load_model(tmp_path / "norm.safetensors", "numpy")
    model.export(tmp_path / "norm.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "norm.onnx")
    assert_close(model.predict(x), expected)
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected)
