"""A fully convolutional model takes any size, and its tiles give the whole image's result."""

import tracemalloc

import numpy as np
import pytest
import tifffile

from tests.models.test_travel import without_classes
from veles_lite import BadFormatError, ops
from veles_lite.models.queries import Predictions
from veles_lite.transforms import tiling
from veles_lite.units import (
    AvgPooling,
    BatchNorm,
    Concat,
    Conv,
    Crop,
    Dataset,
    Deconv,
    Depooling,
    FullyConnected,
    GlobalAvgPooling,
    GroupNorm,
    Layer,
    LayerNorm,
    MaxPooling,
    MeanSquaredError,
    Pad,
    Relu,
    Residual,
    Sequential,
    Training,
    Upsample,
    load_model,
)  # fmt: skip


class Function(Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def conv(filters=3, kernel=3, **options):
    return Conv(filters, kernel, **{"padding": "same"} | options)


def depooled(inner, *window, **options):
    return Sequential(pool := MaxPooling(*window, **options), inner, Depooling(pool))


def unet(levels, up=Upsample):
    return (
        conv()
        if not levels
        else Sequential(conv(), Relu(), Concat([], [MaxPooling(2), unet(levels - 1, up), up()]), conv())
    )


def shuffle(x):
    count, rows, columns, _ = x.shape
    return (
        x.reshape(count, rows, columns, 2, 2, -1).transpose(0, 1, 3, 2, 4, 5).reshape(count, 2 * rows, 2 * columns, -1)
    )


def unshuffle(x):
    count, rows, columns, _ = x.shape
    squares = x.reshape(count, rows // 2, 2, columns // 2, 2, -1).transpose(0, 1, 3, 2, 4, 5)
    return squares.reshape(count, rows // 2, columns // 2, -1)


def noise(*shape):
    return np.random.default_rng(1).standard_normal(shape).astype(np.float32)


def trained(layers, sample=(16, 16, 2), device="numpy"):
    """With the layers as one, whose call gives the whole image's result."""
    net, x = Sequential(*layers), noise(4, *sample)
    split = x, np.asarray(net(x, device="numpy"))
    training = Training(Dataset(split, split), [net], MeanSquaredError(), batch_size=4, epochs=1)
    training.initialize(device, seed=0)
    return training


def route(model, x):
    return model._sizes(Predictions(loss=model.loss), x.dtype).route(x.shape[1:])


def whole(training, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "GOOD_ENTRIES", 2**40)
        model = training.as_model()
        model._any_size.clear()
        y = model.predict(x)
        assert route(model, x).tiles is None
        model._any_size.clear()
    return y


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "GOOD_ENTRIES", 2**11)
    monkeypatch.setattr(tiling, "_LEAST_OVERLAPS", 2)


LOCAL = {
    "plain": lambda: [conv(), BatchNorm(), Relu(), LayerNorm(), conv(2, 1)],
    "valid": lambda: [conv(padding=0), conv(kernel=(2, 5), padding=0)],
    "dilated": lambda: [conv(dilation=3), Residual(conv(dilation=(1, 2)))],
    "strided": lambda: [conv(stride=2), conv(kernel=4, stride=3)],
    "averaged": lambda: [conv(), AvgPooling(3, 2, padding=1, ceil_mode=True, count_padding=False)],
    "depooled": lambda: [conv(), depooled([conv(), depooled(conv(), 2, ceil_mode=True)], 2), conv()],
    "overlapping": lambda: [conv(), depooled(conv(), 3, 2, padding=1)],
    "upsampled": lambda: [unet(2)],
    "bilinear": lambda: [unet(2, lambda: Upsample(mode="bilinear"))],
    "deconvolved": lambda: [unet(2, lambda: Deconv(3, 4, stride=2, padding=1))],
    "padded": lambda: [Pad(2, "reflect"), conv(padding=0), Pad(((3, 0), (0, 1)), value=2), Crop(1), conv()],
    "shuffled": lambda: [Function(unshuffle), conv(12), Function(shuffle), conv()],
    "repeated": lambda: [conv(stride=2), Function(lambda x: ops.repeat(ops.repeat(x, 2, 1), 2, 2)), conv()],
    "transposed": lambda: [
        conv(),
        Function(lambda x: x.swapaxes(1, 2)[:, ::2] @ np.ones((3, 2)) + ops.ones(())),
        conv(),
    ],
}


@pytest.mark.parametrize("name", LOCAL)
@pytest.mark.parametrize("size", [(128, 96), (131, 117), (7, 403)])
def test_tiles_give_the_whole_images_result(name, size, small_tiles):
    training, x = trained(LOCAL[name]()), noise(2, *size, 2)
    expected = whole(training, x)
    np.testing.assert_allclose(training.predict(x), expected, rtol=1e-5, atol=1e-5)
    assert len([*route(training.as_model(), x).tiles]) > 1


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [conv(), depooled(conv(), 2, ceil_mode=True), conv(2, dilation=2, groups=1)],
        lambda: [conv(), Concat([], [AvgPooling(2), conv(), Deconv(2, 2, stride=2)]), conv(4), conv(4, groups=4)],
    ],
)
@pytest.mark.slow
def test_a_volume_is_tiled_along_all_three_axes(layers, small_tiles):
    training, x = trained(layers(), (4, 4, 4, 1)), noise(1, 51, 45, 54, 1)
    expected = whole(training, x)
    np.testing.assert_allclose(training.predict(x), expected, rtol=1e-5, atol=1e-5)
    assert expected.shape[:4] == x.shape[:4]
    assert all(len(cuts) > 1 for cuts in route(training.as_model(), x).tiles.cuts.values())


GLOBAL = {
    "group norm": lambda: GroupNorm(1),
    "mean": lambda: Function(lambda x: x - x.mean((1, 2), keepdims=True)),
    "maximum of rows": lambda: Function(lambda x: x - x.max(2, keepdims=True)),
    "one window": lambda: Function(lambda x: x * ops.avg_pool(x, x.shape[1:3])),
    "attention": lambda: Function(lambda x: ops.softmax(x @ x.mT) @ x),
    "running sum": lambda: Function(lambda x: ops.cumulative_sum(x, axis=1) / 99),
    "flip": lambda: Function(lambda x: x + x[:, ::-1, ::-1]),
    "roll": lambda: Function(lambda x: ops.roll(x, 1, (1, 2))),
    "place": lambda: Function(lambda x: x * ops.arange(x.shape[1])[:, None, None] / 99),
    "size": lambda: Function(lambda x: x * 9999 / (x.shape[1] * x.shape[2])),
    "counted size": lambda: Function(lambda x: x * 999 / ops.sum(ops.ones(x.shape))),
    "corners": lambda: Upsample(mode="bilinear", align_corners=True),
    "offsets": lambda: Function(lambda x: ops.max_pool(x)[1] / 999),
}


@pytest.mark.parametrize("name", GLOBAL)
def test_a_global_step_is_never_tiled(name, small_tiles):
    training, x = trained([conv(), GLOBAL[name](), conv()]), noise(1, 70, 64, 2)
    np.testing.assert_array_equal(training.predict(x), whole(training, x))
    assert route(training.as_model(), x).obstacle


def test_samples_that_meet_stay_together(small_tiles):
    net, x = [conv(), Function(lambda x: x - x.mean(0))], noise(3, 70, 64, 2)
    np.testing.assert_allclose(trained(net).predict(x).sum(0), 0, atol=1e-5)


@pytest.mark.parametrize("size", [(1, 1), (5, 9), (17, 30), (32, 48)])
def test_sizes_that_pools_dont_divide_are_mirrored_up(tmp_path, size):
    training, x = trained([unet(2)]), noise(2, *size, 2)
    training.save(tmp_path / "a.safetensors")
    padded = np.pad(x, [(0, 0), *((0, -side % 4) for side in size), (0, 0)], "reflect")
    expected = np.asarray(training.as_model().network()(padded, device="numpy"))[:, : size[0], : size[1]]
    np.testing.assert_allclose(load_model(tmp_path / "a.safetensors", "numpy").predict(x), expected, atol=1e-5)


def test_each_pixel_keeps_its_result_where_pools_would_drop_it():
    assert trained([MaxPooling(2), conv(), Upsample()]).predict(noise(1, 21, 9, 2)).shape == (1, 21, 9, 3)


def test_a_classifier_takes_other_sizes_only_if_it_pools_globally():
    assert trained([conv(), GlobalAvgPooling(), FullyConnected(4)]).predict(noise(2, 21, 9, 2)).shape == (2, 4)
    for size in [(8, 32, 2), (17, 17, 2), (16, 16, 3)]:
        with pytest.raises(BadFormatError, match="takes samples of 16×16×2"):
            trained([MaxPooling(2), FullyConnected(4)]).predict(noise(1, *size))


def test_memory_is_bounded_by_the_tile(monkeypatch):
    monkeypatch.setattr(tiling, "GOOD_ENTRIES", 2**17)
    training, x = trained([conv(32, 1), Relu(), conv(1, 1), conv(1)]), noise(1, 700, 800, 2)
    training.predict(x)
    tracemalloc.start()
    y = training.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 8 * 4 * 2**17 < 32 * y.nbytes / 4


def test_a_setting_that_changes_is_tiled_anew(small_tiles):
    training, x = trained([layer := conv()]), noise(1, 70, 64, 2)
    training.predict(x)
    layer.dilation = (4, 4)
    np.testing.assert_allclose(training.predict(x), whole(training, x), atol=1e-5)


def test_a_users_layer_takes_any_size_without_its_class_if_its_calls_stay_the_same(tmp_path):
    def layers():
        class Block(Layer):
            def __init__(self):
                super().__init__()
                self.inner = unet(1)

            def forward(self, x):
                return ops.tanh(self.inner(x)) * 2

        class Sized(Layer):
            def forward(self, x):
                return x / x.shape[1]

        return Block(), Sized()

    x, expected = noise(1, 21, 30, 2), []
    for number, layer in enumerate(layers()):
        (training := trained([layer])).save(tmp_path / f"{number}.safetensors")
        expected.append(training.predict(x))
    with pytest.MonkeyPatch.context() as patch:
        without_classes(patch)
        np.testing.assert_allclose(load_model(tmp_path / "0.safetensors", "numpy").predict(x), expected[0], atol=1e-6)
        with pytest.raises(BadFormatError, match="Import the file"):
            load_model(tmp_path / "1.safetensors", "numpy").predict(x)


def test_a_model_of_floats_takes_a_tiffs_own_values(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", stack := noise(5, 9, 12))
    of_volumes, of_images = trained([conv()], (4, 4, 4, 1)), trained([conv()], (4, 4, 1))
    np.testing.assert_array_equal(of_volumes.predict(tmp_path / "a.tif"), of_volumes.predict(stack[None, ..., None]))
    np.testing.assert_array_equal(of_images.predict(tmp_path / "a.tif"), of_images.predict(stack[..., None]))
