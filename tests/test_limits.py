"""What a file describes gets the checks of a user's call, and its memory and work are bounded beforehand."""

import random
import tracemalloc

import numpy as np
import pytest

from tests.damage import damage_snapshot
from tests.releases import second_release
from tests.units.layers.own_layers import Gain
from veles_lite import BadFormatError, VelesError, limits, ops
from veles_lite import units as u
from veles_lite.models.queries import Query
from veles_lite.snapshot import Snapshot, read_snapshot
from veles_lite.testing import assert_close

X = np.random.default_rng(0).random((8, 4, 4, 1), np.float32)
BATCH, LAST = {"size": [0, 0, 1]}, {"value": -1}


def stored(path, layer, edit=lambda entry: None):
    training = u.Training(
        u.Dataset((X, np.arange(8) % 2)), [layer, u.Flatten(), u.FullyConnected(2)], u.SoftmaxCrossEntropy()
    )
    training.initialize("numpy")
    training.save(path := path / "model.safetensors")
    snapshot = read_snapshot(path)
    edit(snapshot.facts["layers"][0])
    snapshot.write(path)
    return path


def with_steps(path, *steps):
    def edit(entry):
        entry["type"] = "Undefined"
        entry["recording"]["evaluation"] = {"steps": [[name, rest, {}] for name, *rest in steps], "result": LAST}

    return stored(path, Gain(), edit)


def shape(*sizes):
    return {"tuple": [*sizes]}


def refused_cheaply(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(VelesError, match=message):
            u.load_model(path, "numpy")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("layer", "settings"),
    [
        (lambda: u.AvgPooling(2), {"padding": 40_000_000}),
        (lambda: u.Conv(1, 1), {"padding": 40_000, "stride": 40_000}),
        (lambda: u.MaxPooling(2), {"kernel": 30_000, "padding": 14_999}),
        (lambda: u.Pad(1), {"padding": 40_000_000, "mode": "edge"}),
        (u.Upsample, {"factor": 10**8}),
        (u.LocalResponseNorm, {"size": 10**9 + 1}),
    ],
)
def test_settings_that_ask_for_too_much(tmp_path, layer, settings):
    refused_cheaply(stored(tmp_path, layer(), lambda entry: entry["settings"].update(settings)), "the file asks for")


def test_a_join_of_too_many_inputs(tmp_path):
    snapshot = read_snapshot(path := stored(tmp_path, u.Residual(u.Tanh())))
    next(layer for layer in snapshot.facts["layers"] if "count" in layer["settings"])["settings"]["count"] = 2**31
    snapshot.write(path)
    refused_cheaply(path, "inputs of one layer")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([("with_shape", LAST, shape(BATCH, 20_000, 1))], "values don't make"),
        ([("with_shape", LAST, shape(BATCH, 15))], "values don't make"),
        ([("arange", 10**9)], "entries along one axis"),
        ([("tile", LAST, shape(1, 10**4, 10**4, 1))], "intermediate results"),
        ([("ones", shape(5000, 5000)), ("matmul", LAST, LAST)], "the file asks for"),
        ([("ones", shape(4000, 4000)), *[("exp", LAST)] * 500], "multiply-adds"),
    ],
)
def test_recorded_steps_that_do_not_fit_or_ask_for_too_much(tmp_path, steps, message):
    refused_cheaply(with_steps(tmp_path, *steps), message)


def test_the_number_of_operations_is_bounded_and_a_trusted_file_may_have_more(tmp_path, monkeypatch):
    path = with_steps(tmp_path, *[("abs", LAST)] * 150)
    monkeypatch.setattr(limits, "_OPERATIONS", 100)
    with pytest.raises(VelesError, match=r"operations.*set VELES_LITE_FILE_LIMITS"):
        u.load_model(path, "numpy")
    monkeypatch.setenv("VELES_LITE_FILE_LIMITS", "10")
    assert u.load_model(path, "numpy").predict(X).shape == (8, 2)
    monkeypatch.setenv("VELES_LITE_FILE_LIMITS", "off")
    with pytest.raises(VelesError, match="must be a whole number"):
        u.load_model(path, "numpy")


class Spread(u.Layer):
    def forward(self, x):
        return ops.max(ops.tile(x, (1, 1, 1, 20_000)) + 1, axis=-1)


def test_a_batch_past_the_limits_runs_in_pieces_and_users_own_code_has_none(tmp_path, monkeypatch):
    path = stored(tmp_path, Spread())
    whole = u.load_model(path, "numpy").predict(X)
    monkeypatch.setattr(limits, "_LEAST_VALUES", 2 * 10**6)
    monkeypatch.setattr(limits, "_GROWTH", 1)
    assert_close((model := u.load_model(path, "numpy")).predict(X), whole)
    with pytest.raises(limits.LimitError):
        model.predictor.run({"": X}, Query())
    monkeypatch.setattr(limits, "_LEAST_VALUES", 1)
    assert Spread()(X, "numpy").shape == (8, 4, 4)


@pytest.mark.parametrize("name", ["timed", "batched", "onnx-layers"])
def test_random_edits_work_or_are_refused(tmp_path, name):
    """A short run of what fuzz_readers.py does at length."""
    refusals = 0
    for seed in range(30):
        path = tmp_path / f"{seed}.safetensors"
        damage_snapshot(second_release.FOLDER / f"{name}.safetensors", path, random.Random(seed))
        try:
            u.load_model(path, "numpy").predict(second_release.TRAININGS[name][1])
        except VelesError:
            refusals += 1
    assert 0 < refusals < 30


def test_a_snapshot_refuses_more_text_than_its_file_can_hold(tmp_path):
    with pytest.raises(BadFormatError, match="TRANSIENT"):
        Snapshot({"log": "x" * 10**8}, {}).write(tmp_path / "last.safetensors")
