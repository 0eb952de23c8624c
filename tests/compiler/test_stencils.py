"""Kernels that read through pads, rolls and concatenations: their values, and how few they are."""

import numpy as np
import pytest

from tests.backends import FORCED, open_backend
from tests.compiler.moves import Moves, input_for
from tests.compiler.stencils import STEPS, pulled_back, state_for
from veles_lite import grad, jit, ops
from veles_lite.parity.fused import FusedLayers
from veles_lite.parity.operations import Operations
from veles_lite.testing import assert_close, check_parity

QUICK = {"cpu": 8, "cpu-width8": 3, "cpu-width4": 3, "opencl-gpu": 1, "cuda": 3}


def runs():
    """Each backend gets other seeds."""
    for number, label in enumerate(dict.fromkeys([*QUICK, *FORCED])):
        for place in range(40):
            yield pytest.param(label, 1000 * number + place, marks=[pytest.mark.sweep] * (place >= QUICK.get(label, 0)))


def compare(seed, device, fuse):
    def make():
        return FusedLayers([Operations(lambda x: Moves(seed, ops).build(x[0])[None])], fuse)

    assert check_parity(make, device, input=input_for(seed)[None]) <= 1e-4


@pytest.mark.parametrize(("label", "seed"), list(runs()))
@pytest.mark.slow
def test_a_random_program_and_its_gradient_agree_with_the_reference(label, seed):
    for fuse in (True, False):
        compare(seed, open_backend(label), fuse)


@pytest.mark.parametrize("seed", range(30))
def test_the_reference_moves_values_as_numpy_does(seed):
    x = input_for(seed)
    assert_close(jit(lambda x: Moves(seed, ops).build(x), device="numpy")(x), Moves(seed, np).build(x))


def checked_launches(function, *arguments, device):
    compiled = jit(function, device=device)
    ours, expected = compiled(*arguments), jit(function, device="numpy:float64")(*arguments)
    for own, other in zip(leaves(ours), leaves(expected), strict=True):
        assert_close(own, other)
    (program,) = compiled.programs
    return [launch for step in program.executable.programs([0]) for launch in step.launches]


def passes(function, *arguments, device):
    """The launches that go over a field. The short one that finishes a sum isn't among them."""
    launches = checked_launches(function, *arguments, device=device)
    return [launch for launch in launches if any(array.size > 1000 for array in launch.arrays)]


def leaves(tree):
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, tuple) else [tree]


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("label", ["cpu", pytest.param("cuda", marks=pytest.mark.sweep)])
@pytest.mark.slow
def test_a_step_is_one_kernel_and_so_is_its_gradient(label, name):
    (step, _), device = STEPS[name], open_backend(label)
    # Smaller kernels would run as the stages of one.
    state, seeds = (state_for(name, 83, 117, seed) for seed in range(2))
    copies = name == "wave"  # its state is handed on
    assert len(passes(lambda state, rate: step(ops, state, rate), state, 0.1, device=device)) == 1 + copies
    assert len(passes(pulled_back(ops, grad, step), state, 0.1, seeds, device=device)) == 1


@pytest.mark.parametrize(
    ("shape", "kernel", "settings"),
    [
        ((2, 9, 21, 1), (3, 3), {"padding": 1}),
        ((1, 8, 40, 1), (2, 5), {}),
        ((3, 11, 19, 1), (3, 2), {"padding": ((4, 0), (1, 3)), "dilation": 2}),
        ((2, 37, 1), (4,), {"padding": 2}),
    ],
)
@pytest.mark.parametrize("convolve", [ops.conv, ops.conv_transpose])
def test_a_convolution_of_one_channel_is_generated(cpu, convolve, shape, kernel, settings):
    random = np.random.default_rng(0)
    x, weights = random.standard_normal(shape, np.float32), random.standard_normal((*kernel, 1, 1), np.float32)
    slope = grad(lambda x, weights: ops.sum(ops.sin(convolve(x, weights, **settings))))
    assert all(launch.file.startswith("generated/") for launch in checked_launches(slope, x, weights, device=cpu))


@pytest.mark.parametrize(
    "indices",
    [
        [*range(3, 20), 0, 1, 2],
        [-1, *range(20), 0, 0],
        [*range(5, 15)],
        [*range(12), 4, 5, 6],
        [*range(20)],
    ],
)
def test_a_lookup_of_neighbours_is_generated(cpu, indices):
    x = np.random.default_rng(0).standard_normal((20, 20), np.float32)
    slope = grad(lambda x: ops.sum(ops.sin(x[indices]) * x[:, indices].T))
    assert all(launch.file.startswith("generated/") for launch in checked_launches(slope, x, device=cpu))


def lstm_gates(sums, cell):
    let_in, keep, new, show = ops.split(sums, 4, axis=1)
    cell = ops.sigmoid(keep) * cell + ops.sigmoid(let_in) * ops.tanh(new)
    return ops.sigmoid(show) * ops.tanh(cell), cell


def test_a_cells_gates_are_one_kernel_and_so_are_their_gradients(cpu):
    random = np.random.default_rng(0)
    sums, cell, seed = (random.standard_normal((90, width), np.float32) for width in (400, 100, 100))
    pulled = grad(lambda sums, cell, seed: sum(ops.sum(y * seed) for y in lstm_gates(sums, cell)), argnums=(0, 1))
    assert len(passes(lstm_gates, sums, cell, device=cpu)) == 1
    assert len(passes(pulled, sums, cell, seed, device=cpu)) == 1


def test_a_long_chain_of_steps_is_not_copied_into_each_neighbour(cpu):
    def rolled(u):
        for _ in range(30):
            u = 0.5 * (ops.roll(u, 1, 0) + ops.roll(u, -1, 1))
        return u

    launches = passes(rolled, state_for("heat by rolls", 83, 117), device=cpu)
    assert max(len(launch.constants["STATEMENTS"].splitlines()) for launch in launches) < 2000


def test_a_view_with_memory_may_scatter_the_parts_of_a_pad(cpu):
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    y = jit(lambda x: ops.pad(x, 1).reshape(3, 32).T, device=cpu)(x)
    assert np.array_equal(y, np.pad(x, 1).reshape(3, 32).T)
