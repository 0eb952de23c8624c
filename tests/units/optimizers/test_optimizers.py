"""Rules of one's own, moments, the rates that are planned ahead, and what a step launches."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.paper_device import H100, PaperDevice
from tests.backends import EVERY_SHAPE, open_backend
from veles_lite import Array, BadFormatError, GraphError, Target, Workflow, jit, ops
from veles_lite import units as u
from veles_lite.benchmark import NETS
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.flow.unit import wiring
from veles_lite.testing import assert_close, check_parity

TARGETS = {"cpu": Target("cpu", 8, 4, 4096, 2**19, 2**33, argument_limit=256), "gpu": H100}


class Adamax(u.Optimizer):
    moment_count = 2

    def corrections(self, step):
        return (1 / (1 - 0.9 ** (step + 1)),)

    def direction(self, gradient, moments, corrections):
        moments[0] += 0.1 * (gradient - moments[0])
        moments[1] = ops.maximum(0.999 * moments[1], abs(gradient) + 1e-8)
        return corrections[0] * moments[0] / moments[1]


class Lars(u.Optimizer):
    def update(self, weights, gradient, moments, corrections, rate, weight_decay):
        return weights - rate * ops.sqrt(ops.sum(weights * weights) / ops.sum(gradient * gradient)) * gradient


def with_tensors(optimizer, sizes=(3, 40)):
    rng = np.random.default_rng(0)
    optimizer.parameters = [u.Tensor(rng.standard_normal(size, np.float32)) for size in sizes]
    optimizer.steps_per_epoch, optimizer.epochs = 300, 2
    for tensor in optimizer.parameters:
        tensor.gradient = Array(rng.standard_normal(tensor.shape, np.float32))
    return optimizer


def ready(optimizer, device):
    with_tensors(optimizer).initialize(device)
    return optimizer


def assert_same_weights(actual, expected):
    for ours, theirs in zip(actual.parameters, expected.parameters, strict=True):
        assert_close(ours.read(), theirs.read())


def small_training(optimizer, ema):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((24, 5), np.float32), rng.integers(3, size=24)
    layers = [
        u.FullyConnected(1).tune(rate_factor=0.3),
        u.FullyConnected(4).tune(rate_factor=2, weight_decay=0.5),
        u.FullyConnected(3).tune(rate_factor=0.5, weight_decay=0),
    ]
    loss = u.SoftmaxCrossEntropy()
    return u.Training(u.Dataset((x, y), (x, y)), layers, loss, optimizer, epochs=2, batch_size=8, ema=ema)


@pytest.mark.parametrize(("ema", "fuse"), [(None, True), (0.5, True), (None, False)])
def test_a_rule_of_ones_own_trains_alike_on_numpy_and_cpu(ema, fuse):
    runs = [small_training(Adamax(u.Cosine(0.05), weight_decay=0.1, clip_norm=0.1), ema) for _ in range(2)]
    for training, label in zip(runs, ["cpu", "numpy"], strict=True):
        training.initialize(open_backend(label), fuse=fuse)
        training.run()
    assert_same_weights(*(training.optimizer for training in runs))
    history = runs[0].decision.history
    assert history[1]["validation_loss"] != history[0]["validation_loss"]
    assert_close(history[1]["validation_loss"], runs[1].decision.history[1]["validation_loss"])


@pytest.mark.parametrize("label", EVERY_SHAPE)
def test_a_rule_may_reduce_the_weights(label):
    assert check_parity(lambda: with_tensors(Lars(u.Step(0.1, 1))), open_backend(label), firings=3) <= 1e-4


@pytest.mark.parametrize(
    ("direction", "message"),
    [
        (u.Optimizer.direction, "Define direction"),
        (lambda self, gradient, moments, corrections: ops.stack([gradient, gradient]), "new weights of a 3 parameter"),
        (lambda self, gradient, moments, corrections: moments.pop(), "leaves 0 moments"),
    ],
)
def test_a_faulty_rule_is_refused(direction, message):
    kind = type("Faulty", (u.Optimizer,), {"moment_count": 1, "direction": direction})
    with pytest.raises(BadFormatError, match=message):
        ready(kind(0.1), "numpy")


def test_moments_are_read_and_written_stacked():
    first, second, plain = (ready(kind, "numpy") for kind in (u.RMSprop(0.1), u.RMSprop(0.1, 0.5), u.SGD()))
    first.run()
    second.run()
    second.write_moments(first.read_moments())
    for stack, tensor in zip(second.read_moments(), first.parameters, strict=True):
        assert_close(stack, [0.01 * tensor.gradient.read() ** 2, np.zeros(tensor.shape)])
    assert [stack.shape for stack in plain.read_moments()] == [(0, 3), (0, 40)]
    with pytest.raises(BadFormatError, match="parameter 1 must be 2×40, not 2×4"):
        second.write_moments([np.zeros((2, 3)), np.zeros((2, 4))])
    with pytest.raises(BadFormatError, match="trains 2 parameters, but got moments for 1"):
        second.write_moments([np.zeros((2, 3))])
    second.start_over()
    assert second.step == 0 and not any(stack.any() for stack in second.read_moments())


def count_uploads(device, monkeypatch):
    uploads, upload = [], device.upload
    monkeypatch.setattr(device, "upload", lambda buffer, values: uploads.append(upload(buffer, values)))
    return uploads


@pytest.mark.parametrize("is_brief", [False, True])
def test_rates_are_uploaded_once_in_512_steps(is_brief, monkeypatch):
    if not is_brief:
        monkeypatch.setattr("veles_lite.kernels.program._RUNS_BEFORE_BRIEF", 0)
    tested, reference = (ready(u.Adam(u.Cosine(0.01)), open_backend(label)) for label in ("cpu", "numpy:float64"))
    tested.run()
    uploads = count_uploads(tested.device, monkeypatch)
    for _ in range(599):
        tested.run()
    assert is_brief or len(uploads) == 2  # the table and the clock, which a brief run copies itself
    for _ in range(600):
        reference.run()
    assert_same_weights(tested, reference)


@pytest.mark.parametrize("label", EVERY_SHAPE)
def test_any_change_to_the_plan_takes_effect_at_the_next_step(label, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    both = [ready(u.Adam(u.Cosine(0.01)), open_backend(on)) for on in (label, "numpy")]
    changes = {2: ("epochs", 0.1), 7: ("rate", 0.2), 8: ("step", 1), 15: ("rate", u.OnPlateau(0.1, patience=0))}
    changes[17] = "history", [{"validation_loss": 1}, {"validation_loss": 2}]
    for optimizer in both:
        for step in range(20):
            if step in changes:
                setattr(optimizer, *changes[step])
            if step == 13:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(wiring(optimizer).program, "run", interrupt)
                    patch.setattr(wiring(optimizer), "shortcut", None)
                    optimizer.run()
            optimizer.run()
        assert optimizer.rate_at(0) == pytest.approx(0.01)
    assert_same_weights(*both)


def test_steps_inside_another_trace_stay_merged_and_planned(monkeypatch):
    def descent(device):
        rng, optimizer = np.random.default_rng(0), u.Adam(0.01)
        x, first, second, bias = (Array(rng.standard_normal(s, np.float32)) for s in [(6, 5), (5, 7), (7, 2), (2,)])
        optimizer.parameters = [first, second, bias]

        def two_steps():
            for _ in range(2):
                optimizer.minimize(ops.mean((ops.tanh(x @ first) @ second + bias) ** 2), [first, second, bias])

        step = jit(two_steps, device=device)
        for _ in range(20):
            step()
        return optimizer, step

    (tested, step), (reference, _) = (descent(open_backend(label)) for label in ("cpu", "numpy:float64"))
    assert_same_weights(tested, reference)
    assert tested.step == 40
    (compiled,) = step.programs
    (program,) = compiled.executable.programs([0])
    assert [launch.name for launch in program.launches].count("merged") == 2
    uploads = count_uploads(step.device, monkeypatch)
    for _ in range(10):
        step()
    assert uploads == []


def test_a_decay_that_keeps_changing_costs_no_trace():
    traces = []

    class Counted(u.SGD):
        def direction(self, gradient, moments, corrections):
            traces.append(None)
            return gradient

    optimizer = with_tensors(Counted(0.1), [3])
    optimizer.initialize("numpy")
    (tensor,) = optimizer.parameters
    expected = tensor.read()
    for step in range(1, 12):
        optimizer.weight_decay = 0.01 * step
        optimizer.run()
        expected = expected - 0.1 * (tensor.gradient.read() + 0.01 * step * expected)
    assert_close(tensor.read(), expected)
    assert len(traces) <= 3


@pytest.mark.parametrize("frozen", [True, False])
def test_freezing_or_unfreezing_during_a_run_is_refused(frozen):
    training = small_training(u.SGD(), None)
    training.layers[0].freeze(not frozen)
    with pytest.raises(GraphError, match="frozen or unfrozen"):
        training.fit("numpy", callback=lambda epoch: training.layers[0].freeze(frozen))


def test_weights_that_a_layer_makes_after_they_were_listed_are_trained():
    class Gain(u.Layer):
        def forward(self, x):
            return x * self.parameter("gains", x.shape[-1:], init=1.0)

    flow, layer, optimizer = Workflow(), Gain(), u.SGD(0.1)
    layer.input, optimizer.parameters = Array(np.ones((2, 3), np.float32)), layer.parameters()
    layer.output.gradient.keep()
    flow.end_point.link_from(optimizer.link_from(u.Backward(layer).link_from(layer.link_from(flow.start_point))))
    flow.initialize("numpy")
    layer.output.gradient.write(np.ones((2, 3)))
    flow.run()
    assert_close(layer.gains.read(), np.full(3, 0.8))


@pytest.mark.parametrize("shapes", TARGETS)
@pytest.mark.parametrize("elaborate", [False, True], ids=["plain", "clipped and tuned"])
@pytest.mark.parametrize("name", ["cnn", "resnet", "gpt"])
def test_a_step_takes_a_launch_for_40_parameters_or_more(name, elaborate, shapes):
    training = NETS[name].training(u.load_dataset("digits").train, steps=1)
    if elaborate:
        training.optimizer.clip_norm = 1.0
        for depth, layer in enumerate(training.layers):
            layer.tune(rate_factor=0.9**depth, weight_decay=0.1 * (depth % 3))
    training.initialize(PaperDevice(TARGETS[shapes]))
    names = [launch.name for launch in launches_of([training.optimizer])]
    clipping = ["square_chunks", "sum_chunks"] if elaborate else []
    assert names[: len(clipping)] == clipping and {*names[len(clipping) :]} == {"merged"}
    assert len(names) - len(clipping) <= -(-len(training.optimizer.parameters) // 40)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("clip_norm", [None, 1])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (u.SGD, {}),
        (u.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (u.Adam, {"weight_decay": 0.1}),
        (u.AdamW, {}),
        (u.RMSprop, {"momentum": 0.9}),
    ],
)
def test_every_rule_updates_in_place_in_one_loop(kind, settings, clip_norm, fuse):
    flow = Workflow()
    optimizer = with_tensors(kind(clip_norm=clip_norm, **settings), range(2, 30)).link_from(flow.start_point)
    flow.end_point.link_from(optimizer)
    flow.initialize(PaperDevice(TARGETS["cpu"]), fuse=fuse)
    *clipping, update = launches_of([optimizer])
    assert len(clipping) == (2 if clip_norm else 0)
    assert {*optimizer.parameters} <= {*update.updates} and not update.writes
    assert update.constants["STATEMENTS"].count("FOR_CHUNK") == 1


def test_launches_keep_to_the_limit_on_arguments():
    optimizer = with_tensors(u.Adam(clip_norm=1), range(1, 161))
    optimizer.initialize(PaperDevice(replace(H100, argument_limit=128)))
    counts = [launch.argument_count for launch in launches_of([optimizer])]
    assert len(counts) == 2 + 1 + 6 and max(counts) == 128
