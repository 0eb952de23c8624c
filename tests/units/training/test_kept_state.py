"""Whatever a unit keeps is there after a resume, or is refused as the run starts."""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import itertools
import queue
import random
from types import SimpleNamespace

import numpy as np
import pytest

from tests.flow.test_workers import loop
from tests.units.training.test_by_hand import PowerCut, final, run
from veles_lite import Array, BadFormatError, GraphError, Unit
from veles_lite import units as u
from veles_lite.errors import DivergenceError


@dataclasses.dataclass
class Record:
    count: int = 0
    earlier: object = None


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Keeper(Unit):
    """`step` takes what it keeps and the turn, and may give something else to keep. `look` gives what is compared."""

    def __init__(self, kept, step):
        super().__init__()
        self.kept, self.step, self.turn = kept, step, 0

    def run(self):
        self.turn += 1
        if (new := self.step(self.kept, self.turn)) is not None:
            self.kept = new


def counted(holder, turn):
    holder.count += turn


def advanced(iterator, turn):
    next(iterator)


def local_record(kept, turn):
    return Record(turn, Point(turn)) if turn % 2 else [Phase.LATE, Record(turn, kept)]


def added_in_place(pair, turn):
    pair[0] += turn


def drawn(generators, turn):
    for generator in generators:
        generator.random()


KINDS = {
    "dataclass": (Record, counted, repr),
    "slots": (Slotted, counted, lambda own: own.count),
    "namespace": (lambda: [{"a": SimpleNamespace(count=0)}], lambda own, turn: counted(own[0]["a"], turn), repr),
    "new objects": (lambda: 0, local_record, repr),
    "growing history": (list, lambda own, turn: own.append(Record(turn, own[-1] if own else Array([1]))), repr),
    "window": (lambda: collections.deque([Record()], 2), lambda own, turn: own.append(Record(turn)), repr),
    "defaultdict": (dict, lambda own, turn: own.setdefault(0, collections.defaultdict(list))[turn].append(1), repr),
    "counter": (
        lambda: 0,
        lambda own, turn: own + collections.Counter("ab") if own else collections.Counter("a"),
        repr,
    ),
    "numbers": (
        lambda: (0j, fractions.Fraction(0), decimal.Decimal(0), b"", frozenset(), datetime.date(2000, 1, 1), range(0)),
        lambda own, turn: (
            *(own[0] + 1j, own[1] + fractions.Fraction(1, 3), own[2] + decimal.Decimal("0.1"), own[3] + b"\xff"),
            *(own[4] | {turn}, own[5] + datetime.timedelta(turn), range(len(own[6]) + 1)),
        ),
        repr,
    ),
    "bytearray": (bytearray, lambda own, turn: own.append(turn), repr),
    "array": (lambda: array.array("d"), lambda own, turn: own.append(turn), repr),
    "complex array": (lambda: np.zeros(2, complex), lambda own, turn: own + 1j, repr),
    "text array": (lambda: np.array(["a"]), lambda own, turn: np.append(own, "b" * turn), repr),
    "masked array": (lambda: np.ma.array([1, 2], mask=[0, 1]), lambda own, turn: own + 1, repr),
    "object array": (lambda: np.array([None, 0]), lambda own, turn: np.append(own, turn), repr),
    "shared array": (lambda: [np.zeros(2)] * 2, added_in_place, repr),
    "generators": (
        lambda: [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)],
        drawn,
        lambda own: [generator.random() for generator in own],
    ),
    "list iterator": (lambda: iter([*range(9)]), advanced, list),
    "range iterator": (lambda: iter(range(10**12)), advanced, next),
    "array iterator": (lambda: iter(np.arange(9)), advanced, list),
    "new iterator": (lambda: 0, lambda own, turn: advanced(own, turn) if own else iter([*"abcdefgh"]), list),
    "count": (lambda: itertools.count(3, 2), advanced, next),
    "queue": (queue.Queue, lambda own, turn: own.put(turn), lambda own: [*own.queue]),
}


def keeping(start, step, kind=Keeper):
    return lambda: loop(6, kind(start(), step))[0]


@pytest.mark.parametrize("name", KINDS)
def test_it_is_kept_through_two_resumes(tmp_path, name):
    start, step, look = KINDS[name]
    whole = run(keeping(start, step), tmp_path / "whole", "numpy")
    for at in (3, 5):
        with pytest.raises(PowerCut):
            run(keeping(start, step), tmp_path / "cut", "numpy", at, resume=True)
    resumed = run(keeping(start, step), tmp_path / "cut", "numpy", resume=True)
    assert look(resumed["keeper1"].kept) == look(whole["keeper1"].kept)


@pytest.mark.parametrize(
    "start",
    [lambda: (turn for turn in range(9)), lambda: itertools.cycle("ab"), lambda: enumerate("abcdefgh")],
    ids=["generator", "cycle", "enumerate"],
)
def test_an_iterator_that_hides_its_place_is_refused_before_any_firing(tmp_path, start):
    with pytest.raises(GraphError, match=r'keeper1/kept holds a .*TRANSIENT = \("kept",\)'):
        run(keeping(start, lambda *_: pytest.fail("it has fired")), tmp_path, "numpy")
    run(keeping(start, advanced, type("Free", (Keeper,), {"TRANSIENT": ("kept",)})), tmp_path, "numpy")


def test_a_librarys_object_that_the_first_step_changes_is_refused_then(tmp_path):
    def step(text, turn):
        assert turn == 1
        text.write("a")

    with pytest.raises(GraphError, match="holds a StringIO, whose state"):
        run(keeping(io.StringIO, step), tmp_path, "numpy", seconds=300)


def test_one_that_changes_later_lets_the_run_go_on_but_not_resume(tmp_path, caplog):
    def step(text, turn):
        text.write("a" * (turn == 3))

    with pytest.raises(PowerCut):
        run(keeping(io.StringIO, step), tmp_path, "numpy", at=6)
    assert caplog.text.count("holds a StringIO") == 1
    with pytest.raises(BadFormatError, match="holds a StringIO"):
        run(keeping(io.StringIO, step), tmp_path, "numpy", resume=True)


def test_nan_in_a_plain_units_state_is_kept(tmp_path):
    masked = keeping(
        lambda: Array.zeros([2]),
        lambda own, turn: own.write(own.read() + np.array([1, np.nan])),
        type("Mean", (Keeper,), {"STATE": ("kept",)}),
    )
    with pytest.raises(PowerCut):
        run(masked, tmp_path, "numpy", at=4)
    assert (tmp_path / "last.safetensors").exists()
    run(masked, tmp_path, "numpy", resume=True)
    np.testing.assert_array_equal(np.frombuffer(final(tmp_path)["mean1/kept"], np.float32), [6, np.nan])


def test_nan_in_weights_is_told_at_once(tmp_path, caplog):
    def spoil(layer, turn):
        assert caplog.text.count("dense1/weights is NaN") == (turn > 2)
        layer.weights.write(layer.weights.read() * (np.nan if turn == 2 else 1))

    def make():
        (dense := u.FullyConnected(2)).input = Array.zeros([1, 2])
        return loop(5, dense, Keeper(dense, spoil))[0]

    with pytest.raises(DivergenceError):
        run(make, tmp_path, "numpy")
