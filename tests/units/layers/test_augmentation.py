"""What augmentation does to images, to their targets, and to the loss."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.onnx.test_export import check
from veles_lite import Unit, VelesError
from veles_lite import units as u
from veles_lite.testing import assert_close

RNG = np.random.default_rng(0)
# Each pixel holds its row and column, from the centre.
PLACES = np.broadcast_to(np.stack(np.mgrid[-6:7, -8:9], axis=-1), (200, 13, 17, 2)).astype(np.float32)
PHOTOS = RNG.random((200, 3, 4, 3), np.float32)
GEOMETRIC = [u.RandomFlip, u.RandomShift, u.RandomRotation, u.RandomResizedCrop]


def test_rotation_turns_about_the_centre(device):
    turned = u.RandomRotation(40)(PLACES, device)
    angles = np.arctan2(-turned[:, 6, 9, 0], turned[:, 6, 9, 1])
    assert 37 < np.degrees(angles).max() <= 40.001
    assert -37 > np.degrees(angles).min() >= -40.001
    cos, sin = np.cos(angles), np.sin(angles)
    matrices = torch.tensor(np.stack([cos, sin * 13 / 17, 0 * cos, -sin * 17 / 13, cos, 0 * cos], 1)).reshape(-1, 2, 3)
    images = torch.tensor(PLACES).permute(0, 3, 1, 2)
    expected = functional.grid_sample(
        images, functional.affine_grid(matrices, images.shape, False), align_corners=False
    )
    assert_close(turned, expected.permute(0, 2, 3, 1))


def test_crops_have_their_area_and_ratio_and_lie_inside(device):
    crops = u.RandomResizedCrop((0.2, 0.5), (0.5, 2))(PLACES, device)
    height, width = (crops[:, 7, 9] - crops[:, 6, 8]).T
    assert_close(np.quantile(height * width, [0, 0.5, 1]), [0.2, 0.35, 0.5], tolerance=0.05)
    assert_close(np.quantile(np.log2(width / height), [0, 1]), [-1, 1], tolerance=0.05)
    reach = np.abs(crops[:, 6, 8]) + np.stack([6.5 * height, 8.5 * width], axis=1)
    assert_close(reach.max(axis=0), [6.5, 8.5], tolerance=0.02)


@pytest.mark.parametrize(
    ("setting", "centre"),
    [
        ("brightness", lambda grey: 0),
        ("contrast", lambda grey: grey.mean(axis=(1, 2), keepdims=True)),
        ("saturation", lambda grey: grey),
    ],
)
def test_jitter_scales_each_image_about_a_centre(device, setting, centre):
    jitter = u.ColorJitter(**{"brightness": 0, "contrast": 0, "saturation": 0, setting: 0.4})
    middle = centre(PHOTOS @ np.array([[0.299], [0.587], [0.114]]))
    before, after = PHOTOS - middle, jitter(PHOTOS, device) - middle
    factors = (before * after).sum((1, 2, 3), keepdims=True) / (before**2).sum((1, 2, 3), keepdims=True)
    assert_close(after, factors * before)
    assert_close([factors.min(), factors.max()], [0.6, 1.4], tolerance=0.02)


def test_a_turn_of_hue_keeps_the_luminance(cpu):
    turned = u.ColorJitter(0, 0, 0, hue=0.3)(PHOTOS, cpu)
    assert_close(turned @ [0.299, 0.587, 0.114], PHOTOS @ [0.299, 0.587, 0.114])
    assert np.abs(turned - PHOTOS).mean() > 0.1


class Spy(Unit):
    """Copies arrays while it trains."""

    def __init__(self, training, arrays):
        super().__init__()
        self.arrays, self.seen = arrays, []
        self.link_from(training.loss).gate_block = ~training.loader.training

    def run(self):
        self.seen.append([np.array(array()) for array in self.arrays])


def test_masks_move_with_their_images(device):
    """The image is its mask, one-hot, so the identity is right wherever the two stay together."""
    masks = np.kron(RNG.integers(3, size=(12, 3, 3)), np.ones((1, 6, 6), int))
    x = np.eye(3, dtype=np.float32)[masks]
    (pick := u.Conv(3, 1).freeze())(x, "numpy")
    pick.weights.write(np.reshape([[0, 0, 0], [-9, 9, 0], [-9, 0, 9]], (1, 1, 3, 3)))
    pick.bias.write([9, 0, 0])
    layers = [*(kind() for kind in GEOMETRIC), pick.twin().freeze()]
    training = u.Training(u.Dataset((x, masks), (x, masks)), layers, u.SoftmaxCrossEntropy(), epochs=1, batch_size=12)
    layers[3].output.keep()
    spy = Spy(training, [layers[3].output.read, training.loader.output.read])
    (epoch,) = training.fit(device)
    assert np.abs(np.subtract(*spy.seen[0])).mean() > 0.1
    assert epoch["validation_loss"] < 0.001 < epoch["train_loss"] < 0.15  # with masks left behind it is above 5


@pytest.mark.parametrize("kind", GEOMETRIC)
def test_a_reconstruction_is_of_the_changed_image(cpu, kind):
    training = u.Training(u.Dataset(RNG.random((9, 6, 6, 1))), [kind(), u.Identity()], u.MeanSquaredError(), epochs=1)
    assert training.fit(cpu)[0]["train_loss"] == 0


@pytest.mark.parametrize(
    "layers", [lambda: [u.RandomFlip(), u.Conv(3, 1, 2)], lambda: [u.Conv(3, 1, 2), u.Mixup(), u.Mixup()]]
)
def test_what_would_leave_the_targets_behind_is_refused(layers):
    with pytest.raises(VelesError, match=r"can't move its target|mixed already"):
        u.Training(u.Dataset((PHOTOS, PHOTOS[:, ::2, ::2])), layers(), u.MeanSquaredError()).initialize("numpy")


def test_mixup_blends_the_loss_as_it_does_the_samples(device):
    labels = np.arange(20) % 4
    x = np.hstack([np.eye(20), RNG.random((20, 2))])  # the first columns show what was mixed
    layers = [u.Mixup(1.0), u.FullyConnected(4)]
    training = u.Training(u.Dataset((x, labels), (x, labels)), layers, u.SoftmaxCrossEntropy(), epochs=1, batch_size=8)
    spy = Spy(training, [layers[0].output.keep().read, layers[1].output.read, lambda: training.loss.value])
    training.fit(device)
    for (mixed, scores, loss), count in zip(spy.seen, (8, 8, 4), strict=True):
        assert len(mixed) == count
        assert ((mixed[:, :20] > 1e-6).sum(axis=1) == 2).all()
        soft = torch.tensor(mixed[:, :20] @ np.eye(4)[labels])
        assert_close(loss, functional.cross_entropy(torch.tensor(scores, dtype=float), soft).item())


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_mixups_shares_follow_the_beta_distribution(alpha):
    x = (np.arange(4000) < 2000).astype(np.float32)[:, None]
    drawn, expected = u.Mixup(alpha)(x, "numpy")[:2000, 0], RNG.beta(alpha, alpha, 10**5)
    quantiles = np.linspace(0.1, 0.9, 9)
    assert_close(np.quantile(drawn, quantiles), np.quantile(np.maximum(expected, 1 - expected), quantiles), "", 0.03)


def test_it_is_gone_from_prediction_and_export():
    layers = [*(kind() for kind in GEOMETRIC), u.ColorJitter(), u.Mixup(), u.FullyConnected(2)]
    training = u.Training(u.Dataset((PHOTOS, PHOTOS[:, 0, 0, :2])), layers, u.Huber(), epochs=1)
    training.fit("numpy")
    assert_close(training.predict(PHOTOS), layers[-1].twin()(PHOTOS, "numpy"))
    assert {node.op_type for node in check(training.as_model(), PHOTOS).graph.node} <= {
        "Reshape", "Flatten", "MatMul", "Add", "Gemm", "Identity"
    }  # fmt: skip
