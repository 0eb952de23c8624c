"""A loaded model as a stage gives what its `predict` does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.backends import open_backend
from tests.units.pipelines.conftest import results
from veles_lite import Array, BadFormatError, Bool, OnHost, OpsUnit, Pipeline, Sink, Source, VelesError, ops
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
    for stages in [model], [lambda x: 1.0 * x, model], [lambda x: x / 255, model]:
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


def box_blur(x):
    padded = ops.pad(ops.astype(x, "float32"), 1, "reflect")
    return sum(padded[down : down + 8, across : across + 8] for down, across in np.ndindex(3, 3)) / 9


def z_score(x):
    x = ops.astype(x, "float32")
    return (x - ops.mean(x)) / (ops.std(x) + 1e-6)


class LessTheDark(OpsUnit):
    def __init__(self):
        super().__init__()
        self.dark = Array(np.full((8, 8), 3, np.float32))

    def forward(self, x, dark):
        return ops.maximum(x - dark, 0)


def smoothing_layer():
    layer = Conv(1, 3, padding=1)
    layer.weights.write(np.full((3, 3, 1, 1), 1 / 9, np.float32))
    return layer


COUNTS = {
    "blur": lambda: [box_blur],
    "sharpened": lambda: [lambda x: x + 1.5 * (x - box_blur(x))],
    "median": lambda: [lambda x: ops.sort(ops.stack([1.0 * ops.roll(x, n) for n in (-1, 0, 1)]), axis=0)[1]],
    "grey": lambda: [lambda x: ops.stack([x, x, x], -1), lambda x: ops.sum(x * np.array([0.3, 0.6, 0.1]), -1)],
    "product": lambda: [lambda x: np.full((8, 8), 1 / 8, np.float32) @ (1.0 * x)],
    "widened": lambda: [lambda x: (x.astype("uint16") + x[::-1]) / 2],
    "integers": lambda: [lambda x: x.astype("int32") - 1],
    "threshold": lambda: [lambda x: ops.where(x > 100, 1.0 * x, 0)],
    "unit": lambda: [LessTheDark(), box_blur],
    "layer": lambda: [lambda x: x[..., None], smoothing_layer(), lambda x: x[..., 0]],
    "host": lambda: [OnHost(np.flipud), box_blur],
    "there and back": lambda: [lambda x: {"scaled": x / 255, "label": "a"}, lambda scaled, label: 255 * scaled],
}
SCALED = {
    "divided": lambda: [box_blur, lambda x: x / 255],
    "centred": lambda: [lambda x: (x / 255 - 0.45) / 0.225],
    "gamma": lambda: [lambda x: (x / 255) ** 0.7],
    "z-score": lambda: [z_score],
    "stretched": lambda: [box_blur, lambda x: (x - ops.min(x)) / (ops.max(x) - ops.min(x) + 1e-9)],
    "edges": lambda: [lambda x: (x - box_blur(x)) / 255],
    "mask": lambda: [lambda x: 1.0 * (x > 100)],
}


@pytest.mark.parametrize(("name", "backend"), [*((name, "numpy") for name in COUNTS | SCALED), ("unit", "cpu")])
def test_the_stages_trace_tells_the_scale(model, name, backend):
    device = open_backend(backend)
    frames, stages = [0 * FRAMES[0], FRAMES[1] // 128, FRAMES[2]], (COUNTS | SCALED)[name]
    floats = np.array(results(frames, *stages(), device=device), np.float32) / (255 if name in COUNTS else 1)
    assert_allclose(results(frames, *stages(), model, device=device), model.predict(floats[..., None]), atol=1e-4)


@pytest.mark.parametrize(
    ("item", "stage"),
    [
        (FRAMES[0], lambda x: x - box_blur(x)),
        (FRAMES[0], lambda x: x / ops.max(x) * 255),
        (FRAMES[0], lambda x: x / 4),
        (FRAMES[0].astype(np.uint16), lambda x: x / 257),
        (FRAMES[0].astype(np.int16), lambda x: 1.0 * x),
        (FRAMES[0], OnHost(lambda x: x / 255)),
        ((FRAMES[0], 0.5), lambda x, gain: gain * x),
    ],
)
def test_an_ambiguous_scale_is_refused(model, item, stage):
    with pytest.raises(VelesError, match=r"which of them is white.*astype.*give floats"):
        results([item], stage, model)


def test_counts_are_refused_where_the_model_does_not_say_what_it_was_trained_on(tmp_path, no_reports):
    x = np.stack([FRAMES, FRAMES[::-1]], -1)
    model = trained(tmp_path, x, [Conv(2, 3), FullyConnected(1)])
    with pytest.raises(VelesError, match="which of them is white"):
        results(x, lambda x: 1.0 * x, model)
    for stage in lambda x: x / 255, lambda x: (1.0 * x).astype("uint8"):
        assert_allclose(results(x, stage, model), model.predict(x), rtol=1e-4)


def test_the_remedies_for_an_ambiguous_scale_work(model):
    expected = model.predict(FRAMES[:1, ..., None] // 4)
    assert_allclose(results(FRAMES[:1], lambda x: (x / 4).astype("uint8"), model), expected, rtol=1e-4)
    assert_allclose(results(FRAMES[:1] // 4 / 255, OnHost(np.abs), model), expected, rtol=1e-4)


def test_the_scale_follows_gates_and_settings(model, device):
    got, is_odd, divisor = [], Bool(), [255]

    def note(item, x):
        is_odd.set(item % 2)
        divisor[0] = 255 if item < 2 else 1
        return x

    source = Source(range(4), lambda item: (item, FRAMES[0]))
    pipeline = Pipeline(source, OnHost(note), lambda x: x / divisor[0], model, Sink(lambda item, y: got.append(y)))
    pipeline.stages[1].gate_skip = is_odd
    pipeline.initialize(device)
    pipeline.run()
    assert_allclose(got, model.predict(FRAMES[[0] * 4, ..., None]), rtol=1e-4)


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
