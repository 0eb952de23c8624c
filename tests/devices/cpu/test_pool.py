"""The thread pool: order, whole steps, sleep, interrupts and memory."""

import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

from veles_lite import Array, Grid, Launch, open_device
from veles_lite.benchmark import NETS
from veles_lite.devices.cpu import pool
from veles_lite.devices.cpu.toolchain import host_toolchain
from veles_lite.flow import stretches
from veles_lite.kernels.program import Program
from veles_lite.units import load_dataset

KERNELS = Path(__file__).with_name("pool.cl")


def launch(kernel, groups, **arrays):
    return Launch(KERNELS, kernel, grid=Grid(groups), **arrays)


def mixing(device, groups, rounds):
    """Each launch reads what other groups wrote in the one before, so any slip in order or count shows."""
    first, second = (Array(np.arange(groups, dtype=np.int32)) for _ in range(2))
    there, back = (
        launch("stir", groups, reads=[first], updates=[second]),
        launch("stir", groups, reads=[second], updates=[first]),
    )
    return Program(device, lambda target: [there, back] * rounds), first


def mixed(groups, rounds):
    first = second = np.arange(groups, dtype=np.uint32)
    for _ in range(rounds):
        second = 3 * second + first[::-1] + 1
        first = 3 * first + second[::-1] + 1
    return first.view(np.int32).tolist()


@pytest.mark.parametrize("threads", [1, 2, 5, 64])
@pytest.mark.parametrize("groups", [1, 3, 64, 1001])
def test_each_group_runs_once_and_each_launch_after_the_last(threads, groups):
    program, result = mixing(open_device("cpu", threads=threads), groups, rounds=5)
    for _ in range(600):
        program.run()
    assert result.read().tolist() == mixed(groups, 3000)


def test_a_step_may_be_longer_than_the_queue():
    program, result = mixing(open_device("cpu", threads=3), 7, rounds=2500)
    program.run()
    program.run()
    assert result.read().tolist() == mixed(7, 5000)


def test_devices_with_different_numbers_of_threads_share_the_pool():
    programs = [mixing(open_device("cpu", threads=threads), 50, rounds=3) for threads in (1, 6, 2)]
    for _ in range(200):
        for program, _ in programs:
            program.run()
    assert [result.read().tolist() for _, result in programs] == [mixed(50, 600)] * 3


def test_a_training_step_goes_over_in_one_call(monkeypatch):
    monkeypatch.setattr(stretches, "SECONDS", 0)
    device, flow = open_device("cpu"), NETS["mlp"].training(load_dataset("digits").train, steps=50)
    flow.fit(device)
    sizes, hand_over = [], device.pool._hand_over

    def counted(batch, times, still_held):
        sizes.append(len(batch))
        hand_over(batch, times, still_held)

    monkeypatch.setattr(device.pool, "_hand_over", counted)
    flow.run()
    assert sizes.count(max(sizes)) >= 48


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("groups", "rounds", "times"), [(3, 2, 5000), (100_001, 2, 5), (7, 1500, 3)])
def test_launches_may_be_repeated_in_one_call(threads, groups, rounds, times):
    program, result = mixing(open_device("cpu", threads=threads), groups, rounds)
    program.run()
    Program.run_repeatedly([program], times)
    program.run()
    assert result.read().tolist() == mixed(groups, rounds * (times + 2))


def test_repeated_launches_may_change_between_one_thread_and_all(monkeypatch):
    ways = itertools.cycle([(True, 3), (False, 5), (False, 1)])
    monkeypatch.setattr(pool.Sharing, "next_part", lambda self, steps: next(ways))
    program, result = mixing(open_device("cpu", threads=3), 100_001, rounds=2)
    program.run()
    Program.run_repeatedly([program], 18)
    assert result.read().tolist() == mixed(100_001, 2 * 19)


def test_brief_launches_keep_their_order_among_shared_ones():
    device = open_device("cpu", threads=3)
    program, result = mixing(device, 64, rounds=20)
    draw = np.random.default_rng(0)
    program.bind()
    for _ in range(300):
        for bound, is_brief in zip(program.bound, draw.random(40) < 0.7, strict=True):
            bound.time.value = int(is_brief)
        program.run()
        device.flush()
    assert result.read().tolist() == mixed(64, 6000)


def test_a_few_brief_launches_go_past_the_queue(monkeypatch):
    device = open_device("cpu", threads=3)
    program, result = mixing(device, 5, rounds=2)
    device.synchronize()
    for bound in program.bind():
        bound.time.value = 1
    monkeypatch.setattr(device.pool, "_push", None)
    program.run()
    assert result.read().tolist() == mixed(5, 2)


def meeting(device, count):
    """Ends only if so many threads are in the launch at once."""
    arrived = Array.zeros([1], np.int32)
    Program(device, lambda target: [launch("meet", count, updates=[arrived])]).run()
    return arrived.read()[0]


def test_all_threads_take_part_and_then_sleep_until_they_are_needed():
    device = open_device("cpu", threads=9)
    for _ in range(3):
        assert meeting(device, 9) == 9
        deadline = time.monotonic() + 60
        while len(device.pool._asleep) < device.pool._started - 1:
            assert time.monotonic() < deadline, "a worker is still spinning"
            time.sleep(0.01)


def test_python_runs_on_while_a_launch_does():
    """The kernel waits for a value that only another Python thread can give it."""
    device, flag = open_device("cpu", threads=1), Array.zeros([1], np.int32)
    shared = flag.buffer(device).view(np.int32)

    def answer():
        while shared[0] == 0:
            time.sleep(0.001)
        shared[0] = 2

    threading.Thread(target=answer, daemon=True).start()
    Program(device, lambda target: [launch("wait_for_python", 1, updates=[flag])]).run()
    assert flag.read()[0] == 2


def test_ctrl_c_ends_a_step_that_would_take_for_ever():
    code = f"""if True:
        import numpy as np
        from veles_lite import Array, Grid, Launch, open_device
        from veles_lite.kernels.program import Program
        device, sums = open_device("cpu", threads=3), Array.zeros([3])
        program = Program(device, lambda _: [Launch({str(KERNELS)!r}, "dawdle", grid=Grid(3), updates=[sums])] * 2000)
        program.run()
        print(flush=True)
        device.synchronize()"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        try:
            assert process.communicate(timeout=30)[1].endswith(b"KeyboardInterrupt\n")
        finally:
            process.kill()
    assert process.returncode == -signal.SIGINT


def test_interrupts_lose_no_launch_and_repeat_none():
    device = open_device("cpu", threads=2)
    program, result = mixing(device, 1001, rounds=1500)
    program.bind()
    result.buffer(device)
    state = {"armed": False, "raised": 0, "runs": 0}

    def interrupt(*_):
        if state["armed"]:
            state.update(armed=False, raised=state["raised"] + 1)
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
    try:
        while state["raised"] < 20 or state["runs"] < 20:
            state["runs"] += 1
            assert state["runs"] < 2000, "no interrupt comes during a run"
            program.run()
            while device.pool._held or device.pool._in_flight:
                try:
                    state["armed"] = True
                    device.synchronize()
                    state["armed"] = False
                except KeyboardInterrupt:
                    pass
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert result.read().tolist() == mixed(1001, 1500 * state["runs"])


def test_a_thread_that_flushes_denormals_gets_the_same_results():
    import torch

    device, tiny = open_device("cpu", threads=1), Array(np.full(4, 1e-38, np.float32))
    program = Program(device, lambda target: [launch("quarter", 4, updates=[tiny])])
    tiny.buffer(device)
    assert torch.set_flush_denormal(True)
    try:
        program.run()
        device.synchronize()
        assert np.float32(1e-38) * np.float32(0.25) == 0  # the caller keeps its mode
    finally:
        torch.set_flush_denormal(False)
    assert tiny.read().tolist() == [np.float32(1e-38) * np.float32(0.25)] * 4 != [0] * 4


def test_code_and_memory_last_until_their_launches_have_run_and_no_longer():
    device, other = open_device("cpu"), open_device("cpu")
    program, result = mixing(device, 77, rounds=1)
    program.run()
    code, memory = weakref.ref(program._kernels[0].handle.library), result.buffer(device).view(np.int32)
    del device, program, result
    gc.collect()
    assert code() is not None
    other.synchronize()
    gc.collect()
    assert (code(), memory.tolist()) == (None, mixed(77, 1))


def test_python_and_c_agree_on_the_limits():
    text = host_toolchain().pool_text()
    assert f"#define MOST_THREADS {pool.MOST_THREADS}\n" in text
    assert f"#define QUEUE_LENGTH {2 * pool._LONGEST_BATCH}\n" in text
