"""Steps of simulations, written in the ways that users do. Each takes the array module, the state and a rate."""

import numpy as np

CROSS = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)[:, :, None, None]


def by_rolls(m, u, axes=(-2, -1)):
    return sum(m.roll(u, shift, axis) for axis in axes for shift in (1, -1)) - 4 * u


def inside(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def padded(mode):
    return lambda m, u, rate: u + rate * inside(m.pad(u, 1, mode))


def between_fixed_walls(m, u, rate):
    middle = m.concatenate([u[1:-1, :1], u[1:-1, 1:-1] + rate * inside(u), u[1:-1, -1:]], 1)
    return m.concatenate([u[:1], middle, u[-1:]], 0)


def by_indices(m, u, rate):
    rows, columns = (np.arange(size) for size in u.shape)
    return u + rate * (u[np.roll(rows, 1)] + u[:, np.roll(columns, -1)] - 2 * u)


def wave(m, state, rate):
    before, u = state
    return u, 2 * u - before + rate * by_rolls(m, u)


def gray_scott(m, state, rate):
    u, v = state
    reaction = u * v * v
    return u + rate * by_rolls(m, u) - reaction + 0.04 * (1 - u), v + 0.08 * by_rolls(m, v) + reaction - 0.1 * v


def gray_scott_stacked(axis):
    return lambda m, state, rate: m.stack(gray_scott(m, m.moveaxis(state, axis, 0), rate), axis)


def gray_scott_at_once(axis):
    def step(m, state, rate):
        u, v = m.moveaxis(state, axis, 0)
        reaction = m.stack([0.04 * (1 - u) - u * v * v, u * v * v - 0.1 * v], axis)
        return state + rate * by_rolls(m, state, (0, 1) if axis else (1, 2)) + reaction

    return step


def slope(m, u, axis):
    return (m.roll(u, -1, axis) - m.roll(u, 1, axis)) * 0.5


def burgers(m, state, rate):
    u, v = state
    return tuple(w + rate * by_rolls(m, w) - 0.1 * (u * slope(m, w, 0) + v * slope(m, w, 1)) for w in state)


def shallow_water(m, state, rate):
    h, u, v = state
    flux = slope(m, h * u, 0) + slope(m, h * v, 1)
    return h - 0.1 * flux, u - rate * slope(m, h, 0), v - rate * slope(m, h, 1)


def one(rows, columns):
    return rows, columns


def several(count):
    return lambda rows, columns: [(rows, columns)] * count


STEPS = {
    "heat by rolls": (lambda m, u, rate: u + rate * by_rolls(m, u), one),
    **{f"heat, padded: {mode}": (padded(mode), one) for mode in ("constant", "edge", "reflect", "wrap")},
    "heat, padded back": (lambda m, u, rate: u + rate * m.pad(inside(u), 1), one),
    "heat between fixed walls": (between_fixed_walls, one),
    "heat by indices": (by_indices, one),
    "heat by conv": (lambda m, u, rate: u + rate * m.conv(u[None, :, :, None], CROSS, padding=1)[0, :, :, 0], one),
    "wave": (wave, several(2)),
    "Gray-Scott": (gray_scott, several(2)),
    "Gray-Scott, fields first": (gray_scott_stacked(0), lambda rows, columns: (2, rows, columns)),
    "Gray-Scott, fields last": (gray_scott_stacked(-1), lambda rows, columns: (rows, columns, 2)),
    "Gray-Scott at once, fields first": (gray_scott_at_once(0), lambda rows, columns: (2, rows, columns)),
    "Gray-Scott at once, fields last": (gray_scott_at_once(-1), lambda rows, columns: (rows, columns, 2)),
    "Burgers": (burgers, several(2)),
    "shallow water": (shallow_water, several(3)),
}
"""Each step, and the shape or shapes of its state on a grid."""


def state_for(name, rows, columns, seed=0):
    random, shape = np.random.default_rng(seed), STEPS[name][1](rows, columns)
    if isinstance(shape, list):
        return tuple(random.random(own, np.float32) for own in shape)
    return random.random(shape, np.float32)


def pulled_back(m, grad, step):
    """The step's vector-Jacobian product, for its state and its rate."""

    def weighed(state, rate, seeds):
        results = step(m, state, rate)
        pairs = zip(results, seeds, strict=True) if isinstance(results, tuple) else [(results, seeds)]
        return sum((result * seed).sum() for result, seed in pairs)

    return grad(weighed, argnums=(0, 1))
