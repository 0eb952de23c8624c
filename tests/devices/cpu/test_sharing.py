"""Choosing between all threads and one, on a made-up clock."""

import pytest

from veles_lite.devices.cpu.sharing import Sharing


def seconds_for(sharing, stretches, shared, alone, steps=200):
    total = 0.0
    for _ in range(stretches):
        left = steps
        while left:
            is_alone, part = sharing.next_part(left)
            assert 0 < part <= left
            sharing.note(is_alone, part, seconds := part * (alone if is_alone else shared))
            total, left = total + seconds, left - part
    return total / (stretches * steps)


@pytest.mark.parametrize(("shared", "alone"), [(30e-6, 50e-6), (90e-6, 50e-6), (20e-6, 1000e-6)])
def test_it_comes_close_to_the_faster_way(shared, alone):
    assert seconds_for(Sharing(alone), 300, shared, alone) < 1.04 * min(shared, alone)


def test_it_follows_when_the_cores_move():
    sharing = Sharing(50e-6)
    for shared in (30e-6, 90e-6, 30e-6):
        assert seconds_for(sharing, 1000, shared, 50e-6) < 1.05 * min(shared, 50e-6)


def test_a_long_step_is_never_tried_alone():
    assert seconds_for(Sharing(0.01), 1000, shared=0.006, alone=1e9, steps=5) == pytest.approx(0.006)
