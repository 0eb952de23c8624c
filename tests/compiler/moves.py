"""Random programs of slices, pads, rolls and concatenations. The same seed builds the same one in ops and in numpy."""

import random

import numpy as np


def input_for(seed):
    rng = np.random.default_rng(seed)
    shape = [*rng.choice([1, 2, 3], rng.integers(2)), rng.choice([1, 2, 6, 9]), rng.choice([5, 7, 16, 19, 33, 48, 70])]
    if seed % 5 == 0:
        shape.append(rng.choice([2, 3]))
    return rng.standard_normal([1, 2100] if seed % 23 == 22 else shape, np.float32)


class Moves:
    """Each move keeps the shape, so that any two values can be combined."""

    def __init__(self, seed, module):
        self.random, self.m, self.values = random.Random(seed), module, []

    def build(self, x, steps=6):
        self.values = [x]
        kinds = [self.roll, self.pad, self.pad_back, self.splice, self.stack, self.combine, self.combine, self.reshape]
        for _ in range(steps):
            self.values.append(self.random.choice(kinds)(self.random.choice(self.values[-2:])))
        y = x + self.values[-1] + self.other() * self.m.cos(self.values[-2])
        axes = tuple(range(self.random.randrange(x.ndim), x.ndim))
        endings = [lambda: y, lambda: y * self.other().mean(axes, keepdims=True), lambda: self.splice(y)]
        endings += [lambda: y + self.roll(y).max(axes, keepdims=True), lambda: y - self.pad(y).mean(0)]
        endings += [lambda: self.roll(y).T, lambda: self.pad(y).reshape(y.shape[::-1])[::-2]]
        endings += [lambda: self.pad(self.roll(y) @ np.tri(y.shape[-1], dtype=np.float32) / 8 + self.pad_back(y))]
        return self.random.choice(endings)()

    def other(self):
        return self.random.choice(self.values)

    def axis(self, x):
        return self.random.choice([*range(x.ndim), x.ndim - 1])

    def sides(self, x):
        return [[self.random.choice([0, 0, 1, 1, 2, 5]) % size for _ in range(2)] for size in x.shape]

    def roll(self, x):
        axis = self.random.choice([self.axis(x)] * 5 + [None, (-1, -2)])
        return self.m.roll(x, self.random.choice([1, -1, 2, -3, 16, 21]), axis)

    def pad(self, x):
        sides, mode = self.sides(x), self.random.choice(["constant", "edge", "reflect", "wrap"])
        fill = {"constant_values": self.random.choice([0, 1.5])} if mode == "constant" else {}
        padded = self.m.pad(x, sides, mode, **fill)

        def window():
            starts = [self.random.randint(0, sum(pair)) for pair in sides]
            return padded[tuple(slice(start, start + size) for start, size in zip(starts, x.shape, strict=True))]

        return window() - 0.5 * window()

    def pad_back(self, x):
        sides = [(a, b) if a + b < size else (0, 0) for (a, b), size in zip(self.sides(x), x.shape, strict=True)]
        inside = x[tuple(slice(a, size - b) for (a, b), size in zip(sides, x.shape, strict=True))]
        return self.m.pad(self.m.sin(inside), [pair[::-1] for pair in sides])

    def splice(self, x):
        axis = self.axis(x)
        cuts = sorted(self.random.sample(range(1, x.shape[axis]), min(x.shape[axis] - 1, self.random.randint(1, 3))))
        parts = [self.m.split(self.random.choice([x, self.other()]), cuts, axis)[n] for n in range(len(cuts) + 1)]
        self.random.shuffle(parts)
        return self.m.concatenate([self.m.flip(parts[0], axis), *parts[1:]], axis)

    def stack(self, x):
        axis, count = self.random.choice([0, -1]), self.random.randint(2, 3)
        stacked = self.m.stack([x / (n + 2) + self.other() / 2 for n in range(count)], axis)
        rolled = self.m.roll(self.m.stack([self.other()] * count, axis), 1, self.axis(stacked))
        mixed = self.random.choice([lambda: self.m.roll(stacked, 1, self.axis(stacked)), lambda: stacked - rolled])()
        fields = self.m.moveaxis(mixed + rolled.mean(), axis, 0)
        return fields[0] / 2 + self.m.sin(fields[-1])

    def combine(self, x):
        m, y = self.m, self.other()
        options = [lambda: x + y, lambda: m.tanh(x * y), lambda: x * m.cos(y[..., :1]), lambda: x - y[:1]]
        options += [lambda: m.where(self.roll(self.values[0] > 0), x, y), lambda: x + m.arange(x.shape[-1]) / 64]
        options += [lambda: x / 2 + self.pad_back(x) + self.roll((self.values[0] * 4).astype(m.int8)) / 4]
        return self.random.choice(options)()

    def reshape(self, x):
        m = self.m
        options = [lambda: self.roll(x.T).T, lambda: self.roll(x.reshape(x.shape[::-1])).reshape(x.shape)]
        options += [lambda: m.concatenate([x, self.other()], -1)[..., ::2], lambda: m.flip(x, self.axis(x))]
        return self.random.choice(options)()
