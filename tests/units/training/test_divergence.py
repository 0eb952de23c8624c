"""What the error says when a loss turns NaN or infinite."""

import inspect
import re
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Unit, ops, vmap
from veles_lite import units as u
from veles_lite.errors import DivergenceError
from veles_lite.units.training import marks

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.uniform(1, 2, (40, 3)).astype(np.float32), RANDOM.normal(size=(40, 2)).astype(np.float32)


class Apply(u.Layer):
    """A function of its input, which a gradient reaches."""

    def __init__(self, function, name="own"):
        super().__init__(name=name)
        self.function = function

    def forward(self, x):
        return self.function(x * self.parameter("gain", x.shape[-1], init=1))


def with_value(value, sample=21):
    x = X.copy()
    x[sample, 1] = value
    return x


def build(*layers, x=X, validation=X, loss=None, rate=1e-3, **options):
    data = u.Dataset((x, Y), (validation, Y))
    options = {"epochs": 3, "batch_size": 8, "shuffle": False} | options
    return u.Training(data, [*layers, u.FullyConnected(2)], loss or u.MeanSquaredError(), u.SGD(rate, 0.5), **options)


def failure(training, device="numpy", **options):
    with pytest.raises(DivergenceError) as caught:
        training.fit(device, **options)
    return str(caught.value)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    place = next(place for place, line in enumerate(lines) if text in line)
    return f'File "{__file__}", line {first + place}\n    {lines[place].strip()}'


def root(x):
    harmless = ops.where(x > 5, ops.log(ops.stop_gradient(x) - 5), 0)
    return ops.sqrt(x) + harmless


@pytest.mark.parametrize("backend", ["numpy", "cpu", "opencl", "cuda"])
def test_the_layer_the_operation_the_line_and_the_sample_are_named(backend):
    training = build(Apply(root), x=with_value(-4), rate=0)
    message = failure(training, open_backend(backend))
    assert "It began in epoch 1, with batch 3 of the train set.\nIn own (Apply), sqrt made NaN, as sqrt(-4)." in message
    assert line_of(root, "sqrt") in message
    assert "sample 21 of the train set" in message
    assert "rate" not in message.replace(__file__, "")
    assert np.isfinite(training.predict(X)).all()


def test_the_innermost_layer_is_named():
    class Outer(u.Layer):
        def __init__(self):
            super().__init__()
            self.inner = Apply(root, None)

        def forward(self, x):
            return self.inner(x)

    assert "/inner (Apply), sqrt made NaN" in failure(build(Outer(), x=with_value(-4), shuffle=True))


def test_a_sample_of_validation_is_named():
    message = failure(build(Apply(root), validation=with_value(-4, 39)))
    assert "batch 5 of the validation set" in message
    assert "sample 39 of the validation set" in message


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9}])
def test_an_infinite_slope_is_blamed_on_the_forward_line(device, options):
    message = failure(build(Apply(root), x=with_value(0), **options), device)
    assert "batch 3 of the train set, whose loss was still finite" in message
    assert "the gradient of sqrt made" in message
    assert line_of(root, "sqrt") in message
    assert "its slope isn't" in message


@pytest.mark.parametrize(("value", "function"), [(-4, ops.sqrt), (0, ops.log)])
def test_the_untaken_side_of_a_where_is_explained(value, function):
    def guarded(x):
        y = function(x)
        return ops.where(x > 0, y, 0)

    message = failure(build(Apply(guarded), x=with_value(value)))
    assert f"the gradient of {function.__name__}" in message
    assert line_of(guarded, "function(x)") in message
    assert f"The where in line {guarded.__code__.co_firstlineno + 2} drops that value" in message


def test_a_mask_is_blamed_only_where_it_turns_into_nan():
    def attend(x):
        scores = ops.where(x > 0, x, -ops.inf)
        return ops.softmax(scores)

    x = with_value(-1, 3)
    x[21] = -1
    message = failure(build(Apply(attend), x=x))
    assert "train set.\nIn own (Apply), softmax made NaN from -inf." in message
    assert "sample 21" in message


def test_an_infinity_is_followed_to_where_it_turns_into_nan():
    def entropy(x):
        logarithm = ops.log(x)
        return x * logarithm

    message = failure(build(Apply(entropy), x=with_value(0)))
    assert message.index("log made -inf, as log(0)") < message.index("multiply made NaN, as multiply(0, -inf)")


@pytest.mark.parametrize(("value", "event"), [(-4, "its own backend made NaN"), (0, "the gradient of its own backend")])
def test_a_layer_with_its_own_backend_is_named(device, value, event):
    class Root(u.Layer):
        def output_shape(self, shape):
            return shape

        @np.errstate(all="ignore")
        def numpy_forward(self, x):
            return np.sqrt(x)

        @np.errstate(all="ignore")
        def numpy_backward(self, dy):
            return dy / (2 * self.output.read())

    training = build(Apply(lambda x: x), Root(force_numpy=True), x=with_value(value))
    assert f"In root1 (Root), {event}" in failure(training, device)


def test_streamed_data_is_replayed(cpu, monkeypatch):
    def outcome():
        return failure(build(Apply(sometimes), epochs=99, shuffle=True), cpu)

    in_memory = outcome()
    monkeypatch.setattr(u.Loader, "_room", lambda self: 400)
    assert outcome() == in_memory


def test_nan_in_the_padding_is_not_blamed():
    def standardize(x):
        return ops.mean(ops.log(ops.stop_gradient(x) - 0.5), axis=1) + ops.sqrt(ops.min(x, axis=1) - 0.75)

    x = u.Sequences([np.tile(row, (1 + place % 3, 1)) for place, row in enumerate(with_value(0.6))])
    assert "sqrt made NaN" in failure(build(Apply(standardize), x=x, validation=x))


def test_nan_in_the_data_names_its_sample():
    class Spoil(Unit):
        """A Dataset refuses NaN, but a unit may bring it in."""

        def run(self):
            batch, is_bad = loader.output.read(), loader.indices.read()[:, None] == 21
            loader.output.write(np.where(is_bad, np.nan, batch))

    training = build(u.FullyConnected(4), u.BatchNorm(), shuffle=True)
    loader = training.loader
    training.layers[0].unlink_from(loader).link_from(Spoil().link_from(loader))
    assert "The input of sample 21 of the train set holds NaN." in failure(training)


def test_huge_data_is_not_blamed_on_the_rate():
    message = failure(build(x=with_value(1e30)))
    assert "sample 21" in message
    assert message.endswith("as large as 1e+30 there. Scale it.")


def test_updates_that_diverge_are_blamed_on_the_rate(device):
    message = failure(build(u.FullyConnected(4), rate=5, epochs=20), device)
    assert "The updates diverge" in message
    assert message.endswith("Lower the learning rate.")


def sometimes(x):
    return x * ops.sqrt(ops.uniform(x.shape) - 0.0001)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2, "ema": 0.9}])
def test_the_account_is_the_same_from_any_mark(device, monkeypatch, tmp_path, options):
    def outcome(**settings):
        seen = []
        training = build(u.BatchNorm(), Apply(sometimes), epochs=99, shuffle=True, callback=seen.append, **options)
        message = failure(training, device, **settings)
        assert seen == training.decision.history
        return message, [epoch["train_loss"] for epoch in seen], training.predict(X[:1]).tolist()

    from_the_start = outcome()
    assert "sqrt made NaN" in from_the_start[0]
    assert len(from_the_start[1]) > 1
    monkeypatch.setattr(marks, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(marks, "_SHARE_OF_THE_TIME", np.inf)
    assert outcome(out=tmp_path) == from_the_start


def test_a_replay_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "_LEAST_SECONDS", np.inf)  # so that a slow machine replays the whole run too

    def files():
        return {
            path.name: path.read_bytes() for path in tmp_path.iterdir() if path.suffix in (".safetensors", ".jsonl")
        }

    class Watch(Unit):
        TRANSIENT = ("seen",)

        def run(self):
            seen.append(files())

    training, seen = build(Apply(sometimes), epochs=99), []
    Watch().link_from(training.loader)
    failure(training, out=tmp_path, snapshot_seconds=0)
    changes = sum(before != after for before, after in pairwise(seen))
    assert len(files()) == 3
    assert len(seen) > 2 * changes
    assert seen[changes:] == [files()] * (len(seen) - changes)


def test_a_resumed_run_is_replayed_from_its_snapshot(tmp_path):
    run = partial(build, epochs=99, shuffle=True)
    assert failure(run(Apply(sometimes)), out=tmp_path) == failure(run(Apply(sometimes)), out=tmp_path, resume=True)


def test_a_callback_that_steers_the_run_is_replayed():
    def lower(epoch):
        layer.floor = 2.0 if epoch["epoch"] == 2 else 0.0

    layer = Apply(lambda x: ops.log(x - layer.floor))
    layer.floor = 0.0
    assert "epoch 3, with batch 1 of the train set.\nIn own (Apply), log made NaN" in failure(
        build(layer, callback=lower)
    )


def test_a_run_that_cannot_be_repeated_says_so():
    class Once(Unit):
        def run(self):
            if chances:
                training.layers[0].bias.write(np.full(2, chances.pop()))

    training, chances = build(), [np.nan]
    Once().link_from(training.loader)
    assert "A replay didn't fail in the same way" in failure(training)


def countdown(x, recompute=False):
    def step(left, _):
        return left - 1, ops.sqrt(left)

    return ops.scan(step, 4 * x + 7, length=11, recompute=recompute)[1].sum(axis=0)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("value", "event"),
    [(-0.125, r"sqrt made NaN, as sqrt\(-0.5\), in step 7 of"), (0.75, "gradient of sqrt made .*, in step 10 of")],
)
def test_the_step_of_a_scan_is_named(device, recompute, value, event):
    message = failure(build(Apply(partial(countdown, recompute=recompute)), x=with_value(value), rate=0), device)
    assert re.search(event, message)
    assert line_of(countdown, "sqrt") in message


def test_a_scan_over_sequences_and_a_vmap_keep_their_lines():
    def summed(x):
        return ops.scan(lambda total, x: (total + vmap(root)(x), None), ops.zeros((len(x), 3)), x, axis=1)[0]

    x = u.Sequences([np.vstack([X[: place % 4], row]) for place, row in enumerate(with_value(-4))])
    message = failure(build(Apply(summed), x=x, validation=x, rate=0))
    assert "sqrt made NaN, as sqrt(-4), in step 1 of a loop" in message
    assert line_of(root, "sqrt") in message
    assert "sample 21" in message


def test_the_turn_of_a_while_loop_and_its_branch_are_followed():
    def shrink(x):
        def step(y):
            return ops.cond(y.min() < 0, lambda: ops.log(y), lambda: y - 1)

        return x + ops.while_loop(lambda y: y.max() > 0, step, ops.stop_gradient(x))

    assert re.search(r"log made NaN, .*, in step 2 of a loop", failure(build(Apply(shrink))))
