"""Each program is tried on a driver before it runs there. A cpu device plays the driver, with faults planted for it."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import open_backend
from tests.compiler import test_fusion
from veles_lite import DeviceError, grad, jit, open_device, ops
from veles_lite import units as u
from veles_lite.compiler import executable, reference
from veles_lite.devices.device import CompileError
from veles_lite.parity.cases import CASES
from veles_lite.trust import child, trials
from veles_lite.trust.rehearsal import run_all
from veles_lite.trust.trials import Trials

X = np.random.default_rng(0).standard_normal((22, 6, 6, 2), np.float32)
LABELS = np.arange(22) % 3
MARK = 99
"""The driver's target has so few arguments."""


@pytest.fixture
def driver(cpu):
    device = open_device("cpu")
    device.trials = Trials()
    device.target, device.fallback = replace(device.target, argument_limit=MARK), lambda: cpu
    return device


@pytest.fixture
def plant(monkeypatch):
    """Puts a statement after the generated ones, in the driver's kernels for the groups that `where` picks."""

    def plant(statement, where=lambda group: True):
        def lower(group, placement, target, *rest, real=executable.lower):
            for launch in real(group, placement, target, *rest):
                if target.argument_limit == MARK and "STATEMENTS" in launch.constants and where(group):
                    result = f"array{len(launch.reads)}"
                    text = f"{launch.constants['STATEMENTS']} {statement.replace('RESULT', result)}"
                    launch = replace(launch, constants={**launch.constants, "STATEMENTS": text})
                yield launch

        monkeypatch.setattr(executable, "lower", lower)

    return plant


WRONG, CRASH = "RESULT[3] = 7;", "RESULT[0] = *(GLOBAL volatile float*)8;"
HANG = "if (at == 0) for (volatile long i = 0; i < 1L << 38; i++);"  # for a minute or more


def doubled(device):
    function = jit(lambda x: 2 * x, device=device)
    assert np.array_equal(function(X), 2 * X)
    return function.device


def training():
    layers = [u.Conv(4, padding=1), u.BatchNorm(), u.Relu(), u.MaxPooling(2), u.Dropout(0.3), u.FullyConnected(3)]
    data = u.Dataset((X[:17], LABELS[:17]), (X[17:], LABELS[17:]))
    return u.Training(data, layers, u.SoftmaxCrossEntropy(), batch_size=8, epochs=2)


def weights_after_a_run(device):
    (run := training()).fit(device)
    return np.concatenate([tensor.read().ravel() for layer in run.layers for tensor in layer.parameters()])


@pytest.mark.parametrize(
    ("statement", "deed"),
    [
        (WRONG, "gets 1 of 1,584 values wrong"),
        (CRASH, "map.cl crashed"),
        ("no such statement", "doesn't compile"),
    ],
    ids=["wrong", "crash", "compile error"],
)
def test_a_fault_moves_auto_with_one_line_and_stops_a_named_device(driver, cpu, plant, statement, deed, caplog, capfd):
    plant(statement)
    assert doubled(driver) is cpu
    (line,) = caplog.messages
    assert (deed in line, "\n" in line, capfd.readouterr().err) == (True, False, "")
    driver.fallback = None
    with pytest.raises(DeviceError, match=deed):
        doubled(driver)


@pytest.mark.slow
def test_a_hang_moves_auto(driver, cpu, plant, caplog, monkeypatch):
    def in_a_child(device, task, seconds, real=child.in_a_child):
        """A launch gets 3 s, and the compiler its usual time."""
        return real(device, task, 3 - child.TIMEOUT if task.func is run_all else seconds)

    monkeypatch.setattr(child, "in_a_child", in_a_child)
    plant(HANG)
    assert doubled(driver) is cpu
    assert "map.cl hangs" in caplog.text


@pytest.mark.parametrize("statement", ["", WRONG])
def test_the_verdict_is_remembered(driver, cpu, plant, statement, monkeypatch):
    plant(statement)
    assert doubled(driver) is (cpu if statement else driver)
    monkeypatch.delattr(trials, "_rehearse")
    monkeypatch.delattr(Trials, "_compare")
    assert doubled(driver) is (cpu if statement else driver)


def test_without_a_child_process_wrong_results_are_still_found(driver, cpu, plant, no_child):
    plant(WRONG)
    assert doubled(driver) is cpu
    assert not child._IDLE


def test_a_compile_error_never_ends_on_numpy(driver, plant, no_child):
    plant("no such statement")
    driver.fallback = lambda: open_device("numpy")
    with pytest.raises(CompileError):
        doubled(driver)


def test_what_the_time_leaves_over_has_its_turn_in_a_later_run(driver, cpu, plant, no_child):
    plant(WRONG)
    driver.trials._spent, driver.trials._since = trials.SECONDS, np.inf
    function = jit(lambda x: 2 * x, device=driver)
    function(X)
    assert function.device is driver
    driver.trials = Trials()
    assert doubled(driver) is cpu


def test_trials_leave_a_run_as_it_is(driver, cpu, stored, caplog):
    driver.target = cpu.target
    assert np.array_equal(weights_after_a_run(driver), weights_after_a_run(cpu))
    assert ({*stored.values()}, caplog.text) == ({b"passed"}, "")


def test_a_fault_in_the_middle_of_a_run_moves_the_programs_that_are_still_to_come(driver, cpu, plant, caplog, no_child):
    def is_for_validation(group):
        return isinstance(group.scope.owner, u.FullyConnected) and next(iter(group.results)).shape[0] == 5

    plant("epilogue.array1[1] = 7;", is_for_validation)
    assert np.allclose(weights_after_a_run(driver), weights_after_a_run(cpu), atol=1e-5)
    (line,) = caplog.messages
    assert "the MatMul kernel of dense1" in line


def test_arrays_that_an_earlier_program_keeps_no_values_of_are_no_obstacle(driver, no_child, share_everything, stored):
    driver.fallback = None
    test_fusion.training().fit(driver)
    assert {*stored.values()} == {b"passed"}


def test_a_wrong_batch_is_found(driver, cpu, no_child, monkeypatch, caplog):
    def launches(loader, target, real=u.Loader.launches):
        (launch,) = real(loader, target)
        rounds = launch.constants["SHUFFLE_ROUNDS"] - (target.argument_limit == MARK)
        yield replace(launch, constants={**launch.constants, "SHUFFLE_ROUNDS": rounds})

    monkeypatch.setattr(u.Loader, "launches", launches)
    (run := training()).initialize(driver)
    assert run.device is cpu
    assert "serves a wrong batch" in caplog.text


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_few_wrong_values_would_show_in_each_result_of_a_network(driver, no_child, precision, monkeypatch):
    missed, real = [], reference.GroupsReference.mismatch

    def mismatch(own, before, after):
        for array in {own.placement.array(value) for group in own.groups for value in group.results} & {*after}:
            spoilt = after[array].copy()
            if spoilt.dtype.kind == "f":
                spoilt.flat[::50] += 1 + np.abs(spoilt).max()
            else:
                spoilt.reshape(-1).view(np.uint8)[spoilt.itemsize - 1 :: 50 * spoilt.itemsize] ^= (
                    1 if spoilt.dtype == bool else 65
                )
            missed.append(real(own, before, {**after, array: spoilt}) is None)
        return real(own, before, after)

    monkeypatch.setattr(reference.GroupsReference, "mismatch", mismatch)
    (run := training()).precision = precision
    run.initialize(driver)
    assert (run.device, len(missed) > 20, sum(missed)) == (driver, True, 0)


def near_ties(x):
    """Which of these sums is the largest, and the sign of the others, is a matter of rounding."""
    sums = ops.stack([ops.sum(ops.roll(x, shift, 1), 1) for shift in range(5)], 1)
    return ops.argmax(sums, 1), sums > sums[:, :1], ops.floor(x / 3 * 3 / x)


def chaos(x):
    return ops.scan(lambda own, _: (3.9 * own * (1 - own) + 1e-9 * x, None), x / 2, length=300)[0]


def cancelling(x):
    return ops.sum(x - ops.mean(x, 0), 0), grad(lambda x: ops.sum(x[:, :1] * ops.softmax(x[:, :1])))(x)


@pytest.mark.parametrize("function", [near_ties, chaos, cancelling, lambda x: ops.normal(x.shape) > x])
def test_rounding_raises_no_alarm(driver, no_child, function, stored):
    driver.fallback = None
    jit(function, device=driver)(np.ones((300, 70), np.float32))
    assert {*stored.values()} == {b"passed"}


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (lambda x: ops.tanh(x @ X[0, 0, :2] + 1), u.Sequences([X[0, 0], X[1, 0, :3]])),
        (u.GRU(3), u.Sequences([X[0, 0], X[1, 0, :3]])),
        (lambda x: ops.searchsorted(x, x), np.arange(99, dtype=np.float32)),
        (ops.linalg.det, X[..., 0]),
    ],
    ids=["padding", "padded memory", "sorted", "pivots"],
)
def test_what_an_operation_leaves_open_raises_no_alarm(driver, no_child, function, argument, stored):
    driver.fallback = None
    jit(grad(lambda x: ops.sum(function(x) * ops.sum(x))), device=driver)(argument)
    assert {*stored.values()} == {b"passed"}


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["cpu", "cuda"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_no_parity_case_raises_an_alarm(label, case, no_child, monkeypatch):
    monkeypatch.setattr("veles_lite.selection.vet", lambda device: None)
    monkeypatch.setattr(device := open_backend(label), "trials", Trials())
    case.check(device)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_an_update_by_rows_is_judged_by_its_rows(driver, cpu, no_child, monkeypatch, is_faulty):
    def lower(group, placement, target, *rest, real=executable.lower):
        for launch in real(group, placement, target, *rest):
            stores_nothing = is_faulty and target.argument_limit == MARK and launch.name == "store_rows"
            yield replace(launch, sizes={**launch.sizes, "COUNT": 0}) if stores_nothing else launch

    monkeypatch.setattr(executable, "lower", lower)
    tokens = np.arange(44).reshape(22, 2) * 200
    layers = [u.Embedding(9000, 8), u.GlobalAvgPooling(), u.FullyConnected(3)]
    run = u.Training(
        u.Dataset((tokens, LABELS), (tokens, LABELS)), layers, u.SoftmaxCrossEntropy(), u.Adam(0.1), epochs=1
    )
    run.fit(driver)
    assert run.device is (cpu if is_faulty else driver)
