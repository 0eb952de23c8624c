"""The bundled deep Q-network, and the world that it acts in."""

import numpy as np

from tests.workflows.test_bundled import figure, output_of
from veles_lite.testing import assert_close
from veles_lite.workflows.cartpole import SOLVED, CartPole


def test_a_push_moves_the_cart_one_way_and_tips_the_pole_the_other():
    world = CartPole(np.random.default_rng(0))
    world.state = np.zeros(4, np.float32)
    world.push(1)
    # At rest and upright, the equations of the cart and of the pole are linear in their accelerations.
    linear, angular = np.linalg.solve([[1.1, 0.05], [1, 2 / 3]], [10, 0])
    assert_close(world.state, 0.02 * np.array([0, linear, 0, angular]))
    for _ in range(10):
        world.push(1)
    assert world.has_fallen


def test_the_agent_learns_to_balance_the_pole(cpu):
    assert figure("on average", output_of("cartpole", device="cpu")) >= SOLVED
