"""Stopping, accumulating gradients, averaging weights, and a last fit."""

import numpy as np
import pytest

from tests.units.training.test_training import losses
from veles_lite import GraphError, Unit
from veles_lite import units as u
from veles_lite.testing import assert_close

X, Y = u.load_dataset("digits").train.take(np.arange(70))
DATA = u.Dataset((X[:42], Y[:42]), (X[42:56], Y[42:56]), (X[56:], Y[56:]))


def build(*middle, data=DATA, rate=0.2, **options):
    layers = [u.FullyConnected(8), *middle, u.Tanh(), u.FullyConnected(10)]
    options = {"epochs": 3, "batch_size": 8, "monitor": "validation_loss", **options}
    return u.Training(data, layers, u.SoftmaxCrossEntropy(), u.SGD(rate, 0.5), **options)


def weights(training):
    return np.concatenate([array.read().ravel() for layer in training.layers for array in layer.state().values()])


class AtFiring(Unit):
    def __init__(self, number, action):
        super().__init__()
        self.left, self.action = number, action

    def run(self):
        self.left -= 1
        if not self.left:
            self.action()


def interrupt():
    raise RuntimeError("the power has failed")


@pytest.mark.parametrize("data", [DATA, u.Dataset((X, Y))], ids=["with test", "without"])
@pytest.mark.parametrize("by", ["callback", "unit"])
def test_a_stop_after_an_epoch_ends_the_run_as_its_last_epoch_would(data, by, tmp_path):
    (expected := build(epochs=2, data=data)).fit("numpy")
    training = build(epochs=9, data=data)
    if by == "unit":
        AtFiring(2, training.stop).link_from(training.decision).gate_block = ~training.decision.epoch_ended
    callback = (lambda epoch: epoch["epoch"] == 2 and training.stop()) if by == "callback" else None
    assert losses(training.fit("numpy", out=tmp_path, callback=callback)) == losses(expected.decision.history)
    assert training.decision.test == expected.decision.test
    assert np.array_equal(weights(training), weights(expected))
    assert (tmp_path / "report.html").exists()
    went_on = build(epochs=3, data=data).fit("numpy", out=tmp_path, resume=True)
    assert losses(went_on) == losses(build(epochs=3, data=data).fit("numpy"))


def test_a_stop_within_an_epoch_cuts_it_short(device):
    training = build(shuffle=False)
    AtFiring(2, training.stop).link_from(training.optimizer)
    short = build(data=u.Dataset((X[:16], Y[:16]), DATA.validation, DATA.test), epochs=1, shuffle=False)
    assert_close(losses(training.fit(device)), losses(short.fit(device)))
    assert_close(training.decision.test.loss, short.decision.test.loss)
    assert len(training.fit(device)) == 3


def test_accumulated_batches_step_as_one_large_one(device):
    """The last group of an epoch has two batches, of 8 and 2 samples."""
    small, large = build(accumulate=4, rate=u.Cosine(0.3)), build(batch_size=32, rate=u.Cosine(0.3))
    assert_close(losses(small.fit(device)), losses(large.fit(device)))
    assert_close(weights(small), weights(large))


def test_accumulated_batches_count_by_their_weights(device):
    data = u.Dataset((X[:42], Y[:42], np.arange(42) % 16 // 4 * 3), DATA.validation)
    small, large = (
        build(data=data, accumulate=4, batch_size=4, shuffle=False),
        build(data=data, batch_size=16, shuffle=False),
    )
    assert_close(losses(small.fit(device)), losses(large.fit(device)))
    assert_close(weights(small), weights(large))


def test_the_average_is_validated_and_kept_while_the_weights_train_on(device):
    plain, seen = build(u.BatchNorm(), monitor="epoch"), []

    class Spy(Unit):
        def run(self):
            seen.append(weights(plain))

    Spy().link_from(plain.optimizer)
    averaged = build(u.BatchNorm(), ema=0.8, monitor="epoch")
    history, expected = averaged.fit(device), plain.fit(device)
    assert_close(*([epoch["train_loss"] for epoch in run] for run in (history, expected)))
    assert_close(weights(averaged), np.average(seen, axis=0, weights=0.8 ** np.arange(len(seen))[::-1]))
    assert_close(history[-1]["validation_loss"], averaged.evaluate(DATA.validation).loss)


@pytest.mark.parametrize("firing", [2, 5, 6, 7, 8, 9, 15, 24])
def test_all_of_it_resumes_bit_for_bit(cpu, tmp_path, firing, no_reports):
    def run():
        return build(u.BatchNorm(), u.Dropout(0.2), accumulate=4, ema=0.9, metrics="roc_auc")

    def outcome(training, **options):
        history = training.fit(cpu, **options)
        return [{**epoch, "train_seconds": 0} for epoch in history], weights(training).tolist()

    AtFiring(firing, interrupt).link_from((broken := run()).snapshotter)
    with pytest.raises(RuntimeError, match="power"):
        broken.fit(cpu, out=tmp_path, snapshot_seconds=0)
    assert outcome(run(), out=tmp_path, resume=True) == outcome(run())


def test_refit_trains_anew_on_all_the_data_for_the_best_number_of_epochs(cpu, tmp_path):
    misleading = u.Dataset((X[:42], Y[:42]), (X[:14], (Y[:14] + 1) % 10), DATA.test)
    training = build(u.Dropout(0.1), data=misleading, epochs=6, rate=u.Cosine(0.2))
    with pytest.raises(GraphError, match=r"call fit\(\) before refit"):
        training.refit()
    training.fit(cpu, seed=3)
    best = training.decision.best["epoch"]
    assert best < 6
    joined = u.Dataset(tuple(map(np.concatenate, zip(misleading.train, misleading.validation, strict=True))), DATA.test)
    (expected := build(u.Dropout(0.1), data=joined, epochs=best, rate=u.Cosine(0.2), monitor="epoch")).fit(cpu, seed=3)
    assert len(training.refit(out=tmp_path)) == best
    assert np.array_equal(weights(training), weights(expected))
    assert np.array_equal(u.load_model(tmp_path / "best.safetensors", cpu).predict(X), expected.predict(X))
    assert (training.data, training.epochs) == (misleading, 6)


def test_refit_starts_from_the_first_rate():
    def divide(epoch):
        rates.append(training.optimizer.rate)
        training.optimizer.rate /= 2

    rates, training = [], build(callback=divide, monitor="epoch")
    training.fit("numpy")
    training.refit()
    assert rates == [0.2, 0.1, 0.05] * 2


def test_a_unit_that_sets_complete_ends_the_run_as_stop_does():
    stopped, completed = build(epochs=9), build(epochs=9)
    for training, action in [(stopped, stopped.stop), (completed, lambda: completed.decision.complete.set(True))]:
        AtFiring(11, action).link_from(training.loss)
        assert len(training.fit("numpy")) == 2
    assert np.array_equal(weights(completed), weights(stopped))
    assert completed.decision.test.loss == stopped.decision.test.loss


def test_a_huge_batch_shrinks():
    huge, whole = build(batch_size=10**7), build(batch_size=42)
    assert_close(losses(huge.fit("numpy")), losses(whole.fit("numpy")))
    assert huge.loader.batch_size == 4096
