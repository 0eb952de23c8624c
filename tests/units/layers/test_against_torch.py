"""Networks, losses and optimizers on float64 numpy, which every backend is held to, against PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.torch_twin import Twin, from_torch, to_torch
from veles_lite import Array
from veles_lite import units as u
from veles_lite.testing import assert_close

EXACT = 1e-11
IMAGES, SEQUENCES = (3, 6, 5, 4), (3, 7, 4)


def normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def across_branches():
    pool = u.MaxPooling(2)
    return u.Concat([pool, u.Conv(3, 1), u.Upsample(2)], [u.AvgPooling(2), u.Depooling(pool)])


def tied():
    dense = u.FullyConnected(4)
    return [dense, u.Tanh(), u.Merge(dense.twin(), [u.Sinusoid(), dense.twin()])]


NETWORKS = {
    "batch norm of images": (IMAGES, u.BatchNorm),
    "batch norm of sequences": (SEQUENCES, lambda: u.BatchNorm(0.3, 0.1)),
    "batch norm of rows": ((5, 3), u.BatchNorm),
    "frozen batch norm": (IMAGES, lambda: [u.Conv(2), u.BatchNorm().freeze()]),
    "layer norm": (IMAGES, u.LayerNorm),
    "group norm": (IMAGES, lambda: u.GroupNorm(2)),
    "group norm of sequences": (SEQUENCES, lambda: u.GroupNorm(4, epsilon=0.1)),
    "rms norm": (SEQUENCES, u.RMSNorm),
    "smooth activations": (IMAGES, lambda: u.Concat(u.Silu(), u.Mish())),
    "trained slopes": (IMAGES, u.PRelu),
    "local response, odd": (IMAGES, lambda: u.LocalResponseNorm(3, 0.7, 0.6, 1.5)),
    "local response, even": (SEQUENCES, lambda: u.LocalResponseNorm(2, 0.7)),
    "softmax": (IMAGES, u.Softmax),
    "reshaping": (IMAGES, lambda: [u.Flatten(), u.Reshape((-1, 3, 5)), u.Identity(), u.Conv(2, 2)]),
    "pad": (IMAGES, lambda: u.Pad(((1, 2), (0, 3)), value=-2)),
    "pad with edges": (IMAGES, lambda: u.Pad((2, 1), "edge")),
    "reflect a sequence": (SEQUENCES, lambda: u.Pad((3, 1), "reflect")),
    "crop": (IMAGES, lambda: u.Crop(((1, 2), (0, 3)))),
    "nearest": (IMAGES, lambda: u.Upsample((2, 3))),
    "bilinear": (IMAGES, lambda: u.Upsample((3, 2), "bilinear")),
    "aligned corners": (IMAGES, lambda: u.Upsample(3, "bilinear", align_corners=True)),
    "linear": (SEQUENCES, lambda: u.Upsample(2, "bilinear")),
    "global pools": (IMAGES, lambda: u.Concat(u.GlobalAvgPooling(), u.GlobalMaxPooling(), u.GlobalMinPooling())),
    "1-D conv": (SEQUENCES, lambda: [u.Conv(6, 3, 2, 2, 2, groups=2), u.Deconv(3, 3, 2, 1, output_padding=1)]),
    "1-D pools": (SEQUENCES, lambda: [u.MaxPooling(2, 1), u.AvgPooling(3, 2, 1), u.MinPooling(2, ceil_mode=True)]),
    "elman": (SEQUENCES, lambda: [u.Recurrent(5), u.Recurrent(2, "last")]),
    "lstm": (SEQUENCES, lambda: [u.LSTM(5), u.LSTM(2, "last", reverse=True)]),
    "gru": (SEQUENCES, lambda: [u.GRU(5, reverse=True), u.GRU(2, "last")]),
    "recurrent beside plain": (SEQUENCES, lambda: [u.Concat(u.LSTM(3), u.FullyConnected(2), []), u.GRU(3)]),
    "residual": (IMAGES, lambda: u.Residual(u.Conv(5, 3, 2, 1), u.Residual(u.BatchNorm()), shortcut=u.Conv(5, 1, 2))),
    "product": (SEQUENCES, lambda: u.Merge([], u.Sigmoid(), u.FullyConnected(4), [], mode="product")),
    "depooling across branches": ((2, 6, 4, 3), across_branches),
    "shared weights": (SEQUENCES, tied),
}


def assert_like_torch(network, x, inputs):
    network.input = Array(x)
    network.initialize("numpy")
    for seed, tensor in enumerate(network.state().values()):
        tensor.write(np.abs(normal(tensor.shape, seed)) / 3)
    twin = Twin(network.layers)
    network.run()
    dy = normal(network.output.shape, 1)
    dx, outputs = network.backward(dy), twin(inputs)
    outputs.backward(to_torch(dy))
    assert_close(network.output.read(), from_torch(outputs), "the output", EXACT)
    for label, ours, theirs in twin.gradient_pairs():
        # The gradient of a bias before a batch norm is zero but for rounding.
        assert_close(ours + 1, theirs + 1, label, EXACT)
    return dx, twin


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_matches(name):
    shape, make = NETWORKS[name]
    inputs = to_torch(x := normal(shape)).requires_grad_()
    dx, _ = assert_like_torch(u.Sequential(make()), x, inputs)
    assert_close(dx, from_torch(inputs.grad), "the input's gradient", EXACT)


def test_embedding_matches():
    tokens = np.array([[0, 4, 4], [2, 4, 0]], float)
    dx, twin = assert_like_torch(u.Sequential(u.Embedding(6, 3)), tokens, torch.tensor(tokens))
    assert len(twin.gradient_pairs()) == 1
    assert not dx.any()


def test_running_statistics_and_evaluation_match():
    ours, theirs = u.BatchNorm(0.3), torch.nn.BatchNorm2d(4, momentum=0.3).double()
    for seed in range(3):
        ours(x := 3 + 2 * normal(IMAGES, seed), "numpy")
        theirs(to_torch(x))
    assert_close(ours.running_mean.read(), theirs.running_mean, tolerance=EXACT)
    assert_close(ours.running_variance.read(), theirs.running_var, tolerance=EXACT)
    assert_close(ours(x, training=False), from_torch(theirs.eval()(to_torch(x))), tolerance=EXACT)


def cross_entropy(x, labels, class_weights=None, smoothing=0.0, ignore=-100):
    weights = class_weights and torch.tensor(class_weights, dtype=x.dtype)
    return functional.cross_entropy(x.movedim(-1, 1), labels, weights, ignore_index=ignore, label_smoothing=smoothing)


def focal(x, labels, gamma):
    log_p = -functional.cross_entropy(x.movedim(-1, 1), labels, reduction="none")
    return -((1 - log_p.exp()) ** gamma * log_p).mean()


def dice(x, labels, smooth):
    guess, truth = x.softmax(-1), functional.one_hot(labels)
    return 1 - ((2 * (guess * truth).sum((1, 2)) + smooth) / ((guess + truth).sum((1, 2)) + smooth)).mean()


def contrastive(x, alike, margin):
    distance = (x[:, 0] - x[:, 1]).norm(dim=-1)
    return (alike * distance**2 + (1 - alike) * (margin - distance).relu() ** 2).mean()


LABELS = np.random.default_rng(0).integers(4, size=IMAGES[:3])


@pytest.mark.parametrize(
    ("kind", "peer", "shape", "target", "settings"),
    [
        (u.MeanSquaredError, functional.mse_loss, IMAGES, normal(IMAGES, 1), {}),
        (u.MeanAbsoluteError, functional.l1_loss, IMAGES, normal(IMAGES, 1), {}),
        (u.Huber, functional.huber_loss, IMAGES, normal(IMAGES, 1), {"delta": 0.7}),
        (u.BinaryCrossEntropy, functional.binary_cross_entropy_with_logits, IMAGES[:3], LABELS / 3, {}),
        (u.Focal, focal, IMAGES, LABELS, {"gamma": 1.5}),
        (u.Dice, dice, IMAGES, LABELS, {"smooth": 0.5}),
        (u.Contrastive, contrastive, (6, 2, 3), LABELS[0, :, 0] % 2, {"margin": 2.0}),
        (u.SoftmaxCrossEntropy, cross_entropy, (3, 4), LABELS[:, 0, 0], {}),
        (u.SoftmaxCrossEntropy, cross_entropy, (3, 6, 4), LABELS[..., 0], {"ignore": 2}),
        (u.SoftmaxCrossEntropy, cross_entropy, (3, 6, 4), LABELS[..., 0], {"smoothing": 0.2}),
        (u.SoftmaxCrossEntropy, cross_entropy, IMAGES, LABELS, {"class_weights": [1, 0, 2, 0.5]}),
        (
            u.SoftmaxCrossEntropy,
            cross_entropy,
            IMAGES,
            LABELS,
            {"class_weights": [1, 3, 2, 5], "smoothing": 0.3, "ignore": 0},
        ),
    ],
)
def test_a_loss_matches(kind, peer, shape, target, settings):
    loss, x = kind(**settings), normal(shape)
    inputs = torch.tensor(x, requires_grad=True)
    expected = peer(inputs, torch.tensor(target), **settings)
    expected.backward()
    assert_close(loss(x, target, device="numpy"), expected.item(), tolerance=EXACT)
    assert_close(loss.backward(), inputs.grad, tolerance=EXACT)


schedulers = torch.optim.lr_scheduler
SCHEDULERS = {
    u.Cosine(0.1, 0.01): lambda peer: schedulers.CosineAnnealingLR(peer, 12, 0.01),
    u.Step(0.1, 2, 0.5): lambda peer: schedulers.StepLR(peer, 6, 0.5),
    u.OneCycle(0.1): lambda peer: schedulers.OneCycleLR(peer, 0.1, 12, cycle_momentum=False),
    u.Warmup(0.1, 2): lambda peer: schedulers.LinearLR(peer, 1 / 6, total_iters=5),
}


@pytest.mark.parametrize("schedule", SCHEDULERS, ids=str)
@pytest.mark.parametrize("clip_norm", [None, 3.0])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (u.SGD, {}),
        (u.SGD, {"momentum": 0.9, "weight_decay": 0.1}),
        (u.SGD, {"momentum": 0.9, "nesterov": True}),
        (u.Adam, {}),
        (u.Adam, {"betas": (0.5, 0.8), "weight_decay": 0.1}),
        (u.AdamW, {}),
        (u.RMSprop, {}),
        (u.RMSprop, {"alpha": 0.9, "momentum": 0.5, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_matches(kind, settings, clip_norm, schedule):
    ours, sizes = kind(schedule, clip_norm=clip_norm, **settings), (7, 3)
    ours.parameters, ours.steps_per_epoch, ours.epochs = [u.Tensor(normal(size)) for size in sizes], 3, 4
    parameters = [torch.tensor(normal(size)) for size in sizes]
    peer = getattr(torch.optim, kind.__name__)(parameters, 0.1, **settings)
    scheduler = SCHEDULERS[schedule](peer)
    for tensor in ours.parameters:
        tensor.gradient = Array(np.zeros(tensor.shape))
    ours.initialize("numpy")
    for step in range(12):
        for tensor, parameter in zip(ours.parameters, parameters, strict=True):
            tensor.gradient.write(normal(tensor.shape, step))
            parameter.grad = torch.tensor(normal(tensor.shape, step))
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(parameters, clip_norm)
        ours.run()
        peer.step()
        scheduler.step()
    for tensor, parameter in zip(ours.parameters, parameters, strict=True):
        assert_close(tensor.read(), parameter, tolerance=EXACT)


def test_on_plateau_matches():
    ours, peer = u.OnPlateau(0.1, 0.5, 1, floor=0.02), torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, history = schedulers.ReduceLROnPlateau(peer, factor=0.5, patience=1, min_lr=0.02), []
    for loss in [3, 2, 2.5, 1.9999, 2, 1, 1, 1, 1, 1, 1, 1]:
        history.append({"validation_loss": loss})
        scheduler.step(loss)
        assert ours.rate * ours.scale(history) == pytest.approx(peer.param_groups[0]["lr"])
    assert peer.param_groups[0]["lr"] == 0.02
