"""Units and nested workflows on devices of their own."""

import numpy as np
import pytest

from tests.flow.test_workers import Doubler, loop, run
from veles_lite import DeviceError, Workflow
from veles_lite import units as u
from veles_lite.testing import assert_close
from veles_lite.units.layers.work import layer_work

X, Y = u.load_dataset("digits").train.take(np.arange(50))


def test_arrays_cross_both_ways(cpu, device):
    first, second, inner = Doubler(), Doubler(), Workflow()
    inner.end_point.link_from(second.link_from(inner.start_point).link_attrs(first, "output"))
    run(loop(3, first, inner.on_device(device))[0], cpu)
    assert (first.device, second.device) == (cpu, device)
    assert first.output.read().tolist() == [64] * 3


def test_a_block_trains_on_another_device_with_its_backward_pass(cpu, opencl):
    def trained(there, last):
        block = u.Sequential(u.FullyConnected(7), u.BatchNorm(), u.Tanh()).on_device(there)
        layers = [u.FullyConnected(9), u.Tanh(), block, u.FullyConnected(10).on_device(last)]
        training = u.Training(u.Dataset((X, Y)), layers, u.SoftmaxCrossEntropy(), u.SGD(0.1), epochs=2, batch_size=16)
        training.fit(cpu)
        return training

    spread, plain = trained(opencl, "numpy"), trained("cpu", "auto")
    homes = [[unit.device.backend for unit in (layer, layer_work(layer).backward)] for layer in spread.layers]
    assert homes == [["cpu"] * 2] * 2 + [["opencl"] * 2] * 3 + [["numpy"] * 2]
    assert {layer.device for layer in plain.layers} == {cpu}
    assert_close(spread.layers[0].weights.read(), plain.layers[0].weights.read())
    assert_close(spread.predict(X), plain.predict(X))


def test_a_device_that_is_not_there_is_named_with_its_unit():
    with pytest.raises(DeviceError, match=r"doubler1 \(Doubler\): There is no device 'gpu'"):
        run(loop(1, Doubler().on_device("gpu"))[0])
