"""Threads that share a model, a layer or a device each get their own answers."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from veles_lite import Array
from veles_lite import units as u

X = np.random.default_rng(0).normal(size=(64, 16)).astype(np.float32)
Y = np.arange(64) % 3
PARTS = [*np.split(X, 8), X[:1], X[1:2]]


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def training(epochs=1):
    layers = [u.FullyConnected(8), u.Relu(), u.FullyConnected(3)]
    return u.Training(u.Dataset((X, Y), (X, Y)), layers, u.SoftmaxCrossEntropy(), epochs=epochs, batch_size=8)


def assert_each_gets_its_own(call, parts, calls=120):
    """The threads come first, so that they also race to compile."""
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda i: call(parts[i % len(parts)]), range(calls)))
    alone = [call(part) for part in parts]
    assert len({np.asarray(answer).tobytes() for answer in alone}) == len(parts)
    assert sum(not np.array_equal(answer, alone[i % len(parts)]) for i, answer in enumerate(answers)) == 0


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    (trained := training()).fit("numpy")
    trained.save(path := tmp_path_factory.mktemp("threads") / "model.safetensors")
    return path


def test_one_model(device, snapshot):
    assert_each_gets_its_own(u.load_model(snapshot, device).predict, PARTS)


def test_an_ensemble_that_evaluates(cpu, snapshot):
    ensemble = u.load_model([snapshot, snapshot], cpu)
    assert_each_gets_its_own(lambda x: ensemble.evaluate((x, Y[: len(x)])).losses, PARTS, calls=40)


def test_a_model_each_on_one_device(device, snapshot):
    models = {id(part): u.load_model(snapshot, device) for part in PARTS[:4]}
    assert_each_gets_its_own(lambda x: models[id(x)].predict(x), PARTS[:4])


@pytest.mark.parametrize(
    "make", [lambda: u.FullyConnected(8), lambda: u.Sequential(u.FullyConnected(8), u.Relu())], ids=["layer", "network"]
)
def test_one_layer(device, make):
    layer = make()
    assert_each_gets_its_own(lambda x: layer(x, device), PARTS[:8])


def test_one_recurrent_layer_keeps_each_callers_carry():
    layer, x = u.LSTM(4), X.reshape(8, 8, 16)
    fresh = layer(x, "numpy")
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda i: layer(x, carry=True) if i % 2 else layer(x), range(200)))
    assert all(np.array_equal(answer, fresh) for answer in answers[::2])
    assert not any(np.array_equal(answer, fresh) for answer in answers[1::2])


def test_one_loss(device):
    loss = u.MeanSquaredError()
    assert_each_gets_its_own(lambda x: loss(x, 2 * x, device), PARTS[:8])


def test_reading_weights_from_another_thread_leaves_a_run_as_it_is(device):
    undisturbed, watched = training(2), training(2)
    undisturbed.fit(device)
    watched.initialize(device)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(watched.run)
        while not running.done():
            watched.layers[0].weights.read()
    running.result()
    assert np.array_equal(watched.layers[0].weights.read(), undisturbed.layers[0].weights.read())


def test_a_write_is_not_undone_by_a_read_that_began_before_it(cpu, monkeypatch):
    def download_and_be_overtaken(*arguments):
        download(*arguments)
        array.write([2, 2])

    array, download = Array(np.ones(2, np.float32)), cpu.download
    array.buffer(cpu, write=True)
    monkeypatch.setattr(cpu, "download", download_and_be_overtaken)
    array.read()
    assert array.read().tolist() == [2, 2]


def test_a_layer_with_its_lock_can_be_copied():
    layer = u.FullyConnected(8)
    expected = layer(X, "numpy")
    assert np.array_equal(copy.deepcopy(layer)(X, "numpy"), expected)
