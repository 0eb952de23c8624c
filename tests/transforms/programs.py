"""Random programs that nest the transforms. Each runs on our operations and on PyTorch's.

A program is a function of a namespace and three arrays of one shape, and gives another such array. PyTorch takes the
gradients, but Python does its loops, branches and maps, so that the reference shares no idea with our rules.
"""

import math
import random
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests.ops.expressions import TORCH
from veles_lite import grad, ops, vmap
from veles_lite.ops.cells import GRUCell, LSTMCell, PlainCell
from veles_lite.ops.normalization import batch_norm, local_response_norm
from veles_lite.ops.recurrence import Recur, recur
from veles_lite.ops.resampling import upsample


def _torch_grad(function, argnums=0):
    def gradient(*arguments):
        given = [*arguments]
        x = given[argnums] = given[argnums].clone().requires_grad_()
        y = function(*given)
        return torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)[0] if y.requires_grad else 0 * x

    return gradient


def _torch_vmap(function, in_axes, out_axes):
    def mapped(*arguments):
        pairs = [*zip(arguments, in_axes, strict=True)]
        count = next(x.shape[axis] for x, axis in pairs if axis is not None)
        each = [function(*(x if axis is None else x.select(axis, m) for x, axis in pairs)) for m in range(count)]
        return torch.stack(each, out_axes)

    return mapped


def _torch_scan(step, carry, xs, axis, reverse, recompute):
    ys = {}
    for time in range(xs.shape[axis])[:: -1 if reverse else 1]:
        carry, ys[time] = step(carry, xs.select(axis, time))
    return carry, torch.stack([ys[time] for time in sorted(ys)], axis)


def _torch_while_loop(test, step, carry):
    while test(carry):
        carry = step(carry)
    return carry


def _channels_first(function):
    return lambda x, *more, **settings: function(x.permute(0, 3, 1, 2), *more, **settings).permute(0, 2, 3, 1)


def _with_torch_weights(function):
    return _channels_first(lambda x, weights, **settings: function(x, weights.permute(3, 2, 0, 1), **settings))


def _standardized(x, weights, bias, axis):
    """By the formula, since the third derivatives of PyTorch's own norms are wrong."""
    variance, mean = torch.var_mean(x, axis, correction=0, keepdim=True)
    return (x - mean) / torch.sqrt(variance + 0.1) * weights + bias


def _torch_attention(q, k, v, causal, mask):
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + mask
    return (scores.masked_fill(torch.ones_like(scores).triu(1) > 0, -math.inf) if causal else scores).softmax(-1) @ v


def _torch_recurrent(cell, xs, weights, bias, first, reverse):
    step = {PlainCell: torch.rnn_tanh_cell, LSTMCell: torch.lstm_cell, GRUCell: torch.gru_cell}[cell]
    identity = torch.eye(xs.shape[-1], dtype=xs.dtype)

    def turn(memory, x):
        memory = step(x, memory, identity, weights.T, 0 * bias, bias)
        return memory, memory[0] if cell is LSTMCell else memory

    return _torch_scan(turn, (*first,) if cell is LSTMCell else first[0], xs, 1, reverse, None)[1]


def _torch_pool_and_back(x, factor):
    values, offsets = functional.max_pool2d(x, 2, return_indices=True)
    return functional.max_unpool2d(values * factor, offsets, 2, output_size=x.shape)


def _our_pool_and_back(x, factor):
    values, offsets = ops.max_pool(x)
    return ops.depool(values * factor, offsets)


IN_TORCH = SimpleNamespace(
    **vars(TORCH)
    | {
        "grad": _torch_grad,
        "vmap": _torch_vmap,
        "scan": _torch_scan,
        "while_loop": _torch_while_loop,
        "cond": lambda predicate, if_true, if_false, *operands: (if_true if predicate else if_false)(*operands),
        "asarray": lambda values: torch.tensor(values, dtype=float),
        "conv": _with_torch_weights(functional.conv2d),
        "conv_transpose": _with_torch_weights(functional.conv_transpose2d),
        "max_pool": _channels_first(functional.max_pool2d),
        "avg_pool": _channels_first(functional.avg_pool2d),
        "pool_and_back": _channels_first(_torch_pool_and_back),
        "upsample": _channels_first(lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear")),
        "local_response": _channels_first(lambda x: functional.local_response_norm(x, 3, 0.5, 0.75, 1.0)),
        "layer_norm": lambda x, weights, bias: _standardized(x, weights, bias, -1),
        "batch_norm": lambda x, weights, bias: _standardized(x, weights, bias, 0),
        "attention": _torch_attention,
        "recurrent": _torch_recurrent,
    }
)
IN_OPS = SimpleNamespace(
    **{name: getattr(ops, name) for name in ops.__all__}
    | {
        "grad": grad,
        "vmap": vmap,
        "max_pool": lambda *given: ops.max_pool(*given)[0],
        "pool_and_back": _our_pool_and_back,
        "upsample": lambda x: upsample(x, (2, 2), "linear", False),
        "local_response": lambda x: local_response_norm(x, 3, 0.5, 0.75, 1.0),
        "layer_norm": lambda *given: ops.layer_norm(*given, epsilon=0.1),
        "batch_norm": lambda *given: batch_norm(*given, 0.1)[0],
        "recurrent": lambda cell, *given, reverse: recur(Recur(cell, True, reverse), *given)[0],
    }
)


def resized(f, x, *shape):
    """Its values, repeated or cut off to fill this shape. Repeats differ, so that no maximum ties."""
    flat, count = x.reshape(-1), math.prod(shape)
    if count > len(flat):
        factors = [[math.cos(copy) * 0.7 ** (copy > 0)] for copy in range(-(-count // len(flat)))]
        flat = (flat * f.asarray(factors)).reshape(-1)
    return flat[:count].reshape(shape)


def folded(f, x, like):
    """All its values, summed into the other's shape."""
    count = math.prod(like.shape)
    flat = x.reshape(-1)
    copies = -(-len(flat) // count)
    return f.sum(resized(f, flat, copies, *like.shape), 0) / math.sqrt(copies)


def variants(f, x, count, axis):
    return f.stack([x * math.cos(number) + 0.3 * math.sin(3 * number) for number in range(count)], axis)


def blended(f, stack, axis):
    """One array from those along the axis, in which their order counts."""
    count = stack.shape[axis]
    factors = f.asarray([1 / (1 + number) for number in range(count)])
    return f.sum(stack * factors.reshape([count if place == axis % 3 else 1 for place in range(3)]), axis) / 1.5


class Programs:
    """Each choice is made here and not in a program, which may be traced more than once."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), []

    def program(self, depth, gradients=1):
        """With transforms so deep, and at most so many `gradients` within each other."""
        if not depth:
            kind = self.random.choice([self.elementwise, self.rows, self.product, self.image, self.coarse, self.lookup])
            inner = kind()
        else:
            kinds = [self.vmap, self.vmap, self.scan, self.scan, self.cond, self.while_loop, self.chain]
            kind = self.random.choice(kinds + [self.grad] * 2 * bool(gradients))
            self.names.append(f"{kind.__name__}(")
            inner = kind(lambda: self.program(depth - 1, gradients - (kind == self.grad)))
            self.names.append(")")
        order = self.random.sample(range(3), 3)
        return lambda f, *arrays: f.tanh(inner(f, *(arrays[place] for place in order)))

    def pick(self, **options):
        self.names.append(name := self.random.choice([*options]))
        return options[name]

    def chain(self, part):
        first, second = part(), part()
        return lambda f, x, y, z: second(f, first(f, x, y, z), x + y / 2, z)

    def grad(self, part):
        inner, place = part(), self.random.randrange(3)

        def program(f, *arrays):
            slope = f.grad(lambda *given: f.sum(f.sin(inner(f, *given) + arrays[0]), (0, 1)), place)(*arrays)
            return slope / 2 + arrays[1] / 3

        return program

    def vmap(self, part):
        inner, count, choose = part(), self.random.choice([1, 2, 3, 3]), self.random.choice
        in_axes, out_axis = (choose([0, 0, 1, -1]), choose([None, 0, -2]), choose([None, None, 0])), choose([0, 1, -1])
        by_closure = in_axes[2] is None and self.random.random() < 0.5

        def program(f, *arrays):
            given = [x if a is None else variants(f, x, count, a) for x, a in zip(arrays, in_axes, strict=True)]
            mapped = f.vmap(lambda x, y, z: inner(f, x, y, arrays[2] if by_closure else z), in_axes, out_axis)
            return blended(f, mapped(*given), out_axis)

        return program

    def scan(self, part):
        inner, choose = part(), self.random.choice
        length, axis, reverse = choose([1, 2, 3, 5]), choose([0, 0, 1, -1]), choose([False, True])
        recompute, uses = choose([None, True]), choose(["both", "both", "carry", "ys"])

        def program(f, x, y, z):
            def step(carry, entry):
                state, earlier = carry
                new = inner(f, state, entry, z)
                return ((new + earlier) / 2, state), new * entry

            xs = variants(f, y, length, axis)
            (last, _), ys = f.scan(step, (x, z / 2), xs, axis=axis, reverse=reverse, recompute=recompute)
            return {"carry": last, "ys": blended(f, ys, axis), "both": last + blended(f, ys, axis)}[uses]

        return program

    def cond(self, part):
        one, other = part(), self.program(0)

        def program(f, x, y, z):
            sign = f.stop_gradient(f.sin(9 * x[0, 0] + 1))
            # Each root is NaN where its branch isn't taken.
            return f.cond(
                sign > 0,
                lambda y: one(f, x, y, z) * f.sqrt(sign / abs(sign) + 0.5 * f.tanh(z)),
                lambda y: other(f, x, y, z) * f.sqrt(-sign / abs(sign) + 0.5 * f.tanh(y)),
                y,
            )

        return program

    def while_loop(self, part):
        inner = part()

        def program(f, *arrays):
            x, y, z = map(f.stop_gradient, arrays)
            turns = 1.5 + 1.4 * f.sin(9 * y[0, 0] + 1)
            _, last = f.while_loop(lambda c: c[0] < turns, lambda c: (c[0] + 1, inner(f, c[1], y, z)), (0, x))
            return last * arrays[0] + arrays[2] / 2

        return program

    def elementwise(self):
        return self.pick(
            arithmetic=lambda f, x, y, z: x * y - z / (1 + x * x),
            waves=lambda f, x, y, z: f.sin(x) * f.cos(y) + f.erf(z),
            exponentials=lambda f, x, y, z: f.exp(f.sin(x)) * f.sigmoid(y) - f.softplus(z) + f.expm1(f.cos(y)) / 3,
            logarithms=lambda f, x, y, z: f.log(1.5 + f.sin(x)) * f.log1p(y * y) + f.sqrt(z**2 + 0.5),
            power=lambda f, x, y, z: (1.5 + f.sin(x)) ** f.tanh(y) - z**3 / 3,
            choices=lambda f, x, y, z: f.where(x > 0.11, f.maximum(x, y + 0.13), abs(z + 0.07) * f.clip(y, -0.7, 0.9)),
            stopped=lambda f, x, y, z: x * f.stop_gradient(f.cos(y)) + z * y,
        )

    def rows(self):
        axis, shift = self.random.randrange(2), self.random.randint(-5, 5)
        name = self.random.choice(["sum", "mean", "max", "min", "var", "logsumexp"])
        return self.pick(
            reduced=lambda f, x, y, z: z * f.sin(getattr(f, name)(x + y / 3, axis, keepdims=True) / 2),
            prod=lambda f, x, y, z: y * f.prod(1 + f.sin(x) / 5, axis, keepdims=True) + z,
            softmax=lambda f, x, y, z: f.softmax(x * y, axis) + z * f.log_softmax(x, axis) / 4,
            stencil=lambda f, x, y, z: f.roll(x, shift, axis) * y - f.flip(z, axis),
            padded=lambda f, x, y, z: f.pad(x * y, [(1, 0), (0, 2)])[:-1, 2:] + z[-1],
            joined=lambda f, x, y, z: folded(f, f.concatenate([x, y * z], axis).T[::2], x),
        )

    def product(self):
        size = self.random.choice([1, 3, 17])

        def dense(f, x, y, z):
            columns = x.shape[1]
            return folded(f, x @ resized(f, y, columns, size) / math.sqrt(columns) + resized(f, z, size), x)

        return self.pick(
            dense=dense,
            square=lambda f, x, y, z: x @ y.T @ z / math.sqrt(math.prod(x.shape)) / 2,
            vectors=lambda f, x, y, z: (x @ y[0])[:, None] * (x[:, 0] @ z) / math.sqrt(math.prod(x.shape)) + y,
            stacked=lambda f, x, y, z: folded(f, resized(f, x, 2, 3, 4) @ resized(f, y * z, 2, 4, size), x) / 2,
        )

    def image(self):
        choose = self.random.choice
        shape, groups = (choose([1, 2]), 4, choose([3, 6]), 4), choose([1, 1, 2, 4])
        settings = {"stride": choose([1, 1, 2]), "padding": choose([0, 1]), "groups": groups}
        kernel = (choose([2, 3]), 3, 4 // groups, 4)
        layer = self.pick(
            conv=lambda f, x, y: f.conv(x, resized(f, y, *kernel), **settings) / 3,
            pooled_conv=lambda f, x, y: f.max_pool(f.tanh(f.conv(x, resized(f, y, 3, 3, 4, 5), padding=1) / 4), 2),
            conv_transpose=lambda f, x, y: f.conv_transpose(x, resized(f, y, *kernel), **settings) / 3,
            max_pool=lambda f, x, y: f.max_pool(x, 3, 2, 1),
            avg_pool=lambda f, x, y: f.avg_pool(f.sin(x), 2, 1, 1),
            depool=lambda f, x, y: f.pool_and_back(x, y[0, 0]),
            upsample=lambda f, x, y: f.upsample(f.sin(x)),
            local_response=lambda f, x, y: f.local_response(x),
        )
        return lambda f, x, y, z: folded(f, layer(f, resized(f, x, *shape), y), x) * z + y / 3

    def coarse(self):
        causal, cell = self.random.choice([False, True]), self.random.choice([PlainCell, LSTMCell, GRUCell])

        def attention(f, x, y, z):
            q, k, v = (resized(f, own, 1, 2, 5, 4) for own in (x, y, x + z))
            return folded(f, f.attention(q, k, v, causal=causal, mask=resized(f, z, 5, 5)), x)

        def recurrent(f, x, y, z):
            gates = 3 * cell.GATES
            given = resized(f, x, 2, 3, gates), resized(f, y, 3, gates), resized(f, y[1:], gates) * cell.TWO_BIASES
            return folded(f, f.recurrent(cell, *given, resized(f, z, cell.MEMORIES, 2, 3), reverse=causal), x)

        return self.pick(
            layer_norm=lambda f, x, y, z: f.layer_norm(x, y[0], z[-1]),
            batch_norm=lambda f, x, y, z: f.batch_norm(x, y[0], z[-1]),
            attention=attention,
            recurrent=recurrent,
        )

    def lookup(self):
        axis = self.random.randrange(2)

        def best(f, y):
            return f.argmax(f.sin(9 * y + 1), axis, keepdims=True)

        return self.pick(
            take=lambda f, x, y, z: folded(f, f.take(x * y, [1, -1, 1], axis), x) + z,
            embedding=lambda f, x, y, z: folded(f, x[f.argmax(f.sin(9 * y + 1), 0)], x) * z + y,
            take_along_axis=lambda f, x, y, z: f.take_along_axis(x, best(f, y), axis) * z + y,
            scatter_add=lambda f, x, y, z: f.scatter_add(x, best(f, y), f.mean(y * z, axis, keepdims=True), axis),
        )


def to_second_order(f, program, x, y, z):
    """The result, the gradient of a sum of it, and the gradient of a sum of that."""

    def total(arrays):
        return f.sum(f.sin(program(f, arrays[0], arrays[1], arrays[2]) + 1), (0, 1))

    arrays = f.stack([x, y, z])
    slope = f.grad(total)
    return program(f, x, y, z), slope(arrays), f.grad(lambda a: f.sum(slope(a) * f.cos(arrays), (0, 1, 2)))(arrays)
