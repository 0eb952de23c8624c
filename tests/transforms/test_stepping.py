"""A language model's scores, a few steps at a time, are those of the whole sequence."""

import numpy as np
import pytest

from veles_lite import ops
from veles_lite import units as u
from veles_lite.models import generation
from veles_lite.ops.graph import ancestors
from veles_lite.ops.products import MatMul
from veles_lite.testing import assert_close
from veles_lite.workflows.char_lstm import pieces_of

STEPS = WIDTH = 16  # equal, so that no size tells the time from the features
DATA = pieces_of("the quick brown fox jumps over a lazy dog. " * 4, STEPS)


def noise(random, shape):
    return 0.3 * random.standard_normal(shape)


class Grouped(u.Layer):
    """Rotary positions of its own, two heads of keys for four of queries, and a bias by distance."""

    def forward(self, x):
        time = ops.arange(x.shape[1])
        angles = time[:, None] * np.array([1, 0.1], np.float32)

        def heads(name, count):
            return (
                (x @ self.parameter(name, (WIDTH, 4 * count), init=noise))
                .reshape(*x.shape[:2], count, 4)
                .swapaxes(1, 2)
            )

        def turned(y):
            a, b = ops.split(y, 2, axis=-1)
            return ops.concatenate([a * ops.cos(angles) - b * ops.sin(angles), b * ops.cos(angles) + a], axis=-1)

        k, v = (ops.repeat(y, 2, axis=1) for y in (turned(heads("k", 2)), heads("v", 2)))
        y = ops.attention(turned(heads("q", 4)), k, v, causal=True, mask=0.3 * (time - time[:, None]), scale=2.0)
        return x + y.swapaxes(1, 2).reshape(x.shape)


class Twice(u.Layer):
    """A table of positions, and one block that is used twice."""

    def __init__(self):
        super().__init__()
        self.block = u.TransformerBlock(2, causal=True)

    def forward(self, x):
        x = x + self.parameter("places", (2 * STEPS, WIDTH), init=noise)[: x.shape[1]]
        return ops.softmax(self.block(self.block(x)).reshape(-1, WIDTH)).reshape(x.shape)


class Mixing(u.Layer):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    def forward(self, x):
        return x + self.mix(x)


MIXES = {
    "shifted": lambda x: ops.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1],
    "summed": lambda x: ops.cumulative_sum(x, axis=1),
    "mean": lambda x: x.mean(1, keepdims=True),
    "transposed": lambda x: x.mT,
    "multiplied": lambda x: np.tril(np.ones((STEPS, STEPS), np.float32)) @ x,
    "not causal": lambda x: ops.attention(x[:, None], x[:, None], x[:, None])[:, 0],
}


def model_of(middle, device):
    layers = [u.Embedding(len(DATA.classes), WIDTH), middle, u.FullyConnected(len(DATA.classes))]
    (training := u.Training(DATA, layers, u.SoftmaxCrossEntropy(), epochs=1)).fit(device)
    return training.as_model()


def check_scores(model, counts):
    """Tells whether it cached."""
    tokens, generator = [*map(int, DATA.train.x[0])], model._generator
    with generator._scorer(STEPS) as scores_after:
        for count in counts:
            row = np.array([tokens[:count] + [0] * (STEPS - count)])
            assert_close(scores_after(tokens[:count]), model.predict(row, layer="dense1")[0, count - 1], tolerance=1e-5)
    return any(query.cache.arrays for query in generator._queries.values())


@pytest.mark.parametrize("make", [Grouped, Twice])
def test_users_layers_are_cached(make, device, monkeypatch):
    monkeypatch.setattr(generation, "_PROMPT_STEPS", 5)
    assert check_scores(model_of([make(), make()], device), [7, 8, 9, 14, 16])


@pytest.mark.parametrize("mix", MIXES)
def test_other_ways_to_mix_steps_run_anew(mix):
    assert not check_scores(model_of([u.TransformerBlock(2, causal=True), Mixing(MIXES[mix])], "numpy"), [3, 4, 16])


def test_only_keys_and_values_are_computed_for_each_step_of_a_prompt(monkeypatch):
    def noted(*given):
        y = real(*given)
        rows.append([node.outputs[0].shape[-2] for node in ancestors([y.node]) if isinstance(node.op, MatMul)])
        return y

    real, rows = generation.last_step, []
    monkeypatch.setattr(generation, "last_step", noted)
    next(model_of(u.TransformerBlock(2, causal=True), "numpy").generate("the quick"))
    assert sorted(rows[-1]) == [1] * 5 + [STEPS] * 2


def test_an_interrupted_first_call_leaves_the_cache_in_use(monkeypatch):
    def interrupted(*given):
        real(*given)
        raise KeyboardInterrupt

    model = model_of(u.TransformerBlock(2, causal=True), "numpy")
    real = model._generator._scores
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._generator, "_scores", interrupted)
        next(model.generate("the"))
    assert check_scores(model, [7, 8, 16])
