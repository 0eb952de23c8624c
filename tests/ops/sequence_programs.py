"""Operations on (batch, time, 4) whose meaning is clear for each sequence, and seeded programs made of them."""

from functools import partial

import numpy as np

from veles_lite import grad, ops, vmap
from veles_lite import units as u
from veles_lite.ops.masks import masked
from veles_lite.ops.views import named

FEATURES = 4
TABLE = np.sin(np.arange(1.0, 1 + 400 * FEATURES)).reshape(-1, FEATURES)


def time(x):
    return x.shape[1]


def steps(x):
    return ops.arange(x.shape[1])


def token(x, table):
    return ops.broadcast_to(table[0], (len(x), 1, FEATURES))


def padding(sides, mode="constant", **more):
    return lambda x, _: ops.pad(x, [(0, 0), sides, (0, 0)], mode, **more)


def flipped_heads(x, _):
    heads = x.reshape(*x.shape[:2], 2, 2).swapaxes(1, 2)
    return ops.flip(heads, 2).swapaxes(1, 2).reshape(x.shape)


def by_hand(x, _):
    plain, mask = ops.padded(ops.exp(ops.sin(x)))
    return ops.with_lengths(plain / plain.sum(1, keepdims=True) * mask[..., None], ops.lengths(x))


def cell(x, table, **settings):
    """The states, and the last one."""

    def step(state, x):
        state = ops.tanh(state @ table[:FEATURES] * 0.5 + x)
        return state, state

    last, states = ops.scan(step, ops.zeros((len(x), FEATURES)), x, axis=1, **settings)
    return states + last[:, None]


def decoder(x, table):
    """At each step, it attends to the whole sequence."""

    def step(state, _):
        weights = ops.softmax((x * state[:, None]).sum(-1) / ops.sqrt(time(x)))
        state = ops.sin((weights[..., None] * x).sum(1) + table[1])
        return state, state

    return ops.scan(step, x[:, -1], length=time(x), axis=1)[1]


def smoothed(x, table):
    """The sequences are the carry."""
    return ops.scan(lambda x, row: (ops.sin(x + ops.roll(x, 1, 1) * row / time(x)), None), x, table[:3])[0]


def by_own_index(x, _):
    def step(total, place):
        return total / 2 + x[:, time(x) - 1 - place], total

    return ops.scan(step, x[:, 0], steps(x), axis=0)[1].swapaxes(0, 1)


def branched(x, table):
    return ops.cond(table[0, 0] > 0, lambda: ops.flip(x, 1) / time(x), lambda: x - x.mean(1, keepdims=True))


def halved(x, _):
    turns = ops.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1][:, ::-1] / 2), (0, ops.stop_gradient(x)))
    return x * turns[1]


def ensemble(x, table):
    return vmap(lambda row: ops.sin(x * row)[:, ::-1] + x[:, -1:] * row / time(x))(table[:3]).mean(0)


# Each takes x and a table of weights. These give as many steps as they get.
SAME_STEPS = {
    "over the length": lambda x, _: x - (x.sum(1) / time(x))[:, None],
    "over its root": lambda x, _: x / ops.sqrt(time(x)) + x * time(x) ** -0.5 + x / np.sqrt(time(x)),
    "over the size": lambda x, _: x - x.sum((1, 2), keepdims=True) / (x.size // len(x)),
    "a weight times the length": lambda x, table: x + ops.sin(table[0] * ops.log(time(x) + 1)),
    "the lengths": lambda x, _: x / ops.lengths(x)[:, None, None],
    "a ramp": lambda x, _: x + (steps(x) / time(x))[:, None],
    "all but the last": lambda x, _: x * (steps(x) < time(x) - 1)[:, None],
    "counting from one": lambda x, _: x / ops.arange(1, time(x) + 1)[:, None],
    "counting down": lambda x, _: x / ops.arange(time(x), 0, -1)[:, None],
    "positions": lambda x, table: x + table[: time(x)] * table[2 : time(x) + 2],
    "zeros": lambda x, _: x + ops.ones((len(x), time(x), 1)) + ops.broadcast_to(time(x), x.shape) / 9,
    "the last step": lambda x, _: x + x[:, -1][:, None],
    "the last step, kept": lambda x, _: x * x[:, -1:] + x[:, :1],
    "the last step by the length": lambda x, _: x + x[:, time(x) - 1, None] * x[:, time(x) // 2][:, None],
    "the last step by rows": lambda x, _: x + x[ops.arange(len(x)), ops.lengths(x) - 1][:, None],
    "steps from both ends": lambda x, _: x + x[:, [0, -1, -1]].mean(1, keepdims=True),
    "a computed step from the end": lambda x, _: (
        x + ops.take_along_axis(x, ops.argmax(x[..., ::-1], axis=1, keepdims=True) - time(x), 1)
    ),
    "a scatter to the end": lambda x, _: ops.scatter_add(x, np.array([[[-1]]]), x.mean(1, keepdims=True), axis=1),
    "the mean of the last three": lambda x, _: x - x[:, -3:].mean(1, keepdims=True),
    "the mean at each step": lambda x, _: (
        ops.repeat(x.mean(1, keepdims=True), time(x), axis=1) * ops.tile(x[:, -1:], (1, time(x), 1))
    ),
    "a flip": lambda x, _: ops.flip(x, 1),
    "a flip by a slice": lambda x, _: x[:, ::-1, ::-1],
    "a flip by indices": lambda x, _: x[:, -1 - steps(x)],
    "a flip with the time first": lambda x, _: x.swapaxes(0, 1)[::-1].swapaxes(0, 1),
    "a flip of heads": flipped_heads,
    "a flip of scores": lambda x, _: ops.softmax(ops.flip(x @ x.mT, (1, 2))) @ x,
    "a roll": lambda x, _: ops.roll(x, 2, 1) * ops.roll(x, -9, 1),
    "a roll by half": lambda x, _: ops.roll(x, (time(x) // 2, 1), (1, 2)),
    "a shift": lambda x, table: ops.concatenate([token(x, table), x], 1)[:, :-1],
    "a shift back": lambda x, _: ops.concatenate([x, x[:, -1:]], 1)[:, 1:],
    "neighbours": lambda x, _: x[:, ops.clip(steps(x)[:, None] + np.arange(-1, 2), 0, time(x) - 1)].sum(2),
    "a norm over the time": lambda x, _: ops.layer_norm(x.mT, epsilon=0.1).mT,
    "a softmax over the time": lambda x, _: ops.softmax(x, axis=1) + ops.logsumexp(x, axis=1, keepdims=True),
    "by hand": by_hand,
    "a sort": lambda x, _: ops.sort(x + steps(x)[:, None] / 99, 1) * ops.sort(x, descending=True),
    "the largest step": lambda x, _: x + ops.top_k(x + steps(x)[:, None] / 99, 1, axis=1)[0],
    "running totals": lambda x, _: ops.cumulative_sum(x, 1) / 4 + ops.cumulative_prod(ops.cos(x), 1),
    "a running mean": lambda x, _: (steps(x)[:, None] >= steps(x)) / time(x) @ x,
}
OTHER_STEPS = {
    "a token in front": lambda x, table: ops.concatenate([token(x, table), x], axis=1),
    "a token behind": lambda x, table: ops.concatenate([x, token(x, table)], axis=1),
    "itself, twice": lambda x, table: ops.concatenate([token(x, table), x, token(x, -table), x[:, ::2] * 2], axis=1),
    "the last three": lambda x, _: x[:, -3:],
    "the first half": lambda x, _: x[:, : (time(x) + 1) // 2],
    "the second half": lambda x, _: x[:, time(x) // 2 :],
    "every other from the end": lambda x, _: x[:, ::-2],
    "a bound below zero": lambda x, _: x[:, time(x) - 4 :],
    "a border of zeros": padding((1, 2)),
    "a border of twos": padding((1, 2), constant_values=2),
    "edges": padding((2, 1), "edge"),
    "reflections": padding((2, 9), "reflect"),
    "mirrored": padding((2, 9), "symmetric"),
    "differences from zero": lambda x, _: ops.diff(x, axis=1, prepend=0.0),
    "wrapped": padding((1, 1), "wrap"),
    "each step twice": lambda x, _: ops.repeat(x, 2, axis=1),
    "all steps twice": lambda x, _: ops.tile(x, (1, 2, 1)),
    "features as steps": lambda x, _: ops.tile(x.reshape(len(x), time(x) * 2, 2), 2),
    "pairs of steps": lambda x, _: ops.repeat(x, 2, axis=1)[:, ::-1].reshape(len(x), time(x), 2, -1).sum(2),
    "halves": lambda x, _: ops.subtract(*ops.split(ops.concatenate([x, x * x], 1), 2, axis=1)),
    "a strided convolution": lambda x, table: ops.conv(x, table[:16].reshape(4, 4, 4), stride=3, padding="same") / 4,
}
# Sequences that are too short for these raise, as they do alone.
LONG_ENOUGH = {
    "differences": lambda x, _: x[:, 1:] - x[:, : time(x) - 1],
    "the last but one": lambda x, _: x + x[:, -2][:, None],
    "the last two in a row": lambda x, _: x + x[:, -2:].reshape(len(x), 1, 2 * FEATURES)[..., ::2],
    "the last two, weighed": lambda x, table: x[:, -2:] * table[:2],
}
TRANSFORMS = {
    "a cell": cell,
    "a cell from the end": partial(cell, reverse=True),
    "a cell that recomputes": partial(cell, recompute=True),
    "a decoder": decoder,
    "smoothing": smoothed,
    "a step by the turn": by_own_index,
    "a branch": branched,
    "a while loop": halved,
    "an ensemble": ensemble,
    "mapped features": lambda x, _: vmap(lambda x: ops.softmax(x[:, ::-1], axis=1), 2, 2)(x),
}
NOT_EXPORTED = {
    "computed lengths": lambda x, _: ops.with_lengths(x, (ops.lengths(x) + 1) // 2),
    "an uneven mean": lambda x, _: ops.avg_pool(x, 3, 2, 1, ceil_mode=True),
    "a mean without the border": lambda x, _: ops.avg_pool(x, 3, 1, 1, count_padding=False),
    "overlapping windows": lambda x, _: ops.depool(*ops.max_pool(x + steps(x)[:, None] / 99, 3, 2, 1)),
}
IDIOMS = SAME_STEPS | OTHER_STEPS | LONG_ENOUGH | TRANSFORMS
ALL = IDIOMS | NOT_EXPORTED
LAYERS = [
    lambda: u.FullyConnected(FEATURES),
    lambda: u.Conv(FEATURES, 3, padding=1),
    lambda: u.Conv(FEATURES, 3, 2, "same", dilation=2),
    lambda: u.Deconv(FEATURES, 2, 2),
    lambda: u.AvgPooling(3, 2, 1),
    lambda: u.MaxPooling(2, ceil_mode=True),
    lambda: u.StochasticAbsPooling(3, 2, ceil_mode=True),
    lambda: u.Upsample(2),
    lambda: u.Upsample(2, "bilinear"),
    lambda: u.Upsample(3, "bilinear", align_corners=True),
    lambda: u.Pad((1, 2), "edge"),
    lambda: u.LayerNorm(epsilon=0.1),
    lambda: u.GroupNorm(2, epsilon=0.1),
    u.PRelu,
    u.SinusoidalPositions,
    lambda: u.LSTM(FEATURES),
    lambda: u.GRU(FEATURES, reverse=True),
    lambda: u.MultiHeadAttention(2, rotary=True),
    lambda: u.TransformerBlock(2, causal=True, epsilon=0.1),
]


def spoilt(x, fill):
    """With `fill` in the padding of x, and in that of its gradient."""
    return named(masked(x, fill=fill), "spoilt", x, rule=lambda dy, y, x: [masked(dy, fill=fill)])


class Program(u.Layer):
    """A few random steps from x, and from another input with lengths of its own."""

    def __init__(self, seed):
        super().__init__()
        random = np.random.default_rng(seed)
        self.fill = [np.nan, np.inf, -1e30, 7.0][seed % 4]
        self.inner, self.plan = [], []
        for _ in range(random.integers(2, 5)):
            kind = random.choice(["idiom", "layer", "sum", "joined", "slope"], p=[0.5, 0.25, 0.08, 0.09, 0.08])
            names = [*SAME_STEPS] if kind == "sum" else [*ALL]
            self.plan.append((str(kind), str(random.choice(names))))
            self.inner.append(LAYERS[random.integers(len(LAYERS))]() if kind == "layer" else None)

    def forward(self, x, other):
        table, means = self.parameter("table", TABLE.shape, init=TABLE), x.mean(1) + other.mean(1)
        for (kind, name), layer in zip(self.plan, self.inner, strict=True):
            # A ramp keeps equal steps apart, between which rounding would decide a maximum.
            x = spoilt(ops.sin(x + ops.sqrt(steps(x) + 0.5)[:, None]), self.fill)
            x = self._step(kind, ALL[name], layer, x, spoilt(other, self.fill), table)
        x = spoilt(x, self.fill)
        return ops.sin(x + steps(x)[:, None]).sum(1) + x[:, -1] + means * table[0]

    def _step(self, kind, idiom, layer, x, other, table):
        if kind == "layer":
            return layer(x, training=False)
        if kind == "joined":
            return ops.concatenate([other, x] if self.fill > 0 else [x, token(x, table), other], axis=1)
        if kind == "slope":
            return grad(lambda x: ops.sin(idiom(x, table)).sum())(x) / 4
        return idiom(x, table) + x if kind == "sum" else idiom(x, table)
