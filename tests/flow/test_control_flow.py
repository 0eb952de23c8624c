"""Control links, gates, loops and nesting."""

import itertools
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from veles_lite import Bool, GraphError, Repeater, Unit, Workflow


class Note(Unit):
    def __init__(self, log, name=None):
        super().__init__(name=name)
        self.log = log

    def run(self):
        self.log.append(self.name)


class Countdown(Unit):
    def __init__(self, left):
        super().__init__()
        self.left, self.done = left, Bool(False)

    def run(self):
        self.left -= 1
        self.done.set(self.left == 0)


def chain(*units, name=None):
    flow = Workflow(name=name)
    last = flow.start_point
    for unit in (*units, flow.end_point):
        last = unit.link_from(last)
    return flow


def loop(step, flow=None):
    flow, repeater = flow or Workflow(), Repeater()
    repeater.link_from(flow.start_point, step)
    step.link_from(repeater)
    flow.end_point.link_from(step)
    repeater.gate_block, flow.end_point.gate_block = step.done, ~step.done
    return flow


def run(flow):
    flow.initialize("numpy")
    flow.run()


def test_a_loop_runs_until_its_gate_closes():
    run(loop(step := Countdown(3)))
    assert step.left == 0


def test_a_unit_waits_for_all_its_sources():
    log, flow = [], Workflow()
    a, b, c, join = (Note(log, name) for name in "abcj")
    join.link_from(a.link_from(flow.start_point), c.link_from(b.link_from(flow.start_point)))
    flow.end_point.link_from(join)
    run(flow)
    assert log == ["a", "b", "c", "j"]


def test_a_side_branch_fires_in_every_round_and_in_the_last():
    log, step = [], Countdown(3)
    flow = loop(step)
    Note(log, "far").link_from(Note(log, "near").link_from(step))
    run(flow)
    assert log == ["near", "far"] * 3


def test_gate_skip_passes_the_signal_on():
    log = []
    flow = chain(Note(log, "a"), Note(log, "b"))
    flow["a"].gate_skip = skip = Bool(True)
    run(flow)
    skip.set(False)
    flow["b"].gate_skip.set(True)
    flow.run()
    assert log == ["b", "a"]


def test_gate_expressions_are_live():
    a, b = Bool(), Bool()
    expression, seen = (a & ~b) | (~a & b), []
    for first, second in [(0, 0), (0, 1), (1, 0), (1, 1)]:
        a.set(first)
        b.set(second)
        seen.append(bool(expression))
    assert seen == [False, True, True, False]
    with pytest.raises(GraphError, match="can't be set"):
        expression.set(True)


def test_a_plain_bool_is_no_gate():
    with pytest.raises(GraphError, match="must be a Bool"):
        Unit().gate_block = not Bool()


def test_a_misspelt_gate_is_refused():
    flow = chain(unit := Unit(name="u"))
    unit.gate_blok = Bool(True)
    with pytest.raises(GraphError, match=r"u \(Unit\).*Did you mean 'gate_block'"):
        flow.initialize("numpy")


def test_a_nested_workflow_runs_whole_at_each_firing():
    log, step = [], Countdown(2)
    flow = loop(step)
    chain(Note(log, "a"), Note(log, "b"), name="inner").link_from(step)
    run(flow)
    assert log == ["a", "b"] * 2
    assert flow["inner/b"].path == "inner/b"


def test_a_link_into_a_nested_workflow_is_refused():
    inner = chain(unit := Unit(), name="inner")
    flow = chain(inner)
    flow.end_point.link_from(unit)
    with pytest.raises(GraphError, match="crosses the border"):
        flow.initialize("numpy")


def test_loops_nest_in_one_graph():
    log, flow, outer, inner = [], Workflow(), Repeater(), Repeater()
    laps, steps = Countdown(2), Countdown(0)
    refill = Note(log, "refill")
    refill.run = lambda: (setattr(steps, "left", 3), steps.done.set(False), log.append("refill"))
    again = Note(log, "again").link_from(steps.link_from(inner))
    inner.link_from(refill.link_from(outer), again)
    outer.link_from(flow.start_point, laps.link_from(steps))
    flow.end_point.link_from(laps)
    again.gate_block, laps.gate_block = steps.done, ~steps.done
    outer.gate_block, flow.end_point.gate_block = laps.done, ~laps.done
    run(flow)
    assert log == ["refill", "again", "again"] * 2


def test_a_loop_without_a_repeater_is_refused():
    flow = chain(a := Unit(name="a"), b := Unit(name="b"))
    a.link_from(b)
    with pytest.raises(GraphError, match=r"loop (a → b → a|b → a → b) has no Repeater"):
        flow.initialize("numpy")


def test_an_unreachable_end_is_refused():
    flow = Workflow()
    Unit(name="last").link_from(flow.start_point)
    with pytest.raises(GraphError, match="end point: signals stop at last"):
        flow.initialize("numpy")


def test_a_source_that_never_fires_is_refused():
    flow = chain(Unit(name="waiter"))
    flow["waiter"].link_from(Unit(name="orphan"))
    with pytest.raises(GraphError, match=r"orphan \(Unit\) can never fire.*waiter"):
        flow.initialize("numpy")


def test_dead_signals_name_who_waited_for_whom():
    flow = chain(a := Unit(name="a"), join := Unit(name="join"))
    join.link_from(b := Unit(name="b").link_from(a))
    b.gate_block = Bool(True)
    with pytest.raises(GraphError, match=re.escape("b (Unit) was blocked by its gate_block; join (Unit) waited for b")):
        run(flow)


def test_run_needs_a_current_initialize():
    flow = chain(unit := Unit())
    with pytest.raises(GraphError, match="call initialize"):
        flow.run()
    flow.initialize("numpy")
    Unit().link_from(unit)
    with pytest.raises(GraphError, match="links have changed"):
        flow.run()


def test_a_unit_can_be_put_between_two_others():
    log = []
    flow = chain(a := Note(log, "a"), c := Note(log, "c"))
    c.unlink_from(a).link_from(Note(log, "b").link_from(a))
    run(flow)
    assert log == ["a", "b", "c"]


def test_default_names_are_stable_and_avoid_chosen_ones():
    flow = chain(first := Countdown(1), Unit(name="countdown2"), second := Countdown(1))
    assert (flow["countdown1"], flow["countdown3"]) == (first, second)
    Countdown(1).link_from(flow.start_point)
    assert flow["countdown1"] is first
    with pytest.raises(KeyError, match="Did you mean 'countdown"):
        flow["contdown1"]


def test_two_units_cannot_share_a_name():
    with pytest.raises(GraphError, match="2 units are named 'a'"):
        chain(Unit(name="a"), Unit(name="a")).initialize("numpy")


def calls_for_chain(length):
    """Counts function calls, which unlike time is the same on every machine."""
    units = [Unit() for _ in range(length)]
    units[0].value = 7
    calls = 0

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        for source, unit in itertools.pairwise(units):
            unit.link_attrs(source, "value")
            unit.run = lambda unit=unit: unit.value
        run(chain(*units))
    finally:
        sys.setprofile(None)
    assert units[-1].value == 7
    return calls


def test_a_long_chain_takes_linear_work_and_no_recursion():
    assert calls_for_chain(10_000) < 10.5 * calls_for_chain(1_000)


@st.composite
def graphs(draw):
    """For each unit: its sources among the earlier ones, and its gate."""
    return [
        (draw(st.sets(st.integers(-1, index - 1), min_size=1, max_size=3)), draw(st.sampled_from("---sb")))
        for index in range(draw(st.integers(1, 12)))
    ]


@given(graphs(), st.integers(1, 3))
def test_random_graphs_fire_as_a_plain_model_says(graph, rounds):
    log, step = [], Countdown(rounds)
    flow = loop(step)
    units, signals = {-1: step}, {-1: True}
    for index, (sources, gate) in enumerate(graph):
        units[index] = Note(log, f"u{index}").link_from(*(units[source] for source in sources))
        units[index].gate_skip, units[index].gate_block = Bool(gate == "s"), Bool(gate == "b")
        signals[index] = gate != "b" and all(signals[source] for source in sources)
    run(flow)
    runs = [f"u{index}" for index, (_, gate) in enumerate(graph) if signals[index] and gate != "s"]
    one_round = log[: len(runs)]
    assert sorted(one_round) == sorted(runs)
    assert log == one_round * rounds
    for index, (sources, _) in enumerate(graph):
        for earlier in {f"u{source}" for source in sources} & set(runs) if f"u{index}" in runs else ():
            assert one_round.index(earlier) < one_round.index(f"u{index}")


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 7)), max_size=16), st.sets(st.integers(1, 6)))
def test_any_graph_is_refused_or_reaches_its_end(links, repeaters):
    flow, log = Workflow(), []
    units = [
        flow.start_point,
        *(Repeater() if i in repeaters else Unit() for i in range(1, 7)),
        flow.end_point,
    ]
    flow.end_point.run = lambda: log.append("end")
    for source, target in links:
        units[target].link_from(units[source])
    try:
        flow.initialize("numpy")
    except GraphError as error:
        assert re.search(r"Repeater|never fire|No control link", str(error))
    else:
        flow.run()
        assert log == ["end"]


@pytest.mark.parametrize(("seed", "counters"), [(0, ()), (7, (3, 0)), (2**70, (2**32,))])
def test_a_units_generator_is_seeded_by_the_seed_the_counters_and_each_byte_of_its_name(seed, counters):
    unit = Unit(name="größe")
    chain(unit).initialize("numpy", seed=seed)
    expected = np.random.default_rng([seed, len(counters), *counters, *"größe".encode()])
    assert unit.random(*counters).bytes(32) == expected.bytes(32)
