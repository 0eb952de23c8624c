"""Images are mirrored only where a trial shows that it helps."""

import numpy as np
import pytest

from veles_lite import units as u
from veles_lite.units.training.mirroring import MirroredTraining


def pictures(sides_matter):
    """In noise, a bright left or right half, or else a bright upper or lower one."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(600, 6, 6, 1)), np.arange(600) % 2
    x[y == 0, :3] += 0.5
    x[y == 1, 3:] += 0.5
    x = x.swapaxes(1, 2) if sides_matter else x
    return u.Dataset((x[:60], y[:60]), validation=(x[60:], y[60:]))


def training(data, flip=None, epochs=8, trial=None):
    layers, loss = [u.RandomFlip(), u.FullyConnected(2)], u.SoftmaxCrossEntropy()
    trial = trial or (lambda: training(data, flip=False))
    return MirroredTraining(data, layers, loss, u.Adam(0.05), epochs=epochs, flip=flip, trial=trial)


@pytest.mark.parametrize("sides_matter", [False, True])
def test_a_trial_decides_and_a_resumed_run_keeps_its_choice(tmp_path, sides_matter):
    history = (first := training(data := pictures(sides_matter))).fit("numpy", out=tmp_path)
    assert first.layers[0].horizontal != sides_matter
    assert history[-1]["validation_accuracy"] > 0.75
    assert data.notes["(mirrored)"].startswith("never" if sides_matter else "at random, since")
    resumed = training(data, epochs=9, trial=pytest.fail)
    assert len(resumed.fit("numpy", out=tmp_path, resume=True)) == 9
    assert resumed.layers[0].horizontal != sides_matter


@pytest.mark.parametrize("flip", [False, True])
def test_a_choice_needs_no_trial(flip):
    (chosen := training(pictures(sides_matter=True), flip, 1, pytest.fail)).fit("numpy")
    assert chosen.layers[0].horizontal == flip
