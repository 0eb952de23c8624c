"""Metrics against scikit-learn, and choosing the best epoch by them."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics as sk

from tests.units.training.two_headed import triple, two_headed
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units.training import decision

RNG = np.random.default_rng(0)
X = RNG.standard_normal((90, 6), np.float32).round()  # few values, so scores tie
LABELS, WEIGHTS = (X[:, :4] + RNG.standard_normal((90, 4))).argmax(axis=1), RNG.random(90) + 0.1
BY_COUNTS = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score, "iou": sk.jaccard_score}


def on_labels(decide, average):
    def score(function, truth, chances, sample_weight):
        return function(truth, decide(chances), average=average, sample_weight=sample_weight, zero_division=0)

    return {name: partial(score, function) for name, function in BY_COUNTS.items()}


def second(truth, chances, **options):
    return sk.roc_auc_score(truth, chances[:, -1], **options)


JOBS = {
    "classes": (
        LABELS, 4, u.SoftmaxCrossEntropy,
        on_labels(lambda p: p.argmax(1), "macro")
        | {"roc_auc": partial(sk.roc_auc_score, multi_class="ovr"), "top_2": partial(sk.top_k_accuracy_score, k=2)},
    ),
    "two classes": (
        LABELS % 2, 2, u.SoftmaxCrossEntropy, on_labels(lambda p: p.argmax(1), "binary") | {"roc_auc": second}
    ),
    "yes or no": (
        LABELS[:, None] % 2, 1, u.BinaryCrossEntropy, on_labels(lambda p: p[:, 0] > 0.5, "binary") | {"roc_auc": second}
    ),
    "several labels": (
        (X[:, :3] > 0).astype(int), 3, u.BinaryCrossEntropy,
        on_labels(lambda p: p > 0.5, "macro") | {"roc_auc": sk.roc_auc_score},
    ),
    "numbers": (X[:, :2] * [3, 50] + X[:, 2:4] ** 2, 2, u.MeanSquaredError, {"r2": sk.r2_score}),
}  # fmt: skip


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("job", JOBS)
def test_against_scikit_learn(job, weights):
    y, outputs, loss, oracles = JOBS[job]
    samples = (X, y) if weights is None else (X, y, weights)
    training = u.Training(u.Dataset(samples, samples, samples), [u.FullyConnected(outputs)], loss(), metrics=[*oracles])
    training.fit("numpy")
    for name, oracle in oracles.items():
        expected = oracle(y, training.predict(X), sample_weight=weights)
        ours = training.decision.best[f"validation_{name}"], training.decision.test.others[name]
        assert_close([*ours, training.evaluate(samples).others[name]], [expected] * 3, name, 1e-6)


def test_pixels_count_unless_they_are_ignored(device):
    x, masks = X.reshape(10, 3, 3, 6), LABELS.reshape(10, 3, 3)
    loss = u.SoftmaxCrossEntropy(ignore=3)
    training = u.Training(
        u.Dataset((x, masks), (x, masks)), [u.Conv(3, 1)], loss, batch_size=4, metrics="iou", epochs=1
    )
    (epoch,), guess = training.fit(device), training.predict(x).argmax(axis=-1)
    assert_close(epoch["validation_iou"], sk.jaccard_score(masks[masks < 3], guess[masks < 3], average="macro"))


def test_the_padding_of_sequences_does_not_count(cpu):
    x, y = u.Sequences(X.reshape(15, 6, 6), 1 + np.arange(15) % 6), LABELS.reshape(15, 6)
    training = u.Training(u.Dataset((x, y), (x, y)), [u.FullyConnected(4)], u.SoftmaxCrossEntropy(), metrics="f1")
    training.fit(cpu)
    inside = np.arange(6) < x.lengths[:, None]
    expected = sk.f1_score(y[inside], np.asarray(training.predict(x)).argmax(-1)[inside], average="macro")
    assert_close([training.decision.best["validation_f1"], training.evaluate((x, y)).others["f1"]], [expected] * 2)


def test_a_users_function_gets_only_the_real_steps():
    class Signal(u.Layer):
        def forward(self, x):
            return x @ self.parameter("weights", x.shape[-1:], init=0.1)

    def explained(truth, guess):
        return sk.r2_score(truth, guess)

    x, y = u.Sequences(X.reshape(15, 6, 6), 1 + np.arange(15) % 6), LABELS.reshape(15, 6)
    training = u.Training(u.Dataset((x, y), (x, y)), [Signal()], u.MeanSquaredError(), metrics=["r2", explained])
    epoch = training.fit("numpy")[0]
    assert_close(epoch["validation_explained"], epoch["validation_r2"])


@pytest.mark.parametrize(("mode", "best"), [("max", 2), ("min", 3)])
def test_a_users_function_is_the_monitor(mode, best):
    values = iter([5, 9, 1, 7])

    def verdict(truth, chances):
        assert np.array_equal(truth, LABELS)
        assert_close(chances.sum(axis=1), np.ones(90))
        return next(values)

    data, layers, loss = u.Dataset((X, LABELS), (X, LABELS)), [u.FullyConnected(4)], u.SoftmaxCrossEntropy()
    training = u.Training(
        data, layers, loss, epochs=4, metrics=verdict, monitor="validation_verdict", monitor_mode=mode
    )
    assert [epoch["validation_verdict"] for epoch in training.fit("numpy")] == [5, 9, 1, 7]
    assert training.decision.best["epoch"] == best


@pytest.mark.parametrize(("key", "choose"), [("price_r2", max), ("kind_f1", max), ("size_loss", min)])
def test_a_figure_of_one_output_is_the_monitor(key, choose):
    training = two_headed(epochs=5, metrics={"kind": "f1", "price": ["r2"]}, monitor=f"validation_{key}")
    best = choose(epoch[f"validation_{key}"] for epoch in training.fit("numpy"))
    assert_close(training.evaluate(triple(slice(29, 45))).others[key], best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": {"kind": "roc-auc"}}, "no metric 'roc-auc'. Did you mean 'roc_auc'"),
        ({"metrics": {"kind": lambda y, p: 0}}, "needs a name of its own"),
        ({"metrics": "f1"}, "must be a dict with those keys"),
        ({"metrics": {"price": "f1"}}, "f1 needs targets that are class numbers"),
        ({"metrics": {"kind": "f1"}, "monitor": "kind_f1"}, "Did you mean 'validation_kind_f1'"),
        ({"monitor": "validation_sise_loss"}, "'validation_size_loss'"),
        ({"metrics": {"price": sk.max_error}, "monitor": "validation_price_max_error"}, "Give monitor_mode"),
    ],
)
def test_what_has_no_meaning_is_refused(options, message):
    with pytest.raises(BadFormatError, match=message):
        two_headed(**options).fit("numpy")


def test_the_metrics_of_pairs_agree_with_their_accuracy():
    alike = np.arange(20) % 2
    pairs = np.stack([np.zeros(20), np.where(alike, 0.1, 2.0)], axis=1)[..., None]
    layers, metrics = [u.PRelu()], ["accuracy", "roc_auc", "f1"]
    training = u.Training(u.Dataset((pairs, alike), (pairs, alike)), layers, u.Contrastive(), metrics=metrics, epochs=1)
    (epoch,) = training.fit("numpy")
    assert [epoch[f"validation_{name}"] for name in metrics] == [1, 1, 1]
    assert training.predict(pairs[:2]).ravel().tolist() == pytest.approx([1 / 5, 1 / 1.2])


def test_batches_that_are_scored_together_give_the_same_figures(monkeypatch):
    def history():
        data = u.Dataset((X, LABELS), (X, LABELS))
        metrics = ["f1", "roc_auc"]
        training = u.Training(data, [u.FullyConnected(4)], u.SoftmaxCrossEntropy(), batch_size=7, metrics=metrics)
        return [epoch | {"train_seconds": 0} for epoch in training.fit("numpy")]

    whole = history()
    for most in (1, 100):
        monkeypatch.setattr(decision, "_MOST_PENDING_VALUES", most)
        assert history() == whole
