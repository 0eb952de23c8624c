"""Loops, branches and transforms in a user's forward: in snapshots without its class, and exported."""

import numpy as np
import pytest

from tests.models.test_travel import X, saved, stranger, without_classes
from veles_lite import grad, ops, value_and_grad
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units.networks.recorded import RecordedLayer


def with_a_net(self):
    u.Layer.__init__(self)
    self.net = u.Sequential(u.FullyConnected(6), u.Tanh())


def slopes(self, x):
    return x + grad(lambda x: ops.sum(self.net(x) ** 2))(x)


def slopes_of_trees(self, x):
    kept = []

    def energy(parts, factor, *, shift):
        kept.append(self.net(parts[10] * factor + shift))
        return ops.mean(kept[0] * parts[2]) * len(x), {"hidden": ops.sin(kept[0])}

    (_, aux), found = value_and_grad(energy, has_aux=True)({10: x, 2: x * x}, 3, shift=x[:, :1])
    return found[10] - found[2] + aux["hidden"] * kept[0]


FORWARDS = [slopes, slopes_of_trees]


def layers_with(forward):
    return [stranger(forward, __init__=with_a_net), u.Flatten(), u.FullyConnected(3)]


@pytest.mark.parametrize("forward", FORWARDS)
def test_without_its_class_it_predicts_and_trains_with_the_same_bits(tmp_path, monkeypatch, forward):
    first = saved(tmp_path / "first", layers_with(forward))
    expected = first.predict(X)
    assert not isinstance(u.load_model(tmp_path / "first", "numpy").layers[0], RecordedLayer)
    further = saved(tmp_path / "further", [u.load_model(tmp_path / "first", "numpy").network()]).predict(X)
    without_classes(monkeypatch)
    model = u.load_model(tmp_path / "first", "numpy")
    assert isinstance(model.layers[0], RecordedLayer)
    assert np.array_equal(model.predict(X), expected)
    assert_close(model.predict(X[:1]), first.predict(X[:1]))
    assert np.array_equal(saved(tmp_path / "again", [model.network()]).predict(X), further)
    assert np.array_equal(u.load_model(tmp_path / "again", "numpy").predict(X), further)
