"""Host units on worker threads."""

import threading
import time

import numpy as np
import pytest

from veles_lite import Array, BadFormatError, Bool, GraphError, OpsUnit, Repeater, Unit, Workflow
from veles_lite import units as u


class Calls(Unit):
    def __init__(self, action, threaded=True, **attributes):
        super().__init__()
        self.action, self.THREADED, self.seen = action, threaded, []
        vars(self).update(attributes)

    def run(self):
        self.action(self)


class Doubler(OpsUnit):
    def __init__(self):
        super().__init__()
        self.output = Array(np.ones(3, np.float32))

    def forward(self, output):
        return 2 * output


def loop(rounds, *body):
    """The body in a chain. The counter ends the run."""

    def count(unit):
        unit.count += 1
        unit.seen.append(unit.count)
        unit.done.set(unit.count == rounds)

    flow, repeater, counter = Workflow(), Repeater(), Calls(count, False, count=0, done=Bool())
    last = counter.link_from(repeater)
    for unit in body:
        last = unit.link_from(last)
    repeater.link_from(flow.start_point, last)
    flow.end_point.link_from(last)
    repeater.gate_block, flow.end_point.gate_block = counter.done, ~counter.done
    return flow, counter


def run(flow, device="numpy"):
    flow.initialize(device)
    flow.run()


def test_branches_overlap_with_each_other_and_with_the_main_thread():
    meeting, flow = threading.Barrier(3, timeout=30), Workflow()
    branches = [Calls(lambda unit: unit.seen.append(meeting.wait()), threaded) for threaded in (True, True, False)]
    flow.end_point.link_from(*(branch.link_from(flow.start_point) for branch in branches))
    run(flow)
    assert sorted(branch.seen[0] for branch in branches) == [0, 1, 2]


def test_it_sees_its_links_as_they_were_when_it_fired(device):
    moved_on = threading.Semaphore(0)

    def note(unit):
        assert unit.count == 4 or moved_on.acquire(timeout=30)
        unit.seen.append((unit.count, unit.counts[-1], bool(unit.done), unit.values.read()[0]))

    doubler = Doubler()
    flow, counter = loop(4, doubler, Calls(lambda unit: unit.count > 1 and moved_on.release(), False))
    flow["calls2"].link_attrs(counter, "count")
    watcher = Calls(note).link_from(flow["calls2"]).link_attrs(doubler, ("values", "output"))
    watcher.link_attrs(counter, "count", ("counts", "seen"), "done")
    run(flow, device)
    assert watcher.seen == [(n, n, n == 4, 2**n) for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("way", ["control link", "data link", "shared array", "held unit", "gate", "nested"])
def test_whatever_can_see_it_waits_for_it(way):
    def slowly(unit):
        time.sleep(0.02)
        unit.output.write(unit.output.read() + 1)
        unit.odd.set(unit.output.read()[0] % 2)

    flow, counter = loop(3)
    writer = Calls(slowly, output=Array.zeros([1]), odd=Bool()).link_from(counter)
    reader = Calls(lambda unit: unit.seen.append(writer.output.read()[0]), False)
    outer = Workflow() if way == "nested" else reader
    if way == "nested":
        outer.end_point.link_from(reader.link_from(outer.start_point))
    outer.link_from(writer if way == "control link" else counter)
    if way in ("data link", "nested"):
        reader.link_attrs(writer, "output")
    reader.held = {"shared array": [writer.output], "held unit": writer}.get(way)
    if way == "gate":
        reader.gate_skip = ~writer.odd
    run(flow)
    assert reader.seen == ([1, 3] if way == "gate" else [1, 2, 3])


@pytest.mark.parametrize("kind", [BadFormatError, KeyError])
def test_its_error_ends_the_run_under_its_name(kind):
    def fail(unit):
        raise kind("it broke")

    flow, counter = loop(10**9)
    Calls(fail).link_from(counter).gate_block = counter.done
    with pytest.raises(kind, match=r"calls2 \(Calls\)"):
        run(flow)
    assert not [thread for thread in threading.enumerate() if "worker" in thread.name]


def test_what_would_race_is_refused():
    flow, counter = loop(2)
    unit = Calls(lambda unit: setattr(unit, "count", 0)).link_from(counter).link_attrs(counter, "count")
    with pytest.raises(GraphError, match="can set only its own attributes, and 'count' is linked"):
        run(flow)
    unit.counter = counter
    with pytest.raises(GraphError, match="its 'counter' holds calls1"):
        run(flow)
    (doubler := Doubler()).THREADED = True
    with pytest.raises(GraphError, match="only a plain Unit can be THREADED"):
        run(loop(2, doubler)[0])


def test_a_training_gives_the_same_with_a_threaded_watcher(cpu):
    def watched(threaded):
        training = u.Training(u.load_dataset("digits"), [u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=2)
        watcher = Calls(lambda unit: unit.seen.append((unit.position, unit.weights.read().sum())), threaded)
        watcher.link_from(training.loss).link_attrs(training.layers[0], "weights")
        watcher.link_attrs(training.loader, "position")
        return training.fit(cpu)[-1]["validation_loss"], watcher.seen

    assert watched(True) == watched(False)
