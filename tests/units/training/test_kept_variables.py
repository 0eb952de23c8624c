"""What units keep outside their attributes is there after a resume, or the resume is refused."""

import textwrap

import numpy as np
import pytest

from tests.flow.test_workers import loop
from tests.units.training.test_by_hand import PowerCut, run
from veles_lite import BadFormatError, Unit
from veles_lite import units as u

PROGRAM = """
{start}
class Base(Unit):
    total = 0

class Own(Base):
    {declared}
    def run(self):
        {step}
"""
CLOSURE = """
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
        return count
    return step
first, second = counter(), counter()
"""
METHOD = """
class Tally:
    def __init__(self):
        self.n = 0
    def step(self):
        self.n += 1
        return self.n
step = Tally().step
"""
KINDS = {
    "global": ("seen = 0", "global seen; seen += 1", "seen"),
    "global that the run makes": ("", "global last; last = last + 1 if 'last' in globals() else 1", "last"),
    "global that is only written": (
        "first = 0",
        "global first\n        if not self.total: first = self.total = 1",
        "first",
    ),
    "list": ("log = []; alias = log", "log.append(len(log))", "alias"),
    "array": ("sums = np.zeros(2); view = sums[:1]", "sums[0] += 1", "view.tolist()"),
    "generator": ("random = np.random.default_rng(0)", "random.random()", "random.random()"),
    "inherited class attribute": ("", "Base.total += 1", "Base.total, 'total' in vars(Own)"),
    "new class attribute": ("", "type(self).total += 1", "Base.total, Own.total"),
    "closures": (CLOSURE, "first(); second(); second()", "first(), second()"),
    "default": ("def note(seen=[]):\n    seen.append(1)\n    return len(seen)", "note()", "note()"),
    "function attribute": ("def note():\n    note.calls += 1\nnote.calls = 0", "note()", "note.calls"),
    "method": (METHOD, "step()", "step()"),
    "built-in method": ("log = []; note = log.append", "note(1)", "log"),
    "partial": ("import functools; log = []; note = functools.partial(list.append, log)", "note(1)", "log"),
}


def process(folder, start, step, at=None, declared="", **options):
    """Runs a program with fresh variables, as a new process would, and gives those."""
    variables = {"__name__": "program", "Unit": Unit, "np": np}
    exec(PROGRAM.format(start=textwrap.dedent(start), step=step, declared=declared), variables)
    run(lambda: loop(6, variables["Own"]())[0], folder, "numpy", at, **options)
    return variables


@pytest.mark.parametrize("name", KINDS)
def test_it_is_kept_through_two_resumes(tmp_path, name):
    start, step, look = KINDS[name]
    whole = process(tmp_path / "whole", start, step)
    for at in (3, 5):
        with pytest.raises(PowerCut):
            process(tmp_path / "cut", start, step, at, resume=True)
    assert eval(look, process(tmp_path / "cut", start, step, resume=True)) == eval(look, whole)


@pytest.mark.parametrize(
    ("start", "step"),
    [
        ("log = []", "log.append(object())"),
        ("log = (n for n in range(9))", "next(log)"),
        ("import io; log = io.StringIO()", "log.write('a')"),
    ],
)
def test_one_that_cant_be_kept_refuses_only_the_resume(tmp_path, caplog, start, step):
    process(tmp_path / "whole", start, step)
    assert caplog.text.count("The variable log holds") == 1
    with pytest.raises(PowerCut):
        process(tmp_path / "cut", start, step, 4)
    with pytest.raises(BadFormatError, match=r'variable log holds .*TRANSIENT = \("log",\)'):
        process(tmp_path / "cut", start, step, resume=True)
    process(tmp_path / "cut", start, step, declared='TRANSIENT = ("log",)', resume=True)


def test_a_global_that_the_run_only_reads_comes_from_the_program(tmp_path):
    with pytest.raises(PowerCut):
        process(tmp_path, "gains = [1]; log = []", "log.append(gains[0])", 4)
    log = process(tmp_path, "gains = [2]; log = []", "log.append(gains[0])", resume=True)["log"]
    assert (len(log), log[0], log[-1]) == (6, 1, 2)


def test_a_callbacks_variables_are_kept_whatever_built_in_units_call_transient(tmp_path):
    def train(at):
        best, history = 0, []

        def note(epoch):
            nonlocal best
            if epoch["epoch"] == at:
                raise PowerCut
            best += 1
            history.append(epoch["epoch"])

        data = u.Dataset((np.eye(4, dtype=np.float32), np.arange(4) % 2))
        training = u.Training(data, [u.FullyConnected(2)], u.SoftmaxCrossEntropy(), epochs=4, callback=note)
        training.fit("numpy", out=tmp_path, resume=True)
        return best, history

    with pytest.raises(PowerCut):
        train(at=3)
    assert train(at=0) == (4, [1, 2, 3, 4])
