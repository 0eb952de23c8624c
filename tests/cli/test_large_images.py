"""Segmenting images at their full size, from training to the masks that are written."""

import json

import numpy as np
import pytest
import tifffile
from typer.testing import CliRunner

from veles_lite import imread
from veles_lite.cli.app import app
from veles_lite.units import Adam, Conv, SoftmaxCrossEntropy, Training, load_dataset, load_model


def command(*words):
    result = CliRunner().invoke(app, [*map(str, words)])
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def cells(tmp_path):
    """Single bright pixels, which no shrinking would keep."""
    random = np.random.default_rng(0)
    for name in ("images", "masks"):
        (tmp_path / "cells" / name).mkdir(parents=True)
    for number in range(5):
        mask = random.random((140, 131 + 9 * number)) < 0.3
        tifffile.imwrite(tmp_path / f"cells/masks/{number}.tif", mask * np.uint8(255))
        tifffile.imwrite(
            tmp_path / f"cells/images/{number}.tif", (300 + 60 * mask + random.normal(0, 20, mask.shape)).astype("u2")
        )
    return tmp_path / "cells"


def trained(cells, **options):
    data = load_dataset(cells, **options)
    training = Training(data, [Conv(2, 1)], SoftmaxCrossEntropy(), Adam(0.2), epochs=8, batch_size=4)
    training.fit("numpy")
    training.save(path := cells.parent / "model.safetensors")
    return path


def test_the_score_is_that_of_the_masks_that_are_written(cells, tmp_path):
    model = trained(cells)
    command("predict", model, cells / "images", "--out", tmp_path / "out", "--device", "numpy")
    written = np.concatenate([imread(tmp_path / f"out/{n}.png")[..., 0].ravel() for n in range(5)])
    truth = np.concatenate([imread(cells / f"masks/{n}.tif").ravel() for n in range(5)])
    iou = np.mean([np.sum((written == c) & (truth == c)) / np.sum((written == c) | (truth == c)) for c in (0, 255)])
    assert iou > 0.8
    pytest.importorskip("onnx")
    command("export", model, exported := tmp_path / "model.onnx")
    for models in ([model], [exported], [model, exported]):
        scores = json.loads(
            command("evaluate", *models, cells, "--split", "all", "--format", "json", "--device", "numpy")
        )
        assert (scores["samples"], scores["mean_iou"]) == (5, pytest.approx(iou))
    scores = json.loads(command("evaluate", model, cells, "--format", "json", "--device", "numpy"))
    assert (
        scores["samples"] + sum(own["samples"] for own in scores["apart"].values())
        == 5
        > scores["apart"]["train"]["samples"]
    )


def test_each_plane_of_a_stack_is_predicted_as_its_array_is(cells, tmp_path):
    model, planes = (
        load_model(trained(cells), "numpy"),
        np.stack([imread(cells / "images/0.tif")[:, n : n + 50] for n in range(5)]),
    )
    tifffile.imwrite(tmp_path / "stack.tif", planes, compression="lzw")
    found = model.predict(tmp_path / "stack.tif")
    assert found.shape == (5, 140, 50, 2)
    np.testing.assert_array_equal(found, model.predict(planes))


def test_a_model_that_was_trained_on_resized_images_resizes(cells):
    assert load_model(trained(cells, size=32), "numpy").predict(cells / "images").shape == (5, 32, 32, 2)
