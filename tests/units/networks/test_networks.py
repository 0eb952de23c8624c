"""Branches, shared and frozen weights, and networks as layers."""

import json

import numpy as np
import pytest

from tests.units.training.test_training import DATA, Call, X, losses
from veles_lite import Array, Bool, GraphError, VelesError, Workflow, build_unit
from veles_lite import units as u
from veles_lite.flow.kernel_unit import launches_of
from veles_lite.flow.unit import wiring
from veles_lite.testing import assert_close
from veles_lite.units.layers.holdings import input_arrays

ROWS = np.random.default_rng(0).standard_normal((4, 3)).astype(np.float32)


def train(layers, optimizer=None, **options):
    options = {"epochs": 2, "batch_size": 8} | options
    return u.Training(DATA, layers, u.SoftmaxCrossEntropy(), optimizer or u.SGD(0.1), **options)


def branching():
    pool, conv = u.MaxPooling(2), u.Conv(4, padding=1, bias=False)
    return [
        u.RandomShift(1), u.Conv(4, padding=1), u.Tanh(),
        u.Residual(conv, u.BatchNorm(), u.Tanh(), u.Dropout(0.2), conv.twin()), u.Tanh(),
        u.Concat([pool, u.Residual(u.Depooling(pool), u.Conv(4, 2, 2)), u.Upsample()], []),
        u.FullyConnected(10),
    ]  # fmt: skip


def test_branches_become_units_of_the_graph():
    training = train([u.Sequential(u.Conv(2), u.Residual(u.Conv(2, 1), name="block")), u.FullyConnected(10)])
    assert [layer.name for layer in training.layers] == ["conv1", "conv2", "merge1", "dense1"]
    assert input_arrays(training["merge1"]) == [training["conv2"].output, training["conv1"].output]
    assert training["merge1_backward"].layer is training["merge1"] is training["block"][-1]
    training["block"].freeze()
    assert (training["conv1"].frozen, training["conv2"].frozen) == (False, True)


def test_a_branching_network_follows_the_float64_curve_with_fusion_and_reuse(kernel_device, share_everything):
    training, reference = train(branching()), train(branching())
    assert_close(losses(training.fit(kernel_device)), losses(reference.fit("numpy:float64")))
    assert len(launches_of([training["tanh2"], training["dropout1"]])) <= 2  # one draws the rows' keys
    assert wiring(training["tanh3"]).fused_into is training["conv3"]
    x, y = DATA.test
    assert_close(-np.log(training.predict(x)[range(len(y)), y]).mean(), reference.decision.test.loss)


def test_a_network_is_a_layer(device):
    first, second = u.FullyConnected(3), u.FullyConnected(3, bias=False)
    network = u.Sequential([first, u.Residual(second)])
    y, hidden = network(ROWS, device), ROWS @ first.weights.read() + first.bias.read()
    assert_close(y, hidden + hidden @ second.weights.read())
    assert_close(network.backward(y), (y + y @ second.weights.read().T) @ first.weights.read().T)
    assert_close(second.weights.gradient.read(), hidden.T @ y)
    assert_close(network.one(ROWS[1]), y[1])
    assert network.parameters() == [first.weights, first.bias, second.weights]
    second.weights = np.zeros((3, 3), np.float32)
    assert_close(network(ROWS), hidden)


def test_a_called_network_can_still_be_trained_and_then_is_called_in_evaluation():
    network = u.Sequential(u.Dropout(), u.BatchNorm(), u.FullyConnected(10))
    assert not np.array_equal(network(X, "numpy"), network(X))
    training = train(network)
    training.fit("numpy")
    for called in (network.twin(), network):
        assert_close(u.Softmax()(called(X, "numpy"), "numpy"), training.predict(X))


def test_nested_descriptions_rebuild_a_network():
    def make():
        pool = u.MaxPooling(2, name="outer")
        inner = u.Merge([pool, u.Depooling(pool)], u.Residual(u.Tanh(), shortcut=u.Conv(1, 1)), mode="product")
        return u.Sequential(u.Concat(inner, []), u.FullyConnected(10))

    description = json.loads(json.dumps(make().describe()))
    assert build_unit(description).describe() == description
    assert losses(train([description]).fit("numpy")) == losses(train(make()).fit("numpy"))


def test_frozen_layers_stay_and_pass_gradients_on(device):
    first, middle, last = (
        u.FullyConnected(9).freeze(),
        u.FullyConnected(9),
        u.Sequential(u.BatchNorm(), u.FullyConnected(10)),
    )
    training = train([first, middle, last.freeze()], u.SGD(0.1, weight_decay=0.1))
    training.initialize(device)
    before = {array: array.read() for layer in training.layers for array in layer.state().values()}
    training.run()
    assert {array for array, old in before.items() if not np.array_equal(old, array.read())} == {*middle.parameters()}
    assert not first.output.gradient.allocated
    first.freeze(False)
    training.fit(device)
    assert not np.array_equal(before[first.weights], first.weights.read())


def test_a_layer_has_its_own_rate_and_decay(device):
    def step(optimizer, **tuning):
        layer = u.FullyConnected(10).tune(**tuning)
        train([layer], optimizer, epochs=1).fit(device)
        return layer.weights.read()

    tuned = step(u.AdamW(0.1, weight_decay=0.0), rate_factor=0.25, weight_decay=2)
    assert_close(tuned, step(u.AdamW(0.025, weight_decay=2)))
    assert_close(step(u.SGD(0.1, weight_decay=0.5), weight_decay=0), step(u.SGD(0.1)))


def test_a_twin_is_tuned_by_itself():
    first = u.FullyConnected(10)
    train([first]).fit("numpy")
    before = first.weights.read()
    train([first.twin().tune(rate_factor=0)]).fit("numpy")
    assert np.array_equal(first.weights.read(), before)
    with pytest.raises(GraphError, match="share weights, but are tuned differently"):
        train(u.Merge(first.twin().tune(rate_factor=2), first.twin().tune(rate_factor=3))).initialize("numpy")


def by_hand(*units):
    flow = Workflow()
    last = flow.start_point
    for unit in [*units, flow.end_point]:
        last = unit.link_from(last)
    return flow


def scored(layer):
    loss = u.MeanSquaredError().link_attrs(layer, ("input", "output"))
    loss.target = Array(ROWS)
    return loss


def test_a_layer_frozen_after_its_optimizer_got_it_stays():
    layer, optimizer = u.FullyConnected(3), u.SGD(0.1)
    layer.input, optimizer.parameters = Array(ROWS), layer.parameters()
    flow, seen = by_hand(layer, scored(layer), u.Backward(layer), optimizer), []
    for frozen in (False, True):
        layer.freeze(frozen)
        flow.initialize("numpy")
        flow.run()
        seen.append(layer.weights.read())
    assert np.array_equal(*seen)


def test_a_share_that_comes_too_late_is_refused():
    layer = u.FullyConnected(3)
    layer.input = Array(ROWS)
    with pytest.raises(GraphError, match=r"loss2.*must come before backward1"):
        by_hand(layer, scored(layer), u.Backward(layer), scored(layer)).initialize("numpy")


def test_calls_follow_changed_settings():
    network = u.Sequential(dropout := u.Dropout())
    assert not np.array_equal(network(ROWS, "numpy"), ROWS)
    assert np.array_equal(network.one(ROWS), ROWS)
    dropout.probability = 0
    assert np.array_equal(network(ROWS, "numpy"), ROWS)


def test_two_losses_add_their_gradients(device):
    training = train([u.FullyConnected(10)], u.SGD(0.05))
    second = u.SoftmaxCrossEntropy().link_attrs(training.loss, "input", "target").link_from(training.loss)
    training.decision.unlink_from(training.loss).link_from(second)
    assert_close(losses(training.fit(device)), losses(train([u.FullyConnected(10)]).fit(device)))


@pytest.mark.parametrize("skipped", [[0, 0], [1, 0], [0, 1]])
def test_a_skipped_backward_pass_adds_nothing_stale(device, skipped):
    flow, first = Workflow(), u.FullyConnected(2, bias=False)
    last, layers, gates = flow.start_point, [first, first.twin()], [Bool(), Bool()]
    for scale, layer, gate in zip((1, 10), layers, gates, strict=True):
        layer.input = Array(scale * ROWS)
        layer.output.gradient.write(np.ones((4, 2), np.float32))
        last = u.Backward(layer).link_from(layer.link_from(last))
        last.gate_skip = gate
    flow.end_point.link_from(last)
    flow.initialize(device)
    flow.run()
    for gate, value in zip(gates, skipped, strict=True):
        gate.set(value)
    flow.run()
    assert_close(first.weights.gradient.read(), np.dot([1, 10], np.logical_not(skipped)) * ROWS.T @ np.ones((4, 2)))


def test_a_network_wired_by_hand_is_a_nested_workflow(device):
    def layers():
        return [u.Residual(u.FullyConnected(3), u.Tanh()), u.FullyConnected(1)]

    flow, network, loss = Workflow(), u.Sequential(layers(), name="net"), u.MeanSquaredError()
    network.input, loss.target = Array(ROWS), Array(np.zeros((4, 1), np.float32))
    loss.link_from(network.link_from(flow.start_point)).link_attrs(network, ("input", "output"))
    flow.end_point.link_from(u.Backward(network).link_from(loss))
    flow.initialize(device)
    flow.run()
    assert wiring(flow["net/tanh1"]).fused_into is (None if device.backend == "numpy" else flow["net/dense1"])
    wired = [tensor.gradient.read() for tensor in network.parameters()]
    network.backward(network(ROWS, "numpy") / 2)
    for gradient, tensor in zip(wired, network.parameters(), strict=True):
        assert_close(gradient, tensor.gradient.read())


def test_the_rate_falls_on_a_plateau(device):
    training, seen = train([u.FullyConnected(10)], u.SGD(u.OnPlateau(0.1, 0.0, 0)), epochs=4), []
    spoil = Call(lambda: training.decision.history[-1].update(validation_loss=1.0)).link_from(training.decision)
    watch = Call(lambda: seen.append(training["dense1"].weights.read().tobytes())).link_from(training.decision)
    spoil.gate_block = watch.gate_block = ~training.decision.epoch_ended
    training.fit(device)
    assert seen[0] != seen[1] == seen[2]


def twice():
    return u.Concat(relu := u.Relu(), relu)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: u.Sequential(), "needs at least one layer"),
        (lambda: u.Sequential(u.Relu(), u.Relu), r"layers\[1\] is the class Relu. Call it"),
        (lambda: u.Concat([u.Relu(), u.Tanh()]), "at least two branches, each an argument of its own"),
        (lambda: u.Merge([], "relu"), "branch 2 must be a Layer, not 'relu'"),
        (lambda: u.Merge([], [], mode="add"), "mode must be 'sum' or 'product', not 'add'"),
        (twice, r"stands in two places.*twin\(\)"),
        (
            lambda: u.Residual(u.Conv(3, 1)),
            "8×8×8×3 input from conv1 doesn't fit its 8×8×8×1 input from loader.*shortcut=",
        ),
        (lambda: u.Concat(u.Conv(3), []), "Only the last axis may differ"),
        (lambda: u.Reshape((5, -1)), "64 values, which don't make 5×-1"),
        (lambda: u.Reshape((-1, -1)), "at most one -1"),
        (lambda: u.Crop(4), "leaves nothing of its 8×8 input"),
        (lambda: u.Pad(1, "wrap"), "mode must be 'constant', 'edge' or 'reflect'"),
        (lambda: u.Dropout(1), "probability must be a number from 0 to below 1"),
        (lambda: u.LSTM(3), r"needs \(batch, time, features\)"),
        (lambda: [u.Reshape((8, 8)), u.Conv(2, (3, 1))], r"kernel \(3, 1\) is for images"),
        (lambda: [u.Reshape((8, 8)), u.LSTM(10)], 'steps="last"'),
        (lambda: u.Embedding(5, 2), "the train set holds 0.*whole numbers 0 to 4"),
        (lambda: [u.FullyConnected(10), u.Softmax()], "applies Softmax itself"),
        (lambda: [u.Reshape((8, 8)), u.GRU(10, "last", carry=True)], "batches don't continue each other"),
        (lambda: u.Conv(2).tune(rate_factor=-1), "rate_factor must be"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises(VelesError, match=message):
        train(make()).initialize("numpy")


def test_a_layer_serves_one_workflow():
    network = u.Sequential(u.FullyConnected(10))
    train(network)
    with pytest.raises(GraphError, match=r"belongs to another workflow.*twin\(\)"):
        train(network)
    assert train(network.twin()).layers[0].weights is network.layers[0].weights


def test_batch_norm_refuses_to_learn_from_single_values():
    with pytest.raises(VelesError, match="one value a channel"):
        train([u.FullyConnected(10), u.BatchNorm()], batch_size=1).initialize("numpy")
