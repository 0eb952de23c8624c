"""Layers that act otherwise in training: dropout, augmentation and batch norm."""

import numpy as np
import pytest

from tests.units.training.test_training import DATA, Call, losses
from veles_lite import units as u
from veles_lite.testing import assert_close

IMAGES = np.random.default_rng(0).random((400, 5, 6, 2), np.float32) + 1


@pytest.mark.parametrize("kind", [u.Dropout, u.RandomFlip, u.RandomShift])
def test_each_training_call_draws_anew_and_evaluation_changes_nothing(device, kind):
    layer, other = kind(), kind()
    first = layer(IMAGES, device)
    assert np.array_equal(layer(IMAGES, training=False), IMAGES)
    second = layer(IMAGES)
    assert not np.array_equal(first, second)
    assert np.array_equal([first, second], [other(IMAGES, "numpy"), other(IMAGES)])
    assert not np.array_equal(first, kind(name="another")(IMAGES, "numpy"))


def test_dropout_drops_its_share_independently_and_keeps_the_mean():
    layer = u.Dropout(0.3)
    y = np.stack([layer(np.ones((200, 200)), "numpy") for _ in range(5)])
    assert set(np.unique(y)) == {0, 1 / 0.7}
    assert y.mean() == pytest.approx(1, abs=0.01)
    for axis in range(3):
        assert abs(np.corrcoef(y.ravel(), np.roll(y, 1, axis).ravel())[0, 1]) < 0.01


def test_flips_come_in_all_four_ways():
    y = u.RandomFlip(vertical=True)(IMAGES, "numpy")
    counts = [(y == np.flip(IMAGES, axes)).all(axis=(1, 2, 3)).sum() for axes in [(), (1,), (2,), (1, 2)]]
    assert sum(counts) == len(y)
    assert min(counts) > 70


def test_shifts_come_in_every_size_and_bring_in_zeros():
    y, padded = u.RandomShift((1, 2))(IMAGES, "numpy"), np.pad(IMAGES, [(0, 0), (1, 1), (2, 2), (0, 0)])
    counts = [
        (y == padded[:, top : top + 5, left : left + 6]).all(axis=(1, 2, 3)).sum() for top, left in np.ndindex(3, 5)
    ]
    assert sum(counts) == len(y)
    assert min(counts) > 10


def test_batch_norm_of_values_far_from_zero(device):
    assert_close(u.BatchNorm()([[20000], [20001], [20002]], device)[:, 0], [-1.2247, 0, 1.2247])


def test_layer_norm_of_values_far_from_zero(device):
    assert_close(u.LayerNorm()([[20000, 20001, 20003]], device)[0], [-1.069, -0.2673, 1.3363])


def normalized(batch_size):
    layers = [u.FullyConnected(5), u.BatchNorm(), u.LayerNorm(), u.FullyConnected(10)]
    return u.Training(DATA, layers, u.SoftmaxCrossEntropy(), u.SGD(0.1), epochs=2, batch_size=batch_size)


def test_a_last_batch_of_one_sample_leaves_the_running_statistics_alone(device):
    training, seen = normalized(41), []
    watch = Call(lambda: seen.append((len(training.loader.indices.read()), training["norm1"].running_variance.read())))
    watch.link_from(training.loss)
    assert np.isfinite(losses(training.fit(device))).all()
    assert [rows for rows, _ in seen[:2]] == [41, 1]
    assert np.array_equal(seen[0][1], seen[1][1])


def test_validation_leaves_the_running_statistics_alone(device):
    training, seen = normalized(41), []
    watch = Call(lambda: seen.append((training.loader.split, training["norm1"].running_mean.read().tobytes())))
    watch.link_from(training.loss)
    training.fit(device)
    assert [split for split, _ in seen[:4]] == ["train", "train", "validation", "train"]
    assert seen[1][1] == seen[2][1] != seen[3][1]


def test_a_setting_that_is_assigned_takes_effect(device):
    flip, shift = u.RandomFlip(), u.RandomShift()
    assert not np.array_equal(shift(flip(IMAGES, device), device), IMAGES)
    flip.horizontal, shift.pixels = False, 0
    assert np.array_equal(shift(flip(IMAGES)), IMAGES)
