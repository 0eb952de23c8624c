"""The bundled physics-informed net, and the exact solution that it is held to."""

import numpy as np

from tests.workflows.test_bundled import figure, output_of
from veles_lite.testing import assert_close
from veles_lite.workflows.burgers import exact


def test_the_exact_solution_obeys_the_equation_and_its_conditions():
    x, t, step = np.linspace(-1, 1, 41), np.full(41, 0.4), 1e-4
    left, middle, right = (exact(x + shift, t, 0.02) for shift in (-step, 0, step))
    u_t = (exact(x, t + step, 0.02) - exact(x, t - step, 0.02)) / (2 * step)
    assert_close(u_t + middle * (right - left) / (2 * step), 0.02 * (left - 2 * middle + right) / step**2)
    assert_close(exact(x, 0 * t, 0.02), -np.sin(np.pi * x))
    assert abs(middle[[0, -1]]).max() < 1e-12


def test_the_net_finds_the_exact_solution(cpu):
    assert figure("exact solution by", output_of("burgers", "steps=1500", device="cpu")) < 1
