"""An index that is out of range for a table of integers is an error, if its result counts."""

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import jit, ops, vmap
from veles_lite.compiler.executable import HostStep
from veles_lite.errors import BadFormatError
from veles_lite.units import Sequences

LABELS = ["numpy", "cpu", pytest.param("opencl-gpu", marks=pytest.mark.slow)]
TABLE, GOOD, BAD = np.int32([3, 0, 1, 2]), np.int32([1, -4, 3]), np.int32([1, 4, 3])


def in_a_while(table, i):
    return ops.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] + table[i[c[0] % 3]]), (0, 0))[1]


FAULTY = {
    "take": lambda table, i: table[i],
    "take_along_axis": lambda table, i: ops.take_along_axis(table > 0, i).sum(),
    "pairs": lambda table, i: table.reshape(2, 2)[i // 2, 0 * i],
    "in a product": lambda table, i: table[i].astype(ops.float32) @ ops.ones((3, 2)),
    "as an index": lambda table, i: ops.arange(4.0)[table[i]],
    "mapped": lambda table, i: vmap(lambda own: table[own])(i),
    "carried": lambda table, i: ops.scan(lambda total, own: (total + table[own], None), 0, i)[0],
    "stacked": lambda table, i: ops.scan(lambda _, own: (0, table[own]), 0, i)[1],
    "in a while": in_a_while,
    "in a test": lambda table, i: ops.while_loop(lambda n: table[i[1]] + n < 9, lambda n: n + 1, 0),
    "in a branch": lambda table, i: ops.cond(i[0] > 0, lambda: table[i], lambda: i),
}
MASKED = {
    "where": lambda table, i: ops.where(i < 4, table[table[i]] + 1, -1),
    "product": lambda table, i: (table[i] * (i < 4)).sum(),
    "and": lambda table, i: (i < 4) & (table[i] > 0),
    "or": lambda table, i: (i >= 4) | (table[i] > 0),
    "slice": lambda table, i: table[i][::2],
    "stacked": lambda table, i: ops.where(i < 4, FAULTY["stacked"](table, i), 0),
    "branch": lambda table, i: vmap(lambda own: ops.cond(own < 4, lambda: table[own], lambda: own))(i),
}


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", FAULTY)
def test_the_error_names_the_operation(label, name):
    compiled = jit(FAULTY[name], device=open_backend(label))
    before = np.asarray(compiled(TABLE, GOOD))
    with pytest.raises(BadFormatError, match=r"take.*: a computed index is out of range"):
        np.asarray(compiled(TABLE, BAD))
    np.testing.assert_array_equal(compiled(TABLE, GOOD), before)


@pytest.mark.parametrize("label", LABELS)
@pytest.mark.parametrize("name", MASKED)
def test_a_masked_result_is_no_error(label, name):
    compiled = jit(MASKED[name], device=open_backend(label))
    np.testing.assert_array_equal(compiled(TABLE, BAD), compiled(np.append(TABLE, np.int32(2)), BAD))


def test_padding_is_no_error():
    def looked_up(x):
        return ops.asarray(TABLE)[x - 10].astype(ops.float32)[..., None] @ ops.ones((1, 5))

    result = jit(lambda x: looked_up(x).sum((1, 2)), device="cpu")(Sequences([np.int32([10, 13]), np.int32([12])]))
    assert np.asarray(result).tolist() == [25, 5]


def test_the_last_step_of_sequences_needs_no_host():
    compiled = jit(lambda x: x[:, -1], device="cpu")
    assert np.asarray(compiled(Sequences([TABLE, GOOD]))).tolist() == [2, 3]
    (program,) = compiled.programs
    assert not any(isinstance(step, HostStep) for step in program.executable.steps(0))


@pytest.mark.parametrize(
    "known",
    [
        lambda i: i % 4,
        lambda i: ops.clip(i, -4, 3),
        lambda i: (i & 1) * 2 + 1,
        lambda i: ops.argmax(i),
        lambda i: i > 0,
    ],
)
def test_indices_that_are_known_to_be_in_range_need_no_host(known):
    compiled = jit(lambda table, i: table[known(i).astype(ops.int64)], device="cpu")
    compiled(TABLE, BAD)
    (program,) = compiled.programs
    assert not any(isinstance(step, HostStep) for step in program.executable.steps(0))
