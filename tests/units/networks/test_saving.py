"""What a snapshot keeps of users' layers: their attributes, arguments, calls and frozen parts."""

import numpy as np
import pytest

from tests.models.test_travel import X, saved, stranger, without_classes
from veles_lite import Array, BadFormatError, ops, snapshot
from veles_lite import units as u
from veles_lite.migrations import migrated
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units.networks.recorded import RecordedLayer


def with_a_head(path, layer):
    return saved(path, [layer, u.Flatten(), u.FullyConnected(3)])


class Factor(u.Layer):
    def __init__(self):
        super().__init__()
        self.factor, self.limits, self.ready = 1.0, (0, 1), False

    def output_shape(self, shape):
        if not self.ready:
            self.ones, self.ready = np.ones(shape[1:]), True
        return shape

    def numpy_forward(self, x):
        return self.factor * x * self.ones

    def numpy_backward(self, dy):
        return self.factor * dy


class Wrapper(u.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return x + self.inner(x)


def test_assigned_attributes_come_back(tmp_path):
    layer = Factor()
    layer.factor, layer.limits = 3.0, (-np.inf, 2)
    training = with_a_head(tmp_path / "model", layer)
    model = u.load_model(tmp_path / "model", "numpy")
    assert (model.layers[0].factor, model.layers[0].limits) == (3.0, (-np.inf, 2))
    assert_close(model.predict(X), training.predict(X))


def with_kernels():
    factor = Factor()
    factor.factor = 2.0
    return u.Sequential(u.Conv(6, 1), factor)


@pytest.mark.parametrize("inner", [lambda: u.Conv(6, 1), lambda: Wrapper(u.Residual(u.Conv(6, 1))), with_kernels])
def test_a_layer_that_was_given_a_layer_loads_as_its_class(tmp_path, inner):
    training = with_a_head(tmp_path / "model", Wrapper(inner()))
    model = u.load_model(tmp_path / "model", "numpy")
    assert type(model.layers[0]) is Wrapper
    assert_close(model.predict(X), training.predict(X))


def test_a_layer_is_recorded_anew_when_what_it_read_has_changed(tmp_path, monkeypatch):
    layer = stranger(lambda self, x: x * self.factors)
    layer.factors = np.ones(6, np.float32)
    training = with_a_head(tmp_path / "model", layer)
    layer.factors = np.arange(6, dtype=np.float32)
    training.save(tmp_path / "model")
    assert sum(key.startswith("/constants/") for key in read_snapshot(tmp_path / "model").tensors) == 1
    without_classes(monkeypatch)
    assert_close(u.load_model(tmp_path / "model", "numpy").predict(X), training.predict(X))


def test_a_recorded_call_keeps_its_mode(tmp_path, monkeypatch):
    layer = stranger(lambda self, x: self.dropout(x, training=False))
    layer.dropout = u.Dropout(0.5)
    with_a_head(tmp_path / "model", layer)
    without_classes(monkeypatch)
    assert_close(u.load_model(tmp_path / "model", "numpy").layers[0](X, "numpy", training=True), X)


def test_a_forward_that_writes_its_state_needs_its_class_to_train(tmp_path, monkeypatch):
    def forward(self, x):
        if self.training:
            self.level.write(ops.mean(x)[None])
        return x - self.level

    layer = stranger(forward, STATE=("level",))
    layer.level = Array(np.zeros(1, np.float32))
    training = with_a_head(tmp_path / "model", layer)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "model", "numpy")
    assert_close(model.predict(X), training.predict(X))
    with pytest.raises(BadFormatError, match="can be trained only with its class"):
        model.layers[0](X, "numpy", training=True)


@pytest.mark.parametrize("has_classes", [True, False])
def test_each_part_stays_frozen_or_not(tmp_path, monkeypatch, has_classes):
    layer = Wrapper(u.Sequential(u.Conv(5, 1), u.Conv(6, 1))).freeze()
    layer.inner[1].freeze(False)
    with_a_head(tmp_path / "model", layer)
    if not has_classes:
        without_classes(monkeypatch)
    loaded = u.load_model(tmp_path / "model", "numpy").layers[0]
    assert isinstance(loaded, RecordedLayer) != has_classes
    assert [tensor.shape for tensor in loaded.parameters() if tensor.size] == [t.shape for t in layer.parameters()]
    assert len(layer.parameters()) == 2


def test_in_format_2_a_frozen_layers_parts_are_frozen():
    layers = [
        {"name": "own", "state": {}, "frozen": frozen, "parts": {"a": {"frozen": False}}} for frozen in (True, False)
    ]
    run = {"data": {"train": {"shape": [4]}}, "loader": {}, "decision": {}, "step": 0}
    facts, _ = migrated({"format": 2, "layers": layers, "run": run}, {})
    assert [layer["parts"]["a"]["frozen"] for layer in facts["layers"]] == [True, False]


def test_in_format_3_recorded_types_were_narrow():
    def layers(double, long):
        steps = [["astype", [{"value": 0}, {"dtype": double}], {}], ["zeros", [3], {"dtype": long}]]
        return [{"state": {}, "recording": {"steps": [*steps, ["astype", [{"value": 1}, "uint8"], {}]]}}]

    tensors = {"/constants/0/0": np.uint16([7]), "/constants/0/1": np.array([0.1])}
    facts, tensors = migrated({"format": 3, "layers": layers("float64", "int64"), "checkpoint": {"state": []}}, tensors)
    assert facts == {"format": 4, "layers": layers("float32", "int32"), "checkpoint": {"state": []}}
    assert [values.dtype for values in tensors.values()] == [np.int32, np.float64]


def test_a_recording_from_before_wide_integers_computes_as_it_did(tmp_path, monkeypatch):
    class Counting(u.Layer):
        def forward(self, x):
            counts = ops.astype(x, ops.uint8)
            return ops.astype(ops.sum(counts, 1, keepdims=True) - 300, ops.float32) + counts @ np.uint8([[9], [9]])

    x = np.float32([[100, 100], [1, 2]])
    training = u.Training(u.Dataset((x, x[:, 0]), (x, x[:, 0])), [Counting(), u.PRelu(slope=1)], u.MeanSquaredError())
    training.initialize("numpy")
    training.save(tmp_path / "old.safetensors")
    without_classes(monkeypatch)
    monkeypatch.setattr(snapshot, "migrated", lambda facts, tensors: migrated(facts | {"format": 3}, tensors))
    assert u.load_model(tmp_path / "old.safetensors", "numpy").predict(x).ravel().tolist() == [1700, -270]
