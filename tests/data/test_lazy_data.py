"""Samples by index, and streams of batches."""

import itertools
import threading
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

from tests.units.training.test_control import AtFiring, X, Y, build, interrupt
from tests.units.training.test_training import losses
from tests.units.training.two_headed import TwoHeads, parts, triple
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.units.loading import streaming

TRAIN, VALIDATION = (X[:42], Y[:42]), (X[42:], Y[42:])


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 1000)


class Items:
    def __init__(self, count, item):
        self.count, self.item = count, item

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.item(number)


def batches(size=5):
    return ((X[:42][start : start + size], Y[:42][start : start + size]) for start in range(0, 42, size))


def tensors():
    return torch.utils.data.TensorDataset(*map(torch.tensor, TRAIN))


def curve(train, device, **options):
    return losses(build(data=u.Dataset(train, VALIDATION), **options).fit(device))


@pytest.mark.parametrize("make", [lambda: Items(42, lambda n: (X[n], int(Y[n]))), tensors])
def test_items_train_as_arrays_do(device, make):
    assert curve(make(), device) == curve(TRAIN, device)


@pytest.mark.parametrize("make", [lambda: batches, lambda: torch.utils.data.DataLoader(tensors(), 16)])
def test_a_stream_trains_as_arrays_do_in_their_order(device, make):
    assert curve(make(), device) == curve(TRAIN, device, shuffle=False)


def test_items_with_dicts_and_weights(cpu):
    def fit(train):
        data = u.Dataset(train, triple(slice(29, 45)), normalize=["row"])
        return losses(u.Training(data, [TwoHeads()], parts()[2], epochs=2).fit(cpu))

    assert fit(Items(29, triple)) == fit(triple(slice(29)))


def test_items_may_be_pil_images_and_are_split(cpu):
    pixels = np.random.default_rng(0).integers(256, size=(20, 4, 4), dtype=np.uint8)
    lazy = u.Dataset(Items(20, lambda n: (Image.fromarray(pixels[n]), n % 10)))
    plain = u.Dataset((pixels[..., None], np.arange(20) % 10))
    assert losses(build(data=lazy).fit(cpu)) == losses(build(data=plain).fit(cpu))


def test_an_item_is_made_once_for_its_x_and_y_and_ahead_of_the_device(cpu):
    threads, counter = set(), itertools.count()

    def item(_):
        threads.add(threading.current_thread())
        value = np.float32([next(counter) % 7])
        return value, value

    training = u.Training(u.Dataset(Items(600, item)), [u.Identity()], u.MeanSquaredError(), epochs=1)
    assert training.fit(cpu)[0]["train_loss"] == 0
    assert training.evaluate(Items(99, item)).loss == 0
    assert threads - {threading.current_thread()}


def endless(epoch):
    rng = np.random.default_rng(epoch)
    while True:
        rows = rng.integers(42, size=5)
        yield X[rows], Y[rows]


@pytest.mark.parametrize("firing", [3, 12])
@pytest.mark.parametrize(
    "data", [lambda: u.Dataset(tensors()), lambda: u.Dataset(endless, VALIDATION, samples_per_epoch=37)]
)
def test_resuming(cpu, tmp_path, data, firing):
    AtFiring(firing, interrupt).link_from((broken := build(data=data())).snapshotter)
    with pytest.raises(RuntimeError, match="power"):
        broken.fit(cpu, out=tmp_path, snapshot_seconds=0)
    resumed = build(data=data()).fit(cpu, out=tmp_path, resume=True)
    assert losses(resumed) == losses(build(data=data()).fit(cpu))


def test_evaluate_and_predict_take_what_a_dataset_does(cpu):
    (training := build()).fit(cpu)
    assert training.evaluate(tensors()).loss == training.evaluate(batches).loss == training.evaluate(TRAIN).loss
    assert training.evaluate(u.Dataset(tensors(), tensors()).train).loss == training.evaluate(TRAIN).loss
    assert np.array_equal(training.predict(tensors()), training.predict(X[:42]))


def changing(counts):
    counts = iter(counts)
    return lambda: itertools.islice(itertools.cycle([(X[:5], Y[:5])]), next(counts))


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: batches(), "read only once. Pass the function"),
        (lambda: Items(0, None), "holds no samples"),
        (lambda: Items(9, lambda n: (X[n, n // 8 :], Y[n])), "Item 8 of the train set has 7×8×1 values of x"),
        (lambda: Items(9, lambda n: (np.full(3, np.nan if n == 4 else 1.0), 0)), "Item 4 .*holds nan"),
        (lambda: Items(9, lambda n: (X[n], 10 * (n == 5))), "1 of its labels are not among"),
        (lambda: changing([3, 2]), "ended after 10 of its 15 samples"),
        (lambda: changing([3, 4]), "more than the 15 samples"),
    ],
)
def test_a_bad_source_is_named(train, message):
    with pytest.raises(BadFormatError, match=message):
        build(data=u.Dataset(source := train(), VALIDATION if callable(source) else None)).fit("numpy")


def test_an_error_in_users_code_reaches_the_caller(cpu):
    with pytest.raises(ZeroDivisionError):
        curve(Items(42, lambda n: (X[n], 1 // (n - 30) % 10)), cpu)


@pytest.mark.parametrize(("bound", "expected"), [({}, {1, 2, 3}), ({"epoch": 7}, {7})])
def test_a_stream_gets_the_epoch_though_it_has_a_default(bound, expected):
    seen = set()

    def batches(count=16, epoch=0):
        seen.add(epoch)
        yield X[:count], Y[:count]

    build(data=u.Dataset(partial(batches, **bound), (X[:8], Y[:8]))).fit("numpy")
    assert seen - {4} == expected  # the loader may read ahead
