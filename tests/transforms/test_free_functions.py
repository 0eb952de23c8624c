"""Seeded random functions of (batch, time, features). One that gets a free program must be right at every size."""

import numpy as np
import pytest

from veles_lite import jit, ops
from veles_lite.testing import assert_close
from veles_lite.transforms.free_function import Form, FreeFunctions, Results


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / shape[0] ** 0.5


def heads(x):
    return ops.transpose(ops.stack([x, ops.tanh(x)], 2), (0, 2, 1, 3))


def merged(x):
    return ops.transpose(x, (0, 2, 1, 3)).reshape(len(x), x.shape[2], -1)


TABLE, TRIANGLE = weights(300, 1), np.tril(np.ones((300, 300), np.float32))
# Each takes (batch, time, features), and an earlier value of that shape.
KEEPING = [
    lambda x, y: x @ weights(x.shape[2], 5),
    lambda x, y: ops.maximum(x @ weights(x.shape[2], 33), 0),
    lambda x, y: ops.tanh(x) * y.mean(2, keepdims=True),
    lambda x, y: ops.concatenate([x, y], 2),
    lambda x, y: ops.concatenate([x, -x], 1)[:, x.shape[1] :],
    lambda x, y: ops.concatenate([x, -x], 1)[:, ::2],
    lambda x, y: ops.concatenate([x.mT, y.mT], 1)[:, 1:].mT,
    lambda x, y: x - x.mean(1, keepdims=True),
    lambda x, y: x - x.max((1, 2), keepdims=True),
    lambda x, y: x + x[:, :1],
    lambda x, y: x + x[:, 1:2, ::-1],
    lambda x, y: ops.softmax(x.mT).mT,
    lambda x, y: ops.softmax(x),
    lambda x, y: ops.softmax(x @ x.mT) @ y,
    lambda x, y: ops.tanh(x @ (x.mT @ y) / x.shape[1]),
    lambda x, y: merged(ops.attention(heads(x), heads(x), heads(y), causal=True)),
    lambda x, y: ops.tanh(TRIANGLE[: x.shape[1], : x.shape[1]] @ x),
    lambda x, y: x + TABLE[: x.shape[1]],
    lambda x, y: x * ops.cos(ops.arange(x.shape[1]))[:, None],
    lambda x, y: x + ops.take(TABLE, ops.astype(x[..., 0] > 0, ops.int32), axis=0),
    lambda x, y: ops.take(x, np.array([0, 0, -1]), axis=2),
    lambda x, y: ops.tanh(x.mT.reshape(x.shape)),
    lambda x, y: ops.swapaxes(ops.swapaxes(x, 0, 1) @ weights(x.shape[2], 17), 0, 1),
    lambda x, y: ops.repeat(x, 2, 1).reshape(len(x), x.shape[1], -1),
]
CHANGING = [
    lambda x, y: x[:, ::-1],
    lambda x, y: x + x[:, -1:],
    lambda x, y: x + x[:, :100].sum(1, keepdims=True) / 9,
    lambda x, y: x / x.shape[1] ** 0.5,
    lambda x, y: x + np.linspace(0, 1, x.shape[1])[:, None],
    lambda x, y: x + x[:1],
    lambda x, y: ops.swapaxes(x, 0, 1).reshape(x.shape),
]


def function_of(steps):
    def function(x):
        earlier = x
        for step in steps:
            x, earlier = step(x, earlier)[..., :40], x
        return x

    return function


def has_a_free_program(function, features, device):
    beside, reference = jit(function, device=device), jit(function, device="numpy")
    forms = [Form((None, features), np.dtype(np.float32))]
    free = FreeFunctions(beside).get("", lambda inputs: Results([function(*inputs)]), forms, [256])
    for rows, steps in ((1, 2), (2, 3), (3, 16), (1, 33), (23, 61), (2, 256), (150, 5)) if free else ():
        if free.program.serves(rows, steps):
            x = np.random.default_rng(rows).standard_normal((rows, steps, features), np.float32)
            assert_close(free.program(x)[0], np.asarray(reference(x)), f"{rows} × {steps}")
    return free is not None


@pytest.mark.parametrize("steps", [KEEPING[start : start + 4] for start in range(0, len(KEEPING), 4)])
def test_these_are_free(steps, cpu):
    assert has_a_free_program(function_of(steps), 6, cpu)


@pytest.mark.parametrize("step", CHANGING)
def test_these_are_not(step, cpu):
    assert not has_a_free_program(function_of([step]), 6, cpu)


@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.sweep] * (n > 5)) for n in range(300)])
def test_random_functions(seed, cpu):
    random = np.random.default_rng(seed)
    assert has_a_free_program(function_of(random.choice(KEEPING, 3)), int(random.choice([2, 3, 16, 23, 40])), cpu)
