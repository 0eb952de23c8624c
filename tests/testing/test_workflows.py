"""`check_parity` and `selftest FILE` on whole workflows."""

import itertools

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.sanitizer.own_units import COLUMNS, ROWS, unit_of
from tests.testing.test_functions import plant
from veles_lite import Array, OpsUnit, Pipeline, Sink, Source, Unit, Workflow, jit, ops
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.testing import MismatchError, check_parity


class Apply(OpsUnit):
    def __init__(self, function, name):
        super().__init__(name=name)
        self.function = function

    def forward(self, input):
        return self.function(input)


def chain(*units):
    flow = Workflow()
    units[0].link_from(flow.start_point).link_attrs(flow, "input")
    for before, unit in itertools.pairwise(units):
        unit.link_from(before).link_attrs(before, ("input", "output"))
    flow.end_point.link_from(units[-1])
    return flow


def three_units():
    return chain(Apply(ops.exp, "first"), Apply(ops.sin, "second"), Apply(ops.tanh, "third"))


def test_the_first_unit_that_differs_is_named_though_it_was_fused(cpu, monkeypatch, share_everything):
    assert 0 < check_parity(three_units, cpu, input=(5, 7)) < 1e-5
    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError, match=r"^second \(Apply\) on cpu: output is"):
        check_parity(three_units, cpu, input=(5, 7))


def test_a_stray_write_names_its_unit(cpu, tmp_path):
    mine = unit_of(tmp_path, "FOR_EACH(i, COUNT + COLUMNS) output[i] = input[i % COUNT];", np.copy)
    with pytest.raises(
        MismatchError, match=r"^mine1 \(Mine\) on cpu: kernel 'mine' .* 16 values past the end of output"
    ):
        check_parity(lambda: chain(Apply(ops.exp, "first"), mine()), cpu, input=(ROWS, COLUMNS))


def training(out=None):
    rng = np.random.default_rng(0)
    data = u.Dataset((rng.normal(size=(40, 6)).astype(np.float32), rng.integers(3, size=40)))
    layers = [u.FullyConnected(8), u.BatchNorm(), u.Sinusoid(), u.Dropout(0.2), u.FullyConnected(3)]
    flow = u.Training(data, layers, u.SoftmaxCrossEntropy(), batch_size=8, epochs=10**6)
    flow.recorder.out = out
    return flow


def test_a_training_is_followed_for_a_few_steps_and_writes_nothing(device, tmp_path):
    check_parity(lambda: training(tmp_path / "run"), device)
    assert not [*tmp_path.iterdir()]


def test_a_wrong_backward_pass_is_named(cpu, monkeypatch):
    plant(monkeypatch, "cos", "({0})")
    with pytest.raises(MismatchError, match=r"^\S*sinusoid\S* \(Backward\) on cpu: input.gradient"):
        check_parity(training, cpu)


def test_a_pipeline_reads_a_few_items_once_and_leaves_no_trace(device, tmp_path, capsys):
    read, written, background = [], [], Array(np.zeros(7, np.float32))

    def camera(number):
        read.append(number)
        return np.random.default_rng().integers(60000, size=(3 + number, 7)).astype(np.uint16)

    def subtract(frame):
        background.write(0.9 * background + 0.1 * ops.mean(frame, 0))
        return frame - background

    def make():
        flow = Pipeline(Source(itertools.count(), camera), subtract, ops.square, Sink(lambda *x: written.append(x)))
        flow.out = tmp_path / "results"
        return flow

    assert 0 < check_parity(make, device) < 1e-5
    assert (read, written, [*tmp_path.iterdir()], capsys.readouterr().out) == ([0, 1, 2], [], [], "")
    assert not background.read().any()


def test_a_shape_that_comes_after_the_first_items_is_checked(cpu, monkeypatch, share_everything):
    def make():
        frames = Source(range(9), lambda number: np.ones(4 + (number == 7), np.float32))
        return Pipeline(frames, lambda x: ops.sin(x) if x.size == 5 else ops.cos(x), Sink())

    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError, match="in firing 3"):
        check_parity(make, cpu)


def test_a_wrong_stage_is_named_with_its_firing(cpu, monkeypatch, share_everything):
    def make():
        frames = Source([0.0, 1.0], lambda level: np.full((4, 5), level, np.float32))
        return Pipeline(frames, ops.square, ops.sin, ops.exp, Sink(), on_error="skip")

    plant(monkeypatch, "sin", "({0})")
    with pytest.raises(MismatchError, match=r"^sin \(Stage\) on cpu: output, in firing 2, is 1.0"):
        check_parity(make, cpu)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["digits", "heat", "microscopy", "spectrogram", "kohonen"])
def test_selftest_passes_a_bundled_workflow(name, cpu):
    result = CliRunner().invoke(app, ["selftest", name, "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert " ok\n" in result.stdout


FILE = """
from pathlib import Path
import numpy as np
from veles_lite import Array, KernelUnit, Launch, Pipeline, Sink, Source, ops

class Twice(KernelUnit):
    def prepare(self):
        self.output.allocate(self.input.shape)

    def numpy_run(self):
        self.output.write(2 * self.input.read())

    def launches(self, target):
        file, constants = Path(__file__).with_suffix(".cl"), {"COUNT": self.input.size + self.extra}
        yield Launch(file, grid=self.input.size, reads=[self.input], writes=[self.output], constants=constants)

def workflow(extra: int = 0):
    twice = Twice()
    twice.output, twice.extra = Array(), extra
    return Pipeline(Source(range(10**9), lambda n: np.full(9, n, np.float32)), ops.exp, twice, Sink())
"""


def test_functions_that_a_unit_gives_to_jit(cpu):
    class Loop(Unit):
        def run(self):
            x, step = np.linspace(0, 1, 9, dtype=np.float32), jit(advance)
            while True:
                x = step(x, 2, rate=0.3)

    def advance(x, times, rate):
        return ops.sin(times * x) + rate

    def make():
        flow = Workflow()
        flow.end_point.link_from(Loop().link_from(flow.start_point))
        return flow

    assert 0 < check_parity(make, cpu) < 1e-6
    with pytest.raises(MismatchError, match="advance on cpu"):
        check_parity(make, cpu, tolerance=1e-12)


def test_selftest_checks_a_file_with_its_settings(cpu, tmp_path):
    (file := tmp_path / "twice.py").write_text(FILE)
    kernel = "KERNEL twice(IN(float) x, OUT(float) y) { FOR_EACH(i, COUNT) y[i] = 2 * x[i]; }"
    file.with_suffix(".cl").write_text(kernel)
    result = CliRunner().invoke(app, ["selftest", str(file), "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert [line.split()[0] for line in result.stdout.splitlines() if line.endswith(" ok")] == [
        "source",
        "exp",
        "twice1",
    ]
    result = CliRunner().invoke(app, ["selftest", str(file), "extra=1", "--device", "cpu"])
    assert result.exit_code == 1
    assert "twice1 (Twice) on cpu: kernel 'twice' in twice.cl wrote 1 value past" in " ".join(result.stdout.split())
