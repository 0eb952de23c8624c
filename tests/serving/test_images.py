"""Serving a model that keeps its images' sizes."""

import io

import numpy as np
import pytest
import tifffile

from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.data.files import pixels
from veles_lite.serving.limits import RequestError
from veles_lite.serving.served import Served

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 8, 1), dtype=np.uint8)


def tiff(values):
    tifffile.imwrite(file := io.BytesIO(), values, compression="zlib")
    return file.getvalue()


@pytest.fixture(scope="module")
def served():
    pair = PIXELS, (PIXELS[..., 0] > 99).astype(int)
    training = u.Training(u.Dataset(pair, pair), [u.Conv(2, padding=1)], u.SoftmaxCrossEntropy(), batch_size=2)
    training.initialize("numpy")
    (served := Served("masks", training.as_model())).warm_up()
    return served


def test_an_image_gets_a_result_of_its_own_size(served):
    image = np.tile(PIXELS[0, ..., 0], (2, 3))
    job = served.from_images([tiff(image)])
    np.testing.assert_array_equal(served._predict(job.inputs)[""], served.model.predict(image[None]))
    assert (served.inputs[0].shape, served.outputs[0].shape) == ([-1, -1, -1, 1], [-1, -1, -1, 2])
    with pytest.raises(BadFormatError, match="a stack of 8 planes"):
        served.from_images([tiff(PIXELS[..., 0])])


@pytest.mark.parametrize(("shape", "message"), [((3000, 3000), "in its answer"), ((60, 1000, 1000), "pixels")])
def test_too_much_is_refused_before_it_is_decoded(served, monkeypatch, shape, message):
    monkeypatch.setattr(pixels, "read_samples", lambda *_: pytest.fail("decoded"))
    with pytest.raises(RequestError, match=message):
        served.from_images([tiff(np.zeros(shape, np.uint8))])
