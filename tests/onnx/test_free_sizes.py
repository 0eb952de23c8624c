"""On cpu, one program runs a file for batches of any size and length, where its graph is the same for all."""

import numpy as np
import pytest

from tests.onnx.graphs import check_against_onnxruntime, model_from, normal, parsed
from veles_lite.errors import BadFormatError
from veles_lite.kernels.free_sizes import NotFreeError
from veles_lite.onnx.running.decisions import HostStep, require_steady
from veles_lite.testing import assert_close

CONSTANTS = {
    "words": normal(50, 8),
    "places": normal(100, 8),
    "numbers": np.arange(100)[None],
    "causal": np.tril(np.ones((100, 100), bool)),
    "zero": np.array([0]),
    "one": np.array([1]),
    "zeros": np.array([0, 0]),
    "forty": np.array([40]),
    "last": np.array([-1]),
    "low": np.array(-1e9, np.float32),
}
START = """g (int64[N, T] ids) => (float[N, A, B] y) {
    x = Gather(words, ids)
    t = Shape<start = 1>(ids)
"""
FREE = {
    "positions": "own = Slice(numbers, zero, t, one)  rows = Gather(places, own)  y = Add(x, rows)",
    "a cut of a table": "rows = Slice(places, zero, t, zero)  y = Add(x, rows)",
    "a mean": "y = ReduceMean(x, one)",
    "a causal mask": """keys = Transpose<perm = [0, 2, 1]>(x)  scores = MatMul(x, keys)  both = Concat<axis = 0>(t, t)
        seen = Slice(causal, zeros, both)  masked = Where(seen, scores, low)  weights = Softmax(masked)
        y = MatMul(weights, x)""",
    "twice the time": "both = Concat<axis = 1>(x, x)  y = Tanh(both)",
}
FIXED = {
    "the first steps": "first = Slice(x, zero, forty, one)  y = ReduceSum(first, one)",
    "the last step": "y = Slice(x, last, t, one)",
    "all but the first": "y = Slice(x, one, t, one)",
    "the batch's mean": "mean = ReduceMean(x, zero)  y = Sub(x, mean)",
}


BRANCH = """  y = If(c) <then_branch = a () => (float[N, A, B] u) {u = Neg(x)},
    else_branch = b () => (float[N, A, B] v) {v = Tanh(x)}>"""
DECISIONS = {
    "c = Equal(t, forty)": (3, 40),
    "rest = Mod(t, forty)  c = Equal(rest, zero)": (3, 40),
    "less = Sub(t, forty)  c = Equal(less, zero)": (3, 40),
    "n = Shape<end = 1>(ids)  c = Equal(n, forty)": (40, 3),
    "n = Shape<end = 1>(ids)  many = Mul(forty, forty)  c = Greater(n, many)": (1700, 2),
    "n = Shape<end = 1>(ids)  c = Greater(n, t)": (9, 4),
}


@pytest.mark.parametrize("decision", DECISIONS)
def test_a_graph_that_branches_on_a_size_is_right_on_both_sides(decision, cpu):
    checked(decision + BRANCH, cpu, [(2, 7), DECISIONS[decision]])


def test_predict_pads_no_batch_whose_size_decides(device):
    decision = "n = Shape<end = 1>(ids)  two = Add(one, one)  four = Mul(two, two)  c = Equal(n, four)"
    text, ids = f"{START}{decision}{BRANCH}}}", np.ones((3, 2), np.int64)
    assert_close(model_from(text, device=device, **CONSTANTS).predict(ids), np.tanh(CONSTANTS["words"][ids]))


def test_tables_that_grow_fast_are_traced_only_for_short_lengths(cpu):
    steps = [HostStep("Mul", [], [np.zeros((61, 61, 100))])]
    require_steady(steps, (23, 61), (128, 128))
    with pytest.raises(NotFreeError, match="too large a table"):
        require_steady(steps, (23, 61), (128, 256))


def checked(body, device, sizes):
    model, source = model_from(f"{START}{body}}}", device=device, **CONSTANTS), parsed(f"{START}{body}}}", **CONSTANTS)
    for size in sizes:
        check_against_onnxruntime(model, source, {"ids": np.random.default_rng(size).integers(-50, 50, size)})
    return model


@pytest.mark.parametrize("name", FREE)
def test_one_program_serves_all_sizes(name, cpu):
    model = checked(FREE[name], cpu, [(1, 2), (3, 7), (1, 64), (2, 61), (23, 17), (300, 3)])
    assert len([*model.session.free_functions]) == 1 and not model.session.function.programs


@pytest.mark.parametrize("name", FIXED)
def test_a_graph_that_differs_with_its_sizes_is_right_for_each(name, cpu):
    checked(FIXED[name], cpu, [(2, 3), (3, 70)])


def test_lengths_beyond_the_free_ones_run_too(cpu):
    checked(FREE["positions"], cpu, [(2, 5), (2, 1), (2, 100)])


def test_a_bad_index_is_found_in_any_piece(cpu):
    model, ids = checked(FREE["a mean"], cpu, [(1, 2)]), np.zeros((1000, 3), np.int64)
    for row in (0, 999):
        with pytest.raises(BadFormatError, match="Gather"):
            model.run({"ids": np.where(np.arange(1000)[:, None] == row, 50, ids)})
    assert not model.session.function.programs


@pytest.mark.parametrize("body", ["y = MatMul(x, w)", "s = MatMul(x, w)  y = Hardmax(s)"], ids=["layers", "graph"])
def test_a_repeated_run_checks_its_inputs_and_follows_the_weights(body, cpu):
    text, w, x = f"g (float[N, 3] x) => (float[N, 2] y) {{{body}}}", normal(3, 2), normal(4, 3)
    model = model_from(text, device=cpu, w=w)
    for given in (x, 2 * x[::-1], x[:2], x[:2]):
        check_against_onnxruntime(model, parsed(text, w=w), {"x": given})
    for bad, message in (({"x": x[:2, :2]}, "not 2×2"), ({"z": x[:2]}, "no input 'z'"), ([x[:2]], "takes a dict")):
        with pytest.raises(BadFormatError, match=message):
            model.run(bad)
    for array in model.layers[0].state().values():
        array.write(-array.read())
    check_against_onnxruntime(model, parsed(text, w=-w), {"x": x[:2]})
