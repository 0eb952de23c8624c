"""Embeddings, gradients, and images that are no files."""

import io

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.torch_twin import Twin, from_torch, to_torch
from veles_lite import VelesError
from veles_lite import units as u
from veles_lite.testing import assert_close

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(20, 6, 6, 3), dtype=np.uint8)


def trained(device):
    layers = [u.Conv(4), u.BatchNorm(), u.Tanh(), u.AvgPooling(2), u.FullyConnected(5), u.Tanh(), u.FullyConnected(3)]
    data = u.Dataset((PIXELS, np.arange(20) % 3), normalize=True)
    (training := u.Training(data, layers, u.SoftmaxCrossEntropy(), epochs=1, batch_size=8)).fit(device)
    return training


def test_outputs_and_gradients_of_layers_against_pytorch(device):
    training, classes = trained(device), np.arange(20) % 2
    model, twin = training.as_model(), Twin(training.layers).eval()
    values = [to_torch(model.preprocessing.inputs.apply(PIXELS / np.float32(255))).float().requires_grad_()]
    for step in twin.steps:
        values.append(step(values[-1]))
    gradients = torch.autograd.grad(values[-1][range(20), classes].sum(), values)
    assert_close(model.gradient(PIXELS, classes), from_torch(gradients[0]))
    for place in (0, 2, 4):
        name = model.layers[place].name
        assert_close(model.predict(PIXELS, layer=name), from_torch(values[place + 1]))
        assert_close(model.gradient(PIXELS, classes, layer=name), from_torch(gradients[place + 1]))


def test_a_sub_layer_has_a_name_too(cpu):
    class Outer(u.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second = u.FullyConnected(4), u.FullyConnected(3)

        def forward(self, x):
            return self.second(self.first(x) ** 2)

    x, outer = RNG.random((9, 5), np.float32), Outer()
    (training := u.Training(u.Dataset((x, np.arange(9) % 3)), [outer], u.SoftmaxCrossEntropy())).fit(cpu)
    assert_close(training.predict(x, layer="outer1/first"), x @ outer.first.weights.read() + outer.first.bias.read())


def test_pil_images_and_bytes_give_what_their_files_do(cpu, tmp_path):
    training, paths, exif = trained(cpu), [tmp_path / name for name in ("a.jpg", "b.png", "c.png")], Image.Exif()
    exif[274] = 6  # on its side
    Image.fromarray(RNG.integers(256, size=(9, 14, 3), dtype=np.uint8)).save(paths[0], exif=exif)
    Image.fromarray(RNG.integers(256, size=(7, 5, 4), dtype=np.uint8)).save(paths[1])
    Image.fromarray(RNG.integers(2**16, size=(6, 6), dtype=np.uint16)).save(paths[2])
    expected, images = training.predict(paths), [Image.open(io.BytesIO(path.read_bytes())) for path in paths]
    assert np.array_equal(training.predict(images), expected)
    assert np.array_equal(training.predict(images), expected)
    assert np.array_equal(training.predict([paths[0].read_bytes(), images[1], paths[2]]), expected)
    for one in images[0], paths[0].read_bytes():
        assert_close(training.predict(one), expected[:1])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.predict(PIXELS, layer="dense_1"), "no layer 'dense_1'. Did you mean 'dense1'"),
        (lambda model: model.predict([b"no picture"]), "Image 0"),
        (lambda model: model.gradient(PIXELS, 3), "Does the model have a class 3"),
        (lambda model: model.gradient(PIXELS, [0, 1]), "one for each of the 20 samples"),
    ],
)
def test_a_mistake_is_named(ask, message):
    with pytest.raises(VelesError, match=message):
        ask(trained("numpy").as_model())
