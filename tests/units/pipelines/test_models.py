"""A loaded model as a stage gives what its `predict` does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.backends import open_backend
from tests.units.pipelines.conftest import results
from veles_lite import BadFormatError, Pipeline, Sink, Source, VelesError, ops
from veles_lite.errors import MismatchError
from veles_lite.testing import check_parity
from veles_lite.units import Conv, Dataset, FullyConnected, MeanSquaredError, Training, load_model

FRAMES = np.random.default_rng(0).integers(256, size=(8, 8, 8), dtype=np.uint8)


def trained(folder, x, layers, seed=0):
    y = np.arange(len(x), dtype=np.float32)[:, None]
    training = Training(Dataset((x, y), (x, y)), layers, MeanSquaredError(), epochs=1)
    training.fit("numpy", seed=seed, out=folder, progress=False)
    return load_model(folder / "best.safetensors", "numpy")


@pytest.fixture
def model(tmp_path, no_reports):
    return trained(tmp_path / "model", FRAMES[..., None], [Conv(2, 3), FullyConnected(1)])


def test_a_frame_is_one_sample_with_the_models_preprocessing(model, tmp_path):
    frames = [FRAMES[0], FRAMES[1, ..., None], np.tile(FRAMES[2], (2, 3))]
    expected = [model.predict(frame.reshape(1, *frame.shape[:2], 1))[0] for frame in frames]
    assert_allclose(results(frames, model, ops.negative), np.negative(expected), rtol=1e-5)
    assert_allclose(results(frames, load_model([tmp_path / "model/best.safetensors"] * 2, "numpy")), expected, 1e-5)


@pytest.mark.parametrize(("dtype", "factor"), [("uint8", 1), ("uint16", 257)])
def test_the_sources_type_sets_the_scale_whichever_frame_comes_first(model, dtype, factor):
    pixels = [FRAMES[0], FRAMES[1] // 255]  # the second is nearly black
    frames, expected = [factor * x.astype(dtype) for x in pixels], model.predict(np.stack(pixels)[..., None])
    assert_allclose(results(frames, model), expected, rtol=1e-4)
    assert_allclose(results(frames, lambda x: 1.0 * x, model), expected, rtol=1e-4)
    assert_allclose(results(frames[::-1], lambda x: 1.0 * x, model), expected[::-1], rtol=1e-4)
    assert_allclose(results([x / np.float32(255 * factor) for x in frames], model), expected, rtol=1e-4)


def test_filtered_frames_are_resized_and_a_stacks_planes_are_samples(model):
    large = np.tile(FRAMES[:3], (1, 2, 3))
    expected = model.predict(large)
    for stages in [model], [lambda x: 1.0 * x, model]:
        assert_allclose(results(large, *stages), expected, rtol=1e-5)
        assert_allclose(results([large, FRAMES[:3]], *stages), [expected, model.predict(FRAMES[:3])], rtol=1e-4)


def test_a_model_with_a_result_for_each_pixel_keeps_each_size(tmp_path, no_reports):
    x = FRAMES[..., None]
    data = Dataset((x, x / np.float32(255)), (x, x / np.float32(255)))
    Training(data, [Conv(1, 3, padding=1)], MeanSquaredError(), epochs=1).fit("numpy", out=tmp_path, progress=False)
    model, frames = load_model(tmp_path / "best.safetensors", "numpy"), [FRAMES[0], np.tile(FRAMES[1], (2, 3))]
    for frame, y in zip(frames, results(frames, lambda x: 1.0 * x, model), strict=True):
        assert y.shape == (*frame.shape, 1)
        assert_allclose(y, model.predict(frame[None])[0], atol=1e-5)


def test_a_dark_first_frame_is_scaled_as_the_others(model):
    frames = np.stack([FRAMES[0] // 128, 0 * FRAMES[0], FRAMES[0]])
    assert_allclose(results(frames, lambda x: 1.0 * x, model), model.predict(frames[..., None]), rtol=1e-4)


@pytest.mark.parametrize(
    ("item", "stage"),
    [
        (FRAMES[0], lambda x: x / 255),
        (FRAMES[0], lambda x: x / ops.max(x)),
        ((FRAMES[0], 0.5), lambda x, gain: gain * x),
    ],
)
def test_an_ambiguous_scale_is_refused(model, item, stage):
    with pytest.raises(VelesError, match="give floats with 1 as white"):
        results([item], stage, model)


def test_parity_runs_the_model_on_each_device(model):
    def make():
        return Pipeline(Source(range(3), FRAMES.__getitem__), model, Sink())

    before = model.predict(FRAMES[..., None])
    assert 0 < check_parity(make, open_backend("cpu")) < 1e-5
    with pytest.raises(MismatchError, match="model"):
        check_parity(make, open_backend("cpu"), tolerance=1e-12)
    assert model.predict(FRAMES[..., None]).tobytes() == before.tobytes()


def test_a_row_of_features(tmp_path, no_reports):
    x = FRAMES[0].astype(np.float32)
    model = trained(tmp_path, x, [FullyConnected(1)])
    assert_allclose(results(x, model), model.predict(x), rtol=1e-5)


def test_another_model_is_refused_on_resuming(model, tmp_path):
    def run(model):
        Pipeline(Source(range(2), FRAMES.__getitem__), model, Sink()).run(tmp_path / "run", resume=True)

    run(model)
    run(load_model(tmp_path / "model/best.safetensors", "numpy"))
    with pytest.raises(BadFormatError, match="weights"):
        run(trained(tmp_path / "other", FRAMES[..., None], [Conv(2, 3), FullyConnected(1)], seed=1))
