"""Products and attention make only the rows that a slice keeps."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.test_producers import random
from tests.models.test_free_sizes import models, sequences
from veles_lite import jit, ops
from veles_lite import units as u
from veles_lite.compiler import executable
from veles_lite.ops.attending import Attention
from veles_lite.ops.products import MatMul
from veles_lite.testing import assert_close


@pytest.fixture
def steps_made(monkeypatch):
    """By each product and attention of the last graph that was compiled."""
    steps, narrow = [], executable.narrow_to_slices

    def noting(*arguments):
        graph = narrow(*arguments)
        steps[:] = [node.outputs[0].shape[1] for node in graph.nodes if isinstance(node.op, MatMul | Attention)]
        return graph

    monkeypatch.setattr(executable, "narrow_to_slices", noting)
    return steps


def block(x, **options):
    """Its products are those of the queries, of the keys, and after attention."""
    q, k = ((x @ random(n, 8)[:8] / 3).reshape(2, 9, 2, 4).swapaxes(1, 2) for n in (8, 9))
    y = x + ops.attention(q, k, k, **options).swapaxes(1, 2).reshape(x.shape) * ops.arange(9)[:, None]
    return y + ops.softmax(ops.tanh(y @ random(8, 8) + 1))


CUTS = {
    "the first step": (lambda x: block(x)[:, 0], [1, 9, 1, 1]),
    "later steps, masked": (lambda x: block(x, mask=random(9, 9))[:, 7:2:-2], [3, 9, 3, 3]),
    "first steps, causal": (lambda x: block(x, causal=True)[:, :3], [3, 9, 3, 3]),
    "the last step, causal": (lambda x: block(x, causal=True)[:, -1], [9, 9, 9, 1]),
    "most steps": (lambda x: block(x)[:, 1:], [9, 9, 9, 9]),
    "features": (lambda x: block(x)[..., :2], [9, 9, 9, 9]),
    "two different steps": (lambda x: (y := block(x))[:, 0] * y[:, 1], [9, 9, 9, 9]),
    "a step and the whole": (lambda x: (y := block(x))[:, :1] * y, [9, 9, 9, 9]),
}


@pytest.mark.parametrize("label", ["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CUTS)
def test_only_the_kept_steps_are_made(name, label, steps_made):
    (function, expected), x = CUTS[name], random(2, 9, 8)
    result = np.asarray(jit(function, device=open_backend(label))(x))
    assert sorted(steps_made) == sorted(expected)
    assert_close(result, np.asarray(jit(function, device="numpy")(x)))


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_a_classifier_of_texts_keeps_one_program_for_all_lengths(norm, cpu, steps_made):
    layers = [u.Embedding(9, 16), u.TransformerBlock(heads=2, norm=norm), u.FirstStep()]
    model, reference = models(cpu, layers, x := sequences(5, 12))
    for batch in (x, sequences(3, 40), sequences(1, 1)):
        assert_close(model.predict(batch), reference.predict(batch))
    assert steps_made.count(1) >= 4
    assert not model.predictor.function.programs
