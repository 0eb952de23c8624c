import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import ctc_loss

from veles_lite import BadFormatError, jit, value_and_grad
from veles_lite import units as u
from veles_lite.testing import assert_close

LABELS = [[1, 1, 2], [3], [2, 3, 2, 2], [1, 1]]
ROWS = np.int32([own + [-1] * (4 - len(own)) for own in LABELS])
SCORES = 2 * np.random.default_rng(0).standard_normal((4, 9, 5), np.float32)


def by_torch(scores, lengths, labels, blank=0):
    x = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    flat = torch.tensor([*itertools.chain(*labels)])
    loss = ctc_loss(x.log_softmax(-1).transpose(0, 1), flat, lengths, [*map(len, labels)], blank)
    return loss.item(), torch.autograd.grad(loss, x)[0].numpy()


@pytest.mark.parametrize("lengths", [None, [9, 1, 5, 3]], ids=["plain", "tight"])
@pytest.mark.parametrize("target", [ROWS, u.Sequences(LABELS)], ids=["rows", "sequences"])
def test_values_and_gradients_are_pytorchs(device, lengths, target):
    loss, (value, gradient) = u.CTC(), by_torch(SCORES, lengths or [9] * 4, LABELS)
    assert loss(u.Sequences(SCORES, lengths) if lengths else SCORES, target, device) == pytest.approx(value, 1e-5)
    assert_close(loss.backward(), gradient)


@pytest.mark.parametrize("scale", [0, 50], ids=["ties", "extreme"])
def test_another_blank_and_no_label_in_a_function(device, scale):
    labels, rows = [[0, 0], [], [1, 3], [2]], np.int32([[0, 0], [-1, -1], [1, 3], [2, -1]])
    value, gradient = jit(value_and_grad(lambda x, y: u.CTC(4)(x, y)), device=device)(scale * SCORES, rows)
    expected = by_torch(scale * SCORES, [9] * 4, labels, 4)
    assert float(value) == pytest.approx(expected[0], 1e-5)
    assert_close(gradient, expected[1])


def test_a_target_as_wide_as_the_scores_keeps_its_own_lengths():
    x, y = u.Sequences(SCORES[:2, :3], [3, 3]), u.Sequences([[1, 2, 3], [2]])
    assert u.CTC()(x, y, "numpy") == pytest.approx(by_torch(SCORES[:2, :3], [3, 3], [*y])[0], 1e-5)


@pytest.mark.parametrize(
    ("x", "target", "message"),
    [
        (u.Sequences(SCORES, [9, 1, 4, 2]), ROWS, "2 of its targets can't fit.*one more between two equal"),
        (SCORES, ROWS - 1, "can't fit|has the label"),
        (SCORES, ROWS[:, ::-1], "can't fit"),
        (SCORES[..., :3], ROWS, "classes 0 to 2"),
        (SCORES[:, 0], ROWS, r"\(batch, time, classes\)"),
    ],
)
def test_what_cannot_fit_is_refused(x, target, message):
    with pytest.raises(BadFormatError, match=message):
        u.CTC()(x, target, "numpy")


def test_a_training_names_the_sample_that_cannot_fit():
    data = u.Dataset(*[(SCORES[:, :4], u.Sequences(LABELS))] * 2)
    with pytest.raises(BadFormatError, match=r"sample 2 of the train set needs 5 steps, but its .* has 4"):
        u.Training(data, [u.Conv(5, 1)], u.CTC()).fit("numpy")


def spoken(count, seed):
    """Each label lasts for two or three noisy steps, and silence follows it."""
    random = np.random.default_rng(seed)
    labels = [random.integers(1, 4, random.integers(1, 4 + seed)) for _ in range(count)]
    frames = ([frame for label in own for frame in [label] * random.integers(2, 4) + [0]] for own in labels)
    sounds = [np.eye(4)[own] + random.normal(0, 0.1, (len(own), 4)) for own in frames]
    return u.Sequences(sounds), u.Sequences(labels)


def test_it_learns_to_transcribe_and_is_saved(cpu, tmp_path):
    data, (x, y) = u.Dataset(spoken(128, 0), spoken(20, 1)), spoken(20, 2)
    training = u.Training(data, [u.Conv(8, 3, padding=1), u.Tanh(), u.Conv(4, 1)], u.CTC(), u.Adam(0.05), epochs=20)
    training.fit(cpu, out=tmp_path)
    model = u.load_model(tmp_path / "best.safetensors", cpu)
    read = [[label for label, _ in itertools.groupby(own.argmax(-1)) if label] for own in model.predict(x)]
    assert read == [own.tolist() for own in y]
    assert model.evaluate((x, y)).loss < 0.1
    assert model.evaluate(data.validation).loss == pytest.approx(training.decision.best["validation_loss"], 1e-4)
