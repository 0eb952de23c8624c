"""A unit that has fired often takes a shortcut, and still notices every change."""

import numpy as np
import pytest

from tests.flow.test_accelerated import Scale
from tests.flow.test_control_flow import Countdown, Note, chain
from tests.flow.test_shapes import Camera, Twice, by_hand, wired
from veles_lite import Array, Bool, OpsUnit, Repeater, Unit, Workflow
from veles_lite.flow import schedule
from veles_lite.flow.unit import wiring
from veles_lite.units import Tanh


class Times(OpsUnit):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, input):
        return self.factor * input


def warm(flow, camera, last, factor):
    """Fires often enough for shortcuts, with other values each time. Gives the firings that took none in the end."""
    for turn in range(1, 41):
        camera.frame = np.full_like(camera.frame, turn)
        slow = sum(wiring(unit).slow_firings for unit in flow.walk())
        flow.run()
        assert np.array_equal(last.output.read(), factor * camera.frame)
    return sum(wiring(unit).slow_firings for unit in flow.walk()) - slow


@pytest.mark.parametrize("way", ["replaced", "rewritten"])
@pytest.mark.parametrize("kind", [Times, Scale])
def test_changes_take_effect_at_once(device, kind, way):
    camera, other = Camera(np.ones((2, 3), np.float32), way), Camera(np.ones((2, 3), np.float32), way)
    flow = wired(camera, unit := kind(2.0), last := Twice())
    flow.initialize(device)
    assert not warm(flow, camera, last, 4) or (device.backend, way) == ("numpy", "replaced")
    unit.factor = 3.0
    warm(flow, camera, last, 6)
    camera.frame = camera.frame.T
    flow.run()
    assert np.array_equal(last.output.read(), 6 * camera.frame)
    camera.frame = camera.frame.T
    flow.run()
    unit.link_attrs(other, ("input", "output"))
    flow.run()
    assert last.output.read().tolist() == [[6] * 3] * 2


def test_a_backend_by_hand_is_bound_again_when_its_first_array_is_back(device):
    unit, first, second = by_hand(device), Array(np.zeros(2, np.float32)), Array(np.ones(2, np.float32))
    unit.input = first
    unit.initialize(device)
    for unit.input in [*[first] * 10, second, first]:
        unit.run()
        assert np.array_equal(unit.output.read(), unit.input.read())


def test_results_that_were_read_stay_as_they_were(cpu):
    flow = wired(camera := Camera(np.ones(4, np.float32), "rewritten"), last := Tanh())
    flow.initialize(cpu)
    seen = []
    for turn in range(30):
        camera.frame = np.full(4, turn / 30, np.float32)
        flow.run()
        seen.append(last.output.frozen() if turn % 5 or turn < 10 else Array(np.tanh(camera.frame)))
    np.testing.assert_allclose([array.read()[0] for array in seen], np.tanh(np.arange(30) / 30), atol=1e-6)


def test_ever_new_paths_through_the_gates_take_bounded_memory(monkeypatch):
    monkeypatch.setattr(schedule, "_SPARE_TURNS", 0)
    log, expected, random = [], [], np.random.default_rng(0)
    notes = [Note(log, f"note{number}") for number in range(12)]

    class Dice(Unit):
        def run(self):
            for note in notes:
                note.gate_skip = Bool(random.random() < 0.5)
            expected.extend(note.name for note in notes if not note.gate_skip)

    flow, loop, count = Workflow(), Repeater(), Countdown(200)
    loop.link_from(flow.start_point, count)
    flow.end_point.link_from(count.link_from(chain(Dice(), *notes).link_from(loop)))
    loop.gate_block, flow.end_point.gate_block = count.done, ~count.done
    flow.initialize("numpy")
    flow.run()
    assert log == expected
    assert flow["workflow1"]._schedule._turn_count <= 16 * 15
