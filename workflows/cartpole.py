"""Reinforcement learning: a deep Q-network learns to balance a pole on a cart, in a plain loop of `jit` functions."""

import math
from collections import deque

import numpy as np

from veles_lite import BadFormatError, Device, Unit, Workflow, jit, ops
from veles_lite.units import Adam, FullyConnected, Relu, Sequential

LONGEST_EPISODE, SOLVED, SCORED_EPISODES = 200, 190, 10
DISCOUNT, BATCH_SIZE, HIDDEN = 0.98, 64, 64
EXPLORING_STEPS, STEPS_BETWEEN_COPIES = 3000, 100


class CartPole:
    """The equations of Barto, Sutton and Anderson (1983), without friction, in Euler steps of 20 ms."""

    GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, FORCE, SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02

    def __init__(self, random: np.random.Generator) -> None:
        self.state = random.uniform(-0.05, 0.05, 4).astype(np.float32)
        """The cart's position and speed, and the pole's angle and its rate."""

    def push(self, to_the_right: int) -> None:
        _, speed, angle, spin = self.state.tolist()
        sin, cos, mass = math.sin(angle), math.cos(angle), self.CART_MASS + self.POLE_MASS
        force = (self.FORCE if to_the_right else -self.FORCE) + self.POLE_MASS * self.HALF_LENGTH * spin**2 * sin
        inertia = self.HALF_LENGTH * (4 / 3 - self.POLE_MASS * cos**2 / mass)
        angular = (self.GRAVITY * sin - cos * force / mass) / inertia
        linear = (force - self.POLE_MASS * self.HALF_LENGTH * angular * cos) / mass
        self.state = self.state + self.SECONDS * np.array([speed, linear, spin, angular], np.float32)

    @property
    def has_fallen(self) -> bool:
        return bool(abs(self.state[0]) > 2.4 or abs(self.state[2]) > math.radians(12))


class Agent:
    """Double Q-learning: `net` picks the next action, and an older copy of it says what that is worth."""

    def __init__(self, rate: float, device: Device | str) -> None:
        self.net, self.older = (
            Sequential(FullyConnected(HIDDEN), Relu(), FullyConnected(HIDDEN), Relu(), FullyConnected(2))
            for _ in range(2)
        )
        self.optimizer = Adam(rate)
        self.act, self.learn = jit(self._act, device=device), jit(self._learn, device=device)

    def _act(self, state: ops.Value) -> ops.Value:
        return ops.argmax(self.net(state[None])[0])

    def _learn(self, states: ops.Value, actions: ops.Value, later: ops.Value, standing: ops.Value) -> ops.Value:
        best = ops.argmax(self.net(later), axis=1)
        target = 1 + DISCOUNT * standing * ops.take_along_axis(self.older(later), best[:, None], axis=1)[:, 0]
        value = ops.take_along_axis(self.net(states), actions[:, None], axis=1)[:, 0]
        return self.optimizer.minimize(ops.mean((value - ops.stop_gradient(target)) ** 2), self.net)

    def copy_weights(self) -> None:
        for old, new in zip(self.older.parameters(), self.net.parameters(), strict=True):
            old.write(new.read())


def play(agent: Agent, steps: int, random: np.random.Generator) -> None:
    """Act and learn until the pole stays up, or the steps are spent."""
    states, later = np.zeros((2, steps, 4), np.float32)
    actions, standing = np.zeros(steps, np.int32), np.zeros(steps, np.float32)
    world, length, lengths = CartPole(random), 0, deque([0] * SCORED_EPISODES, SCORED_EPISODES)
    for step in range(steps):
        explores = random.random() < max(0.02, 1 - step / EXPLORING_STEPS)
        states[step], actions[step] = world.state, random.integers(2) if explores else int(agent.act(world.state))
        world.push(actions[step])
        later[step], standing[step], length = world.state, not world.has_fallen, length + 1
        rows = random.integers(step + 1, size=BATCH_SIZE)
        agent.learn(states[rows], actions[rows], later[rows], standing[rows])
        if step % STEPS_BETWEEN_COPIES == 0:
            agent.copy_weights()
        if not standing[step] or length == LONGEST_EPISODE:
            lengths.append(length)
            world, length = CartPole(random), 0
            if np.mean(lengths) >= SOLVED:
                break
    print(f"After {step + 1:,} steps, the last {SCORED_EPISODES} episodes lasted on average {np.mean(lengths):.1f}.")


class Game(Unit):
    """It only hands the run's device and seed to the loop."""

    def __init__(self, steps: int, rate: float) -> None:
        super().__init__()
        self.steps, self.rate = steps, rate

    def run(self) -> None:
        play(Agent(self.rate, self.device), self.steps, self.random())


def workflow(steps: int = 50_000, rate: float = 1e-3) -> Workflow:
    if steps < 1:
        raise BadFormatError(f"steps must be at least 1, not {steps}.")
    flow = Workflow()
    flow.end_point.link_from(Game(steps, rate).link_from(flow.start_point))
    return flow
