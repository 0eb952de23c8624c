"""Random expressions. The same seed builds the same one in our operations and in PyTorch."""

import math
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn import functional

from veles_lite import ops
from veles_lite.units import Layer


def _reduction(function):
    return lambda x, axis, keepdims=False: function(x, axis, keepdim=keepdims)


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ["abs", "cos", "erf", "exp", "expm1", "log", "log1p", "sigmoid", "sin"]},
    **{name: getattr(torch, name) for name in ["sqrt", "tanh", "where", "softmax", "log_softmax", "clip", "stack"]},
    **{name: getattr(torch, name) for name in ["concatenate", "maximum", "minimum", "broadcast_to", "swapaxes"]},
    **{name: _reduction(getattr(torch, name)) for name in ["sum", "mean", "prod", "logsumexp", "argmax"]},
    max=_reduction(torch.amax),
    min=_reduction(torch.amin),
    var=lambda x, axis, keepdims: torch.var(x, axis, correction=0, keepdim=keepdims),
    softplus=functional.softplus,
    asarray=torch.tensor,
    astype=lambda x, _: x.double(),
    stop_gradient=torch.Tensor.detach,
    flip=lambda x, axis: x.flip(axis),
    roll=torch.roll,
    transpose=torch.permute,
    repeat=torch.repeat_interleave,
    take=lambda x, indices, axis: x.index_select(axis, torch.tensor(indices) % x.shape[axis]),
    take_along_axis=torch.take_along_dim,
    scatter_add=lambda x, indices, values, axis: x.scatter_add(axis, indices, values),
    pad=lambda x, sides: functional.pad(x, [side for pair in sides[::-1] for side in pair]),
    layer_norm=lambda x, weights, bias: functional.layer_norm(x, x.shape[-1:], weights, bias),
)


class Builder:
    """Every value keeps the batch as its first axis, and has at least one more."""

    def __init__(self, seed, functions, parameter):
        self.random, self.f, self._parameter, self._count = random.Random(seed), functions, parameter, 0
        self.values, self.mixes_samples = [], False

    def build(self, x, steps):
        self.values = [x]
        kinds = [self.unary, self.binary] * 2 + [self.view, self.reduce, self.product, self.join, self.look_up]
        for _ in range(steps):
            y = self.random.choice(kinds)(self.random.choice(self.values[-3:]))
            self.values.append(self.f.tanh(y) if self.random.random() < 0.2 else y)
        return self.f.concatenate([y.reshape(y.shape[0], -1) for y in [self.values[1], *self.values[-3:]]], 1)

    def weights(self, *shape):
        self._count += 1
        return self._parameter(f"weights{self._count}", tuple(map(int, shape)))

    def axis(self, x):
        return self.random.randrange(1, x.ndim)

    def partner(self, x):
        """An earlier value that broadcasts to x, or else weights that do."""
        sizes = [(*y.shape,) for y in self.values]
        fits = [len(own) == x.ndim and all(a in (1, b) for a, b in zip(own, x.shape, strict=True)) for own in sizes]
        others = [y for y, fit in zip(self.values, fits, strict=True) if fit]
        if others and self.random.random() < 0.6:
            return self.random.choice(others)
        return self.weights(*(self.random.choice([1, size, size]) for size in x.shape[self.axis(x) :]))

    def unary(self, x):
        f = self.f
        options = [f.abs, f.cos, f.sin, f.erf, f.sigmoid, f.softplus, f.tanh, lambda x: f.clip(x, -0.7, 0.9)]
        options += [lambda x: f.exp(f.sin(x)), lambda x: f.expm1(f.cos(x)), lambda x: f.log(1.5 + f.sin(x))]
        options += [lambda x: f.log1p(x * x), lambda x: f.sqrt(x**2 + 0.5), lambda x: 2 - f.tanh(x) ** 3]
        options += [lambda x: x * f.stop_gradient(f.cos(x)), lambda x: -x * f.astype(x > 0.3, ops.float32)]
        return self.random.choice(options)(x)

    def binary(self, x):
        f, y = self.f, self.partner(x)
        options = [lambda: x + y, lambda: y - x, lambda: x * y, lambda: x / (1 + y * y)]
        options += [lambda: f.maximum(x, y + 0.13), lambda: f.minimum(y - 0.21, x)]
        options += [lambda: f.where((x < 0.37) & ~(y > 0.11), x, y), lambda: (1.5 + f.sin(x)) ** f.tanh(y)]
        return self.random.choice(options)()

    def view(self, x):
        f, axis, batch = self.f, self.axis(x), x.shape[0]
        size, before = x.shape[axis], (slice(None),) * axis
        order = [0, *self.random.sample(range(1, x.ndim), x.ndim - 1)]
        count = int(np.prod(x.shape[1:]))
        small = [n for n in range(1, math.isqrt(count) + 1) if count % n == 0]  # export tries very large images
        rows = self.random.choice(sorted({*small, *(count // n for n in small)}))
        cut = slice(self.random.randrange(size), None, self.random.choice([1, 2]))
        options = [lambda: f.transpose(x, order), lambda: x.reshape(batch, rows, -1), lambda: f.flip(x, axis)]
        options += [lambda: x[(*before, cut)], lambda: x[(*before, -1, None)]]
        if count < 300:
            options += [lambda: f.repeat(x, 2, axis), lambda: f.broadcast_to(x[:, None], (batch, 3, *x.shape[1:]))]
        return self.random.choice(options)()

    def reduce(self, x):
        f, axis = self.f, self.axis(x)
        axes = tuple(sorted(self.random.sample(range(x.ndim), self.random.randint(1, x.ndim))))
        self.mixes_samples |= 0 in axes
        function = self.random.choice([f.sum, f.mean, f.max, f.min, f.var, f.logsumexp])
        options = [lambda: x - f.sin(function(x, axes, keepdims=True) / 9), lambda: f.softmax(x, axis)]
        options += [lambda: function(x, axis, keepdims=x.ndim == 2), lambda: f.log_softmax(x, axis)]
        options += [lambda: f.prod(1 + f.sin(x) / 9, axis, keepdims=True)]
        options += [lambda: f.layer_norm(x + self.weights(*x.shape[-1:]), *map(self.weights, x.shape[-1:] * 2))]
        return self.random.choice(options[: None if x.shape[-1] > 3 else -1])()

    def product(self, x):
        f, columns, scale = self.f, self.random.choice([1, 5, 16, 35]), x.shape[-1] ** -0.5
        options = [lambda: x @ self.weights(x.shape[-1], columns) * scale + self.weights(columns)]
        if x.ndim > 2 and x.shape[-2] < 40:
            options += [lambda: x @ f.swapaxes(f.sin(x), -1, -2) * scale, lambda: self.weights(3, x.shape[-2]) @ x]
            options += [lambda: x @ self.weights(*x.shape[1:-2], x.shape[-1], columns) * scale]
        return self.random.choice(options)()

    def join(self, x):
        f, axis = self.f, self.axis(x)
        sides = [(0, 0), *((self.random.randrange(2), self.random.randrange(3)) for _ in x.shape[1:])]
        options = [lambda: f.concatenate([f.cos(x), x], axis), lambda: f.stack([x, x * x], axis)]
        options += [lambda: f.roll(x, self.random.randint(-9, 9), axis)]
        return self.random.choice([*options, lambda: f.pad(x, sides)])() if np.prod(x.shape[1:]) < 500 else x

    def look_up(self, x):
        f, axis = self.f, self.axis(x)
        listed = [self.random.randrange(-x.shape[axis], x.shape[axis]) for _ in range(4)]
        best = f.argmax(x + self.weights(*x.shape[1:]), axis, keepdims=True)
        options = [lambda: f.take(x, listed, axis), lambda: f.take_along_axis(x, best, axis)]
        options += [lambda: f.scatter_add(x, best, f.mean(x, axis, keepdims=True), axis)]
        return self.random.choice(options)()


class Expression(Layer):
    def __init__(self, seed, steps=12):
        super().__init__()
        self.expression, self.steps = seed, steps

    def forward(self, x):
        def parameter(name, shape):
            return self.parameter(name, shape, init=lambda random, shape: random.standard_normal(shape))

        self.builder = Builder(self.expression, ops, parameter)
        return self.builder.build(x, self.steps)

    def in_torch(self, x):
        """The output, and the weights by name."""
        weights = {name: torch.tensor(a.read(), dtype=float, requires_grad=True) for name, a in self.state().items()}
        return Builder(self.expression, TORCH, lambda name, _: weights[name]).build(x, self.steps), weights


def input_for(seed):
    rng = np.random.default_rng(seed)
    shape = [rng.integers(1, 6), *rng.choice([1, 2, 3, 4, 7], rng.integers(3)), rng.choice([1, 5, 16, 19, 40])]
    return rng.standard_normal(shape, np.float32)
