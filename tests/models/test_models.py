"""Snapshots as models, and files that are none."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from tests.units.layers.test_against_torch import NETWORKS
from tests.units.training.runs import MISLEADING, X, Y, build
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.parity.cases import CASES
from veles_lite.snapshot import Snapshot, read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units.batches.arguments import current_arguments, plain_settings

FORMAT_1 = Path(__file__).with_name("format-1.safetensors")


def test_format_1_still_predicts_and_resumes(tmp_path):
    """The file and its figures were written by the first release. Never write them again."""
    expected, model = json.loads(FORMAT_1.with_suffix(".json").read_text()), u.load_model(FORMAT_1, "numpy")
    assert model.classes == tuple("abcdefghij")
    assert_close(model.predict(X[:3]), expected["probabilities"])
    shutil.copy(FORMAT_1, tmp_path / "last.safetensors")
    assert_close(
        [epoch["train_loss"] for epoch in build().fit("numpy", out=tmp_path, resume=True)], expected["train_loss"]
    )


def test_the_best_snapshot_is_the_trained_model(tmp_path):
    training = build(4, data=MISLEADING, monitor="validation_loss")
    training.fit("numpy", out=tmp_path)
    training.save(tmp_path / "saved")
    best, saved, last = (
        u.load_model(tmp_path / name, "numpy") for name in ("best.safetensors", "saved", "last.safetensors")
    )
    assert np.array_equal(best.predict(X), training.predict(X))
    assert np.array_equal(saved.predict(X), training.predict(X))
    assert not np.allclose(last.predict(X), training.predict(X))
    assert best.layers[-1].weights is best.layers[-3].weights
    result = best.evaluate(training.data.test)
    assert (result.loss, result.accuracy) == pytest.approx(
        (training.decision.test.loss, training.decision.test.accuracy)
    )
    assert result.confusion.sum(axis=1).tolist() == np.bincount(Y[56:], minlength=10).tolist()


@pytest.mark.parametrize("name", NETWORKS)
def test_every_kind_of_layer_comes_back(tmp_path, name):
    shape, make = NETWORKS[name]
    x = np.random.default_rng(0).standard_normal(shape)
    training = u.Training(
        u.Dataset((x, x.sum(axis=tuple(range(1, x.ndim))))),
        [make(), u.Flatten(), u.FullyConnected(1)],
        u.Huber(),
        epochs=1,
    )
    training.fit("numpy")
    training.save(tmp_path / "model")
    assert np.array_equal(u.load_model(tmp_path / "model", "numpy").predict(x), training.predict(x))


def test_any_number_of_samples_takes_a_few_sets_of_kernels(cpu, monkeypatch):
    model = u.load_model(FORMAT_1, cpu)
    expected = model.predict(X)
    for count in (1, 2, 4):
        model.predict(X[:count])
    monkeypatch.setattr(cpu, "kernel", lambda *arguments: pytest.fail("compiled again"))
    for count in (1, 2, 3, 5, 8, 9, 33):
        assert_close(model.predict(X[:count]), expected[:count])


def test_sequences_and_reconstructions_are_scored_as_in_training(tmp_path):
    tokens = u.Sequences(Y.reshape(14, 5), 1 + Y[:14] % 5)
    for data, layers, loss in [
        (u.Dataset((tokens, tokens)), [u.Embedding(10, 3), u.LSTM(10)], u.SoftmaxCrossEntropy(ignore=3)),
        (u.Dataset(100 + 50 * X, normalize=True), [u.FullyConnected(64)], u.MeanSquaredError()),
    ]:
        training = u.Training(data, layers, loss, epochs=1)
        (epoch,) = training.fit("numpy")
        training.save(tmp_path / "model")
        result = (model := u.load_model(tmp_path / "model", "numpy")).evaluate(data.validation)
        assert (result.loss, result.accuracy) == pytest.approx((epoch["validation_loss"], epoch["validation_accuracy"]))
    errors = model.predict(data.validation.x) - data.validation.x
    assert (result.rmse, result.mae) == pytest.approx((np.sqrt((errors**2).mean()), np.abs(errors).mean()), 1e-4)


def rewritten(change):
    def write(path):
        snapshot = read_snapshot(FORMAT_1)
        change(snapshot.facts)
        Snapshot(snapshot.facts, snapshot.tensors).write(path)

    return write


def flipped(path):
    content = bytearray(FORMAT_1.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "can't be read: No such file"),
        (lambda path: path.mkdir(), "Name its best.safetensors"),
        (lambda path: path.touch(), "is truncated"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:500]), "is truncated or damaged"),
        (lambda path: path.write_bytes(FORMAT_1.read_bytes()[:-1]), "is truncated or damaged"),
        (flipped, "its checksum is wrong"),
        (lambda path: path.write_bytes(pickle.dumps(X)), "is not a safetensors file"),
        (lambda path: safetensors.numpy.save_file({"x": X}, path), "not a snapshot of veles-lite"),
        (
            lambda path: safetensors.numpy.save_file({}, path, {"veles_lite": '{"format": 99, "version": "9.0"}'}),
            "format 99, from veles-lite 9.0.*Upgrade",
        ),
        (rewritten(lambda facts: facts.pop("layers")), "aren't as veles-lite writes them"),
        (rewritten(lambda facts: facts["layers"][0].update(type="recorder")), "type 'recorder', which isn't built in"),
        (rewritten(lambda facts: facts["layers"][0]["settings"].update(pixels="1")), "pixels must be a whole number"),
    ],
)
def test_a_file_that_is_no_snapshot_is_explained(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(BadFormatError, match=message):
        u.load_model(tmp_path / "file", "numpy")


def test_a_layer_whose_arguments_cannot_be_saved_says_so(tmp_path):
    class Mapped(u.Layer):
        def __init__(self, function):
            super().__init__(force_numpy=True)
            self.numpy_forward = function

    training = u.Training(build().data, [Mapped(lambda x: x), u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=1)
    training.fit("numpy", out=tmp_path)
    with pytest.raises(VelesError, match="the 'function' of its Mapped was a function"):
        u.load_model(tmp_path / "best.safetensors", "numpy")


def test_a_snapshot_is_strict_json_with_the_settings_as_they_stand(tmp_path):
    layers = [u.FullyConnected(10), leaky := u.LeakyRelu(), u.Clip(-0.1)]
    training, leaky.leak = u.Training(MISLEADING, layers, u.SoftmaxCrossEntropy(), epochs=1), 0.9
    training.batch_size = np.int64(8)
    training.fit("numpy", np.int64(1), tmp_path)
    assert_close(u.load_model(tmp_path / "best.safetensors", "numpy").predict(X), training.predict(X))
    assert b"Infinity" not in (tmp_path / "best.safetensors").read_bytes()
    layers[0].bias.write(np.full(10, np.nan))
    with pytest.raises(VelesError, match="NaN or infinite"):
        training.save(tmp_path / "best.safetensors")
    with pytest.raises(BadFormatError, match="are for files"):
        training.evaluate((X, Y), split="test")


def test_shape_buckets_share_one_copy_of_the_weights(cpu, exact_sizes):
    data = u.Dataset((u.load_dataset("digits").train.x[:40], np.zeros((40, 500))))
    training = u.Training(data, [u.Conv(8), u.BatchNorm(), u.FullyConnected(500)], u.Huber())
    training.initialize(cpu)
    x, predictor = training.data.train.x, training.as_model().predictor
    expected = training.predict(x)
    with ThreadPoolExecutor(8) as threads:
        for count, result in enumerate(threads.map(lambda count: training.predict(x[:count]), range(1, 37)), start=1):
            assert_close(result, expected[:count])
    assert sorted(len(one.recorded.inputs[0].value) for one in predictor.function.programs) == [1, 2, 4, 8, 16, 32]
    programs = (program for one in predictor.function.programs for program in one.executable.programs([0]))
    assert len({array for program in programs for array in program.inputs if array.size >= 288 * 500}) == 1


def test_the_programs_of_a_model_are_bounded(monkeypatch):
    monkeypatch.setattr("veles_lite.transforms.cache.SPARE_BYTES", 0)
    data = u.Dataset((u.Sequences(np.ones((9, 2, 1))), np.zeros((9, 1))))
    training = u.Training(data, [u.GlobalAvgPooling()], u.Huber())
    training.initialize("numpy")
    for count, steps in np.ndindex(5, 5):
        assert (training.predict(np.ones((2**count, 12 * 2**steps, 1))) == 1).all()
    assert len(training.as_model().predictor.function.programs) == 16


def test_settings_that_were_assigned_later_are_saved_and_evaluated(tmp_path):
    conv, pool, loss = u.Conv(2), u.MaxPooling(1), u.SoftmaxCrossEntropy(ignore=1)
    loss.ignore = None
    conv.dilation, pool.kernel, loss.smoothing, loss.class_weights = (2, 2), (2, 2), 0.5, [1, 9] * 5
    training = u.Training(u.Dataset((X, Y), (X, Y)), [conv, pool, u.FullyConnected(10)], loss, epochs=1)
    (epoch,) = training.fit("numpy", out=tmp_path)
    for model in (training, u.load_model(tmp_path / "best.safetensors", "numpy")):
        assert_close(model.evaluate((X, Y)).loss, epoch["validation_loss"])


def test_a_call_sees_a_list_that_has_changed():
    loss, batch = u.SoftmaxCrossEntropy(class_weights=[1, 1]), (np.array([[0.0, 1], [0, 1]]), np.array([0, 1]))
    loss(*batch, "numpy")
    loss.class_weights = [1, 9]
    assert loss(*batch) == u.SoftmaxCrossEntropy(class_weights=[1, 9])(*batch, "numpy")


def test_a_units_own_form_of_a_setting_is_no_change():
    made = [case.make() for case in CASES]
    for unit in (unit for unit in made if isinstance(unit, u.Layer | u.Loss)):
        assert plain_settings(type(unit)(**current_arguments(unit))) == plain_settings(unit), unit
