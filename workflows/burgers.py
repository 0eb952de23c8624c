"""A physics-informed net solves Burgers' equation without data, and is checked against the exact solution."""

import math

import numpy as np

from veles_lite import BadFormatError, Unit, Workflow, grad, jit, ops
from veles_lite.array import Values
from veles_lite.units import Adam, Cosine, FullyConnected, Sequential, Tanh

POINTS, HIDDEN, DEPTH = 1024, 32, 4


def exact(x: Values, t: Values, viscosity: float) -> Values:
    """The Cole-Hopf solution, whose integrals are taken by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite.hermgauss(100)
    origins = np.pi * (x[..., None] - np.sqrt(4 * viscosity * t[..., None]) * nodes)
    weights = weights * np.exp(-np.cos(origins) / (2 * np.pi * viscosity))
    speeds: Values = -(np.sin(origins) * weights).sum(axis=-1) / weights.sum(axis=-1)
    return speeds


class Solver(Unit):
    """u_t + u u_x = viscosity u_xx, for x from -1 to 1 and t from 0 to 1. A sine steepens into a front at x = 0."""

    def __init__(self, viscosity: float, steps: int, rate: float) -> None:
        super().__init__()
        self.viscosity, self.steps = viscosity, steps
        hidden = [layer for _ in range(DEPTH) for layer in (FullyConnected(HIDDEN), Tanh())]
        self.net, self.optimizer = Sequential(*hidden, FullyConnected(1)), Adam(Cosine(rate))
        self.optimizer.steps_per_epoch, self.optimizer.epochs = steps, 1

    def speed(self, x: ops.Value, t: ops.Value) -> ops.Value:
        """Whatever the net gives, this is -sin(πx) at the start, and zero at both walls."""
        learnt: ops.Value = self.net(ops.stack([4 * x, t], axis=1))[:, 0]
        return t * (1 - x * x) * learnt - ops.sin(math.pi * x)

    def learn(self) -> ops.Value:
        x, t = ops.uniform(POINTS, -1, 1), ops.uniform(POINTS)
        # Each point's speed depends on that point alone, so the gradient of their sum holds each one's derivatives.
        slopes = grad(lambda x, t: ops.sum(self.speed(x, t)), argnums=(0, 1))
        u_x, u_t = slopes(x, t)
        u_xx = grad(lambda x: ops.sum(slopes(x, t)[0]))(x)
        residual = u_t + self.speed(x, t) * u_x - self.viscosity * u_xx
        return self.optimizer.minimize(ops.mean(residual**2), self.net)

    def run(self) -> None:
        learn = jit(self.learn, device=self.device, seed=int(self.random().integers(2**31)))
        for step in range(1, self.steps + 1):
            loss = learn()
            if step % 1000 == 0:
                print(f"step {step:,}: the mean squared residual is {float(loss):.2e}")
        x, t = (axis.ravel() for axis in np.meshgrid(np.linspace(-1, 1, 201), np.linspace(0, 1, 51)))
        found = jit(self.speed, device=self.device)(x.astype(np.float32), t.astype(np.float32)).read()
        wanted = exact(x, t, self.viscosity)
        print(f"It differs from the exact solution by {np.linalg.norm(found - wanted) / np.linalg.norm(wanted):.3%}.")


def workflow(viscosity: float = 0.02, steps: int = 5000, rate: float = 0.01) -> Workflow:
    if steps < 1 or viscosity < 0.001:
        raise BadFormatError(f"it needs at least 1 step and a viscosity of 0.001, not {steps} and {viscosity}.")
    flow = Workflow()
    flow.end_point.link_from(Solver(viscosity, steps, rate).link_from(flow.start_point))
    return flow
