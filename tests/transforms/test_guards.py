"""Guards: whatever changes in Python's state, a compiled function gives what a fresh trace of it would."""

import logging
import math
import os
import subprocess
import sys
from dataclasses import dataclass
from types import MethodType, SimpleNamespace

import numpy as np
import pytest

from tests.backends import open_backend
from veles_lite import Array, Unit, jit, ops
from veles_lite import units as u
from veles_lite.testing import assert_close

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
OFFSET = 0.5


def shifted(x):
    return x + OFFSET


@dataclass(slots=True)
class Limits:
    top: float = 9.0


class Foreign:
    """As another library's array, it keeps its values where no attribute shows them."""

    def __init__(self):
        self.memory = memoryview(bytearray(4)).cast("f")

    def __array__(self, dtype=None, copy=None):
        return np.array(self.memory)


def scene(patch):
    """A function that reads many kinds of state, and ways to change each, given a number."""

    class Base(u.Layer):
        def forward(self, x):
            return x * inherited[0]

    class Scale(Base):
        POWER = 1

        def __init__(self):
            super().__init__()
            self.factor, self._private, self.inner, self.mask = 1.5, 0.25, u.Tanh(), np.ones(3, np.float32)

        @property
        def doubled(self):
            return 2 * self._private

        def squash(self, x):
            return self.inner(x)

        def forward(self, x):
            y = self.squash(super().forward(x)) ** self.POWER * self.factor * self.mask + self.doubled + self.linked
            return y if self.factor > 1 else y + getattr(self, "optional", 0.0)

    def bent(x, by=0.1):
        return x + by * abs(x) + getattr(config, "late", 0) + ops.asarray(foreign)

    inherited, foreign = [1.0], Foreign()
    layer, dense, providers = Scale(), u.FullyConnected(3), [Unit(), Unit()]
    providers[0].value, providers[1].value = 0.1, 0.7
    layer.link_attrs(providers[0], ("linked", "value"))
    table, terms, config = np.arange(3, dtype=np.float32), [0.5], SimpleNamespace(deep={"gain": 1.0}, repeats=1)
    state, limits, rate, activation = Array(np.ones(3, np.float32)), Limits(), 0.3, ops.sin

    def function(x):
        y = shifted(layer(dense(x))) * config.deep["gain"] + table * state + sum(terms) + config.deep.get("bias", 0)
        for _ in range(config.repeats):
            y = y + activation(y) * rate
        return ops.minimum(bent(y), limits.top) + math.exp(-limits.top)

    def set_rate(number):
        nonlocal rate
        rate = number

    def set_activation(number):
        nonlocal activation
        activation = ops.cos if number > 1 else ops.sin

    def set_state(number):
        nonlocal state
        state = Array(np.full(3, number, np.float32))

    module = sys.modules[__name__]
    return function, {
        "attribute": lambda n: setattr(layer, "factor", n),
        "private attribute": lambda n: setattr(layer, "_private", n),
        "new attribute": lambda n: setattr(layer, "optional", n),
        "class attribute": lambda n: setattr(Scale, "POWER", 1 + int(n)),
        "shadowing attribute": lambda n: setattr(layer, "POWER", 1 + int(n)),
        "sub-layer": lambda n: setattr(layer, "inner", u.Relu() if n > 1 else u.Sigmoid()),
        "linked value": lambda n: setattr(layer, "linked", n),
        "provider's value": lambda n: setattr(providers[0], "value", n),
        "link": lambda n: layer.link_attrs(providers[int(n > 1)], ("linked", "value")),
        "layer's numpy array": lambda n: layer.mask.__setitem__(1, n),
        "numpy array": lambda n: table.__setitem__(int(n), n),
        "weights": lambda n: dense.weights.write(dense.weights.read() * (0.5 + n / 2)),
        "new weights": lambda n: setattr(dense, "bias", np.full(3, n, np.float32)),
        "Array's values": lambda n: state.write(np.full(3, n)),
        "Array": set_state,
        "list item": lambda n: terms.__setitem__(0, n),
        "list length": lambda n: terms.append(n) if n > 1 or len(terms) == 1 else terms.pop(),
        "dict item": lambda n: config.deep.update(gain=n),
        "dict key": lambda n: config.deep.update(bias=n) if n > 1 else config.deep.pop("bias", None),
        "dict": lambda n: setattr(config, "deep", {"gain": n}),
        "count": lambda n: setattr(config, "repeats", int(2 * n)),
        "slot": lambda n: setattr(limits, "top", 1 + n),
        "closure's number": set_rate,
        "closure's function": set_activation,
        "global number": lambda n: patch.setattr(module, "OFFSET", n),
        "global function": lambda n: patch.setattr(module, "shifted", lambda x: x - n + OFFSET),
        "class's method": lambda n: setattr(Scale, "squash", lambda self, x: self.inner(x * n)),
        "instance's method": lambda n: setattr(layer, "squash", MethodType(lambda self, x: self.inner(x + n), layer)),
        "what super() reads": lambda n: inherited.__setitem__(0, n),
        "overridden method": lambda n: setattr(Base, "forward", lambda self, x: x * n * inherited[0]),
        "default argument": lambda n: setattr(bent, "__defaults__", (n,)),
        "shadowed built-in": lambda n: patch.setattr(module, "abs", lambda x: n * x, raising=False),
        "object's new attribute": lambda n: setattr(config, "late", n),
        "foreign array": lambda n: foreign.memory.__setitem__(0, n),
        "property": lambda n: setattr(Scale, "doubled", property(lambda self: n * self._private)),
    }


@pytest.mark.parametrize(("label", "seed", "steps"), [*(("numpy", seed, 40) for seed in range(6)), ("cpu", 12, 8)])
def test_after_any_changes_the_result_is_that_of_a_fresh_trace(label, seed, steps, monkeypatch):
    random, (function, changes) = np.random.default_rng(seed), scene(monkeypatch)
    compiled, done = jit(function, device=open_backend(label)), []
    compiled(X)
    # Few kinds and few numbers make changes repeat and undo each other, so that older programs come back.
    kinds = [*changes] if seed % 2 else random.choice([*changes], 5, replace=False)
    for _ in range(steps):
        for kind in random.choice(kinds, random.integers(3)):
            done.append((kind, number := float(random.choice([0.25, 1.5, random.uniform(0, 2)]))))
            changes[kind](number)
        x = X[: random.choice([2, 4])]
        found, fresh = compiled(x), jit(function, device="numpy")(x)
        np.testing.assert_allclose(found, fresh, rtol=1e-4, atol=1e-5, err_msg=f"after {done}")


def test_each_kind_of_change_takes_effect_by_itself(monkeypatch):
    for kind in scene(monkeypatch)[1]:
        with monkeypatch.context() as patch:
            function, changes = scene(patch)
            compiled = jit(function, device="numpy")
            changes["attribute"](0.75)
            compiled(X)
            for number in (1.25, 0.5, 1.75, 1.25):
                changes[kind](number)
                np.testing.assert_allclose(compiled(X), jit(function, device="numpy")(X), atol=1e-5, err_msg=kind)


@pytest.mark.parametrize(
    "kind", ["private attribute", "linked value", "dict item", "closure's number", "global number"]
)
def test_a_number_that_keeps_changing_costs_one_more_trace(kind, monkeypatch):
    function, changes = scene(monkeypatch)
    compiled = jit(function, device="numpy")
    for step in range(10):
        changes[kind](0.1 * step)
        compiled(X)
    assert len(compiled.programs) <= 2


def test_what_the_function_itself_changes_is_no_reason_to_trace_again():
    traces = []
    counted = jit(lambda x: traces.append(None) or 2 * x, device="numpy")
    for rows in (4, 2, 4, 2, 4):
        assert_close(np.asarray(counted(X[:rows])), 2 * X[:rows])
    assert len(traces) == 2


def test_what_only_a_constructor_reads_is_not_guarded():
    class Agent:
        def __init__(self):
            self.memory, self.factor = np.zeros(3), 2
            self.size = len(self.memory)

        def scaled(self, x):
            return self.factor * x

    agent = Agent()
    scaled = jit(agent.scaled, device="numpy")
    for _ in range(3):
        agent.memory += 1
        scaled(X)
    assert len(scaled.programs) == 1


def test_tracing_at_every_call_is_reported_with_its_cause(caplog):
    table = np.zeros(3, np.float32)
    added = jit(lambda x: x + table, device="numpy")
    with caplog.at_level(logging.WARNING):
        for _ in range(25):
            table += 1
            assert_close(np.asarray(added(X)), X + table)
    assert caplog.text.count("table keeps changing") == 1
    assert len(added.programs) == 16


@pytest.mark.parametrize("name", ["two words", "class", "holder0", "expected1", "x or True #"])
def test_an_attribute_may_have_any_name(name):
    holder = Unit()
    scaled = jit(lambda x: x * len(getattr(holder, name, "")), device="numpy")
    for text in ("a", "a", "abc", "abc"):
        setattr(holder, name, text)
        assert float(scaled(1.0)) == len(text)
    delattr(holder, name)
    assert float(scaled(1.0)) == 0


def test_a_generic_alias_among_the_globals_is_no_obstacle():
    kind = list[int]
    assert float(jit(lambda x: x + (getattr(kind, "append", None) is not None), device="numpy")(1.0)) == 2


def test_a_library_that_was_installed_for_one_user_is_not_searched(tmp_path):
    """That is where pip puts all of them for the Python of Windows' store."""
    code = """if True:
        import pathlib, site, sys
        (folder := pathlib.Path(site.getusersitepackages())).mkdir(parents=True)
        for place, name in (folder, "theirs"), (pathlib.Path(), "own"):
            (place / f"{name}.py").write_text("RATE = 2")
        sys.path += [str(folder), str(pathlib.Path.cwd())]
        import own, theirs
        from veles_lite.transforms.places import Reach
        reach = Reach([(lambda: own.RATE + theirs.RATE, "f")], lambda _: False)
        print([place.label for place in reach.places if place.key == "RATE"])"""
    environment = os.environ | {"PYTHONUSERBASE": str(tmp_path / "user")}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert output.strip() == "['own.RATE']"
