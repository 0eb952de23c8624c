"""Changes that users make to a Training must take effect, or be refused."""

import numpy as np
import pytest

from tests.units.training.test_training import DATA, Call, X, losses, small_cnn
from veles_lite import Array, BadFormatError, DeviceError, GraphError, Unit, Workflow
from veles_lite.testing import assert_close
from veles_lite.units import SGD, Backward, Dataset, FullyConnected, Layer, Relu, SoftmaxCrossEntropy, Tensor, Training


class Normalize(Unit):
    """Turns the zero rows of a partial batch into NaN."""

    def initialize(self, device):
        self.output = Array.zeros(self.input.shape)

    def run(self):
        x = self.input.read()
        with np.errstate(all="ignore"):
            self.output.write(x / x.max(axis=(1, 2, 3), keepdims=True))


def splice(training, first, second):
    unit = Normalize().link_from(training[first]).link_attrs(training[first], ("input", "output"))
    training[second].unlink_from(training[first]).link_from(unit).link_attrs(unit, ("input", "output"))
    return training


def test_stale_rows_stay_out_behind_a_users_unit(device):
    training = splice(small_cnn(), "loader", "conv1")
    assert np.isfinite(losses(training.fit(device))).all()
    with pytest.raises(GraphError, match="another unit stands between loader"):
        training.predict(X)


def test_a_link_that_changes_between_predictions_is_noticed():
    training = small_cnn()
    training.initialize("numpy")
    training.predict(X)
    training["dense1"].link_attrs(training["conv1"], ("input", "output"))
    with pytest.raises(GraphError, match="another unit stands between"):
        training.predict(X)


def test_a_unit_that_cuts_the_gradient_off_is_refused():
    with pytest.raises(GraphError, match=r"pool1_backward.*nothing before it writes the gradient"):
        splice(small_cnn(), "pool1", "dense1").initialize("numpy")


def test_a_users_unit_may_write_a_gradient(device):
    flow, layer = Workflow(), FullyConnected(2)
    layer.input = Array(np.ones((3, 4), np.float32))
    own_loss = Call(lambda: layer.output.gradient.write(np.ones((3, 2))))
    flow.end_point.link_from(Backward(layer).link_from(own_loss.link_from(layer.link_from(flow.start_point))))
    layer.output.gradient.keep()
    flow.initialize(device)
    flow.run()
    assert_close(layer.weights.gradient.read(), np.full((4, 2), 3.0))


def test_assigning_another_layers_weights_ties_them():
    def curve(tie):
        first = FullyConnected(10, bias=False)
        return losses(Training(DATA, [FullyConnected(10), first, tie(first)], SoftmaxCrossEntropy()).fit("numpy"))

    def by_assignment(first):
        second = FullyConnected(10, bias=False)
        second.weights = first.weights
        return second

    assert curve(by_assignment) == curve(FullyConnected.twin)


class Gain(Layer):
    """Doubles its input while training, as dropout would disturb it."""

    def __init__(self):
        super().__init__(force_numpy=True)
        self.gain = 1.0

    def numpy_forward(self, x):
        return x * self.gain * (1 + self.live.read()[1])


def test_prediction_sees_changed_settings_and_is_not_training(device):
    training = Training(DATA, [gain := Gain(), FullyConnected(10)], SoftmaxCrossEntropy(), epochs=1, batch_size=8)
    gain.gain = -3.0
    training.fit(device)
    x, y = DATA.test
    assert_close(-np.log(training.predict(x)[range(len(y)), y]).mean(), training.decision.test.loss)


def test_a_replaced_target_keeps_the_passes_sums(device):
    training = small_cnn(epochs=1)
    relabel = Call(lambda: setattr(relabel, "target", Array(training.loader.target.read())))
    relabel.target = Array.zeros([8], np.int32)
    training.loss.link_from(relabel.link_from(training.loader)).link_attrs(relabel, "target")
    assert_close(losses(training.fit(device, fuse=False)), losses(small_cnn(epochs=1).fit(device)))


def test_a_rate_assigned_during_a_run_takes_effect_at_once(device):
    training = small_cnn(optimizer=SGD(0.1))
    stop = Call(lambda: setattr(training.optimizer, "rate", 0)).link_from(training.decision)
    stop.gate_block = ~training.decision.epoch_ended
    assert len({epoch["validation_loss"] for epoch in training.fit(device)}) == 1


@pytest.mark.parametrize("wrap", [np.asarray, Array, Tensor])
def test_assigned_weights_are_the_start_and_are_trained(wrap):
    training, zeros = small_cnn(epochs=1), np.zeros((64, 10), np.float32)
    training["dense1"].weights = wrap(zeros)
    training.initialize("numpy")
    assert not training["dense1"].weights.read().any()
    training.run()
    assert training["dense1"].weights.read().any()


def test_weights_assigned_between_calls_are_used(device):
    layer, x = FullyConnected(2, bias=False), np.ones((3, 4), np.float32)
    layer.backward(layer(x, device))
    layer.weights = np.ones((4, 2), np.float32)
    assert_close(layer(x), np.full((3, 2), 4.0))
    assert_close(layer.backward(np.ones((3, 2))), np.full((3, 4), 2.0))


def test_weights_cannot_be_swapped_behind_the_optimizers_back():
    training = small_cnn()
    training.initialize("numpy")
    training["dense1"].weights = Tensor(training["dense1"].weights.read())
    with pytest.raises(GraphError, match=r"dense1.*Use weights.write"):
        training.run()


def test_the_backward_pass_follows_a_replaced_input(device):
    flow, layer = Workflow(), FullyConnected(2)
    layer.input = Array(np.ones((3, 4), np.float32))
    layer.output.gradient.write(np.ones((3, 2), np.float32))
    flow.end_point.link_from(Backward(layer).link_from(layer.link_from(flow.start_point)))
    flow.initialize(device)
    layer.input = Array(np.full((3, 4), 2, np.float32))
    flow.run()
    assert_close(layer.weights.gradient.read(), np.full((4, 2), 6.0))


def test_an_activation_cannot_inherit_another_functions_kernel(cpu):
    class Leaky(Relu):
        def function(self, x):
            return np.maximum(x, 0.1 * x)

    with pytest.raises(DeviceError, match="Leaky defines its function for numpy alone"):
        Leaky()(X, cpu)


def test_a_list_is_not_mistaken_for_two_samples():
    with pytest.raises(BadFormatError, match="pass a tuple"):
        Dataset([X, X])
