"""In prediction on a CPU, one launch takes both directions of a recurrent layer."""

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler.test_producers import LABELS, files_if_right, random
from veles_lite import ops
from veles_lite.ops.cells import GRUCell, LSTMCell
from veles_lite.ops.recurrence import Recur, recur

BOTH, ONE = "recurrent/both_ways.cl", "recurrent/forward.cl"


def direction(x, reverse, cell=LSTMCell, outputs=19, all_steps=True):
    """Each has weights of its own."""
    weights, bias = (random(rows, cell.GATES * outputs) * (0.2 - 0.5 * reverse) for rows in (outputs, 1))
    projected = x @ (random(x.shape[-1], cell.GATES * outputs) + reverse)
    memory = ops.zeros((cell.MEMORIES, len(x), outputs), x.dtype) + reverse
    return recur(
        Recur(cell, all_steps, reverse), projected, ops.astype(weights, x.dtype), bias[0] * cell.TWO_BIASES, memory
    )


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize(("samples", "cell", "all_steps"), [(1, LSTMCell, True), (71, GRUCell, False)])
def test_the_directions_share_a_launch(samples, cell, all_steps, label):
    def layer(x):
        back, last = direction(x, True, cell, all_steps=all_steps)
        return ops.tanh(back) @ random(19, 3), last, *direction(x, False, cell, all_steps=all_steps)

    files = files_if_right(layer, random(samples, 5, 4), label)
    assert files.count(BOTH) == (open_backend(label).target.shapes == "cpu")


def in_turn(x):
    return direction(ops.tanh(direction(x, False)[0]), True)


def of_other_sizes(x):
    return *direction(x, False), *direction(x, True, outputs=8)


@pytest.mark.parametrize("function", [in_turn, of_other_sizes])
def test_other_layers_keep_their_own(function):
    assert files_if_right(function, random(2, 5, 19)).count(ONE) == 2


@pytest.mark.slow
def test_in_doubles():
    x = random(3, 5, 4).astype(np.float64)
    assert BOTH in files_if_right(lambda x: (*direction(x, False), *direction(x, True)), x)
