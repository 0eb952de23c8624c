"""`check_parity` on functions of `ops`."""

from functools import partial

import numpy as np
import pytest

from veles_lite import Array, jit, ops
from veles_lite import units as u
from veles_lite.compiler import expressions, functions
from veles_lite.testing import MismatchError, check_parity


def plant(monkeypatch, operation, code):
    monkeypatch.setitem(functions._CODE, operation, code)
    monkeypatch.setattr(expressions, "code_of", functions.code_of.__wrapped__)


def wave(x, rate, steps=3):
    last, means = ops.scan(lambda u, _: (u + rate * ops.sin(ops.roll(u, 1) - u), ops.mean(u)), x, length=steps)
    return {"last": last, "more": (means, ops.argmax(last))}


@pytest.mark.parametrize("function", [wave, jit(wave), partial(wave, steps=2)], ids=["plain", "jit", "partial"])
def test_a_sound_function_passes(function, device):
    assert 0 < check_parity(function, device, x=np.linspace(1, 3, 21, dtype=np.float32), rate=0.1) < 1e-4


def test_a_wrong_result_is_named(cpu, monkeypatch):
    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError, match=r"wave on cpu: the result\['last'\] is"):
        check_parity(wave, cpu, x=(21,), rate=0.1, steps=2)


def test_a_wrong_gradient_is_named(cpu, monkeypatch):
    plant(monkeypatch, "cos", "({0})")
    with pytest.raises(MismatchError, match="on cpu: the gradient by y is"):
        check_parity(lambda x, y: x + ops.sin(y), cpu, x=(21,), y=(21,))


def test_other_kinds_of_argument(cpu):
    pixels = np.arange(60000, 60021, dtype=np.uint16)
    assert check_parity(lambda x: x // 7, cpu, x=pixels) == 0
    assert check_parity(lambda x: ops.exp(x), cpu, x=np.linspace(0, 1, 9)) < 1e-14
    assert check_parity(lambda x: ops.fft.fft(x["a"] * x["b"]), cpu, x={"a": (8,), "b": (8,)}) < 1e-5
    steps = u.Sequences([np.ones((2, 3), np.float32), np.ones((4, 3), np.float32) / 3])
    assert check_parity(lambda x: ops.tanh(x), cpu, x=steps) < 1e-5


def test_the_state_that_a_function_reaches_is_compared_and_put_back(cpu, monkeypatch):
    total = Array(np.ones(5, np.float32))

    def add(x):
        total.write(total + ops.sin(x))
        return x

    assert check_parity(add, cpu, x=(5,), firings=2) < 1e-5
    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError, match="its updated array 1"):
        check_parity(add, cpu, x=(5,))
    assert (total.read() == 1).all()


def test_a_function_that_calls_a_network(cpu):
    net = u.Sequential(u.FullyConnected(4), u.Tanh())
    assert 0 < check_parity(lambda x: net(x), cpu, x=(3, 5)) < 1e-5
    assert net(np.ones((3, 5), np.float32)).dtype == np.float32
