"""Real jobs of two and three ranks on this machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.backends import open_backend, unavailable
from tests.units.parallel import shared_runs
from veles_lite import BadFormatError, open_device, selection
from veles_lite.devices import cores
from veles_lite.devices.device import Candidate, NumpyDevice
from veles_lite.testing import assert_close
from veles_lite.units.parallel.ranks import Ranks

RUN = ["-m", "veles_lite", "run", shared_runs.__file__, "--device", "numpy:float64"]
SCRIPT = """import os, sys, time
from tests.units.parallel.shared_runs import build, images
from veles_lite.units import SGD, Training
LAST = os.environ["PMI_RANK"] == "1"
"""


def job(ranks, *arguments, **environment):
    """The timeout is for a job that hangs."""
    if not (mpiexec := shutil.which("mpiexec", path=Path(sys.executable).parent)):
        unavailable("PyPI's mpich is not installed")
    command = [*[mpiexec, "-n", str(ranks)] * (ranks > 1), sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)


def test_each_rank_takes_its_share_of_the_cores():
    code = """if True:
        from veles_lite.devices import cores
        cores.allowed_cores, cores._quotas = lambda: frozenset(range(12)), lambda root: []
        cores.fast_cores = lambda allowed, root=None: len(allowed)
        from veles_lite.units.parallel.launcher import world
        assert world().open_device("cpu").target.cores == 4
        assert world().open_device("cpu", threads=5).target.cores == 5"""
    assert (done := job(3, "-c", code)).returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("options", ["", "--bind-to core", "--map-by slot:PE=1"])
def test_open_mpi_binds_a_rank_to_one_core_only_if_asked(ranks, options):
    allowed = cores.allowed_cores()
    if not (mpiexec := shutil.which("mpiexec.openmpi")):
        unavailable("Debian's openmpi-bin is not installed")
    if cores.fast_cores(allowed) < 2:
        pytest.skip("it needs two physical cores")
    code = "import os, veles_lite.units.parallel.launcher as l; l.world(); print(len(os.sched_getaffinity(0)), '')"
    command = [mpiexec, "--allow-run-as-root", *options.split(), "-n", str(ranks), sys.executable, "-c", code]
    environment = os.environ | {"MPI4PY_LIBMPI": "libmpi.so.40", "OMPI_MCA_btl": "self,vader"}
    counts = subprocess.check_output(command, text=True, timeout=600, env=environment).split()
    assert [int(count) == len(allowed) for count in counts] == [not options] * ranks


@pytest.mark.parametrize(
    ("ranks", "device", "runs", "tolerance"),
    [
        (2, "numpy:float64", ["images", "normalized"], 1e-9),
        (3, "numpy:float64", shared_runs.RUNS, 1e-9),
        (2, "cpu", ["images", "own", "two heads", "normalized", "synchronized"], 1e-4),
        (2, "cpu", ["rows", "many rows"], 1e-4),
        (2, "cpu", ["pytorch"], 1e-9),
        (2, "cpu", ["doubles"], 1e-9),
        (2, "opencl", ["images"], 1e-4),
        (2, "cuda", ["streamed"], 1e-4),
        pytest.param(3, "cpu", shared_runs.RUNS, 1e-4, marks=pytest.mark.sweep),
        pytest.param(3, "opencl", shared_runs.RUNS, 1e-4, marks=pytest.mark.sweep),
        pytest.param(3, "cuda", shared_runs.RUNS, 1e-4, marks=pytest.mark.sweep),
    ],
)
@pytest.mark.slow
def test_ranks_train_as_one_process_does(tmp_path, ranks, device, runs, tolerance):
    open_backend(device.partition(":")[0])
    glue = ["-m", "tests.cuda_glue"] if device == "cuda" else []
    result = job(ranks, *glue, shared_runs.__file__, device, tmp_path, *runs)
    assert result.returncode == 0, result.stderr
    for run in runs:
        first, *others = (np.load(tmp_path / f"{run}-{rank}.npz") for rank in range(ranks))
        for name, expected in shared_runs.outcome(run, "numpy:float64").items():
            assert all(np.array_equal(first[name], other[name]) for other in others), name
            if run != "normalized":  # each rank standardizes its own slice
                assert_close(first[name], expected, f"{run}: {name}", tolerance)
            elif "running" in name:
                assert 0 < np.abs(first[name] - expected).max() < 0.1


def test_a_bucket_sets_out_before_the_backward_pass_has_ended():
    steps = """if True:
        from veles_lite.units.training import buckets
        buckets._BUCKET_VALUES, events = 10, []
        t = build("images", epochs=1)
        t.initialize("cpu")
        start, written_last = t.ranks.start_sum, t.layers[2].weights.gradient
        t.ranks.start_sum = lambda *given, **options: events.append(written_last.version) or start(*given, **options)
        t.run()
        assert events[-1] == events[-2] + 1 and len(events) == 10, events"""
    assert (done := job(2, "-c", SCRIPT + steps)).returncode == 0, done.stderr


def test_a_large_table_crosses_as_rows():
    steps = """if True:
        t, sizes = build("rows", epochs=1), []
        start = t.ranks.start_sum
        t.ranks.start_sum = lambda values, **options: sizes.append(values.size) or start(values, **options)
        t.fit("cpu")
        assert max(sizes) < 100 and t.layers[0].weights.gradient.expand, sizes"""
    assert (done := job(2, "-c", SCRIPT + steps)).returncode == 0, done.stderr


def losses(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [[line["train_loss"], line["validation_loss"]] for line in lines]


@pytest.mark.parametrize(
    ("mishap", "cause", "ranks_after"),
    [("raise", "the sensor has failed\nThis happened on rank 1", 3), ("SIGKILL", "Killed", 1), ("SIGTERM", "Saved", 2)],
)
@pytest.mark.slow
def test_one_ranks_end_is_everyones_and_any_number_can_resume(tmp_path, mishap, cause, ranks_after):
    seconds = 300 if mishap == "SIGTERM" else 0
    stopped = job(2, *RUN, f"mishap={mishap}", "--out", tmp_path, "--snapshot-seconds", seconds)
    assert stopped.returncode != 0
    assert cause in stopped.stdout + stopped.stderr
    resumed = job(ranks_after, *RUN, "--out", tmp_path, "--resume")
    assert (resumed.returncode, resumed.stderr) == (0, "")
    assert [resumed.stdout.count(text) for text in ("built", "epoch 1/3", "epoch 2/3", "best epoch")] == [1, 0, 1, 1]
    assert_close(losses(tmp_path), shared_runs.outcome("images", "numpy:float64")["losses"], tolerance=1e-9)


@pytest.mark.parametrize(("way", "at"), [("stop", 3), ("stop", 8), ("complete", 3)])
def test_a_stop_on_one_rank_ends_all_of_them_well(tmp_path, way, at):
    result = job(2, *RUN, f"mishap={way}", f"at={at}", "--out", tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "best epoch 1  test loss" in result.stdout
    assert len(losses(tmp_path)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RUN, "uneven=true"], "Rank 1 differs from rank 0 in its settings"),
        (["-m", "veles_lite", "run", "heat", "--device", "numpy"], "Ranks can share only a Training"),
    ],
)
def test_what_ranks_cannot_share_is_refused(arguments, message):
    result = job(2, *arguments)
    assert result.returncode != 0
    assert message in result.stderr


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("assert not LAST, 'no data'; build('images').fit('numpy')", "no data"),
        ("t = build('images'); LAST and sys.exit(); t.fit('numpy')", "Rank 1 has ended"),
        ("t = build('images'); t.fit('numpy'); t.save(sys.executable + '/a'); t.fit('numpy')", "can't be written"),
        ("t = Training(*images(), SGD(momentum=LAST / 2)); t.fit('numpy')", "differs from rank 0 in its loss, optim"),
    ],
)
def test_a_script_never_waits_for_a_rank_that_is_gone(steps, message):
    result = job(2, "-c", SCRIPT + steps)
    assert result.returncode != 0
    assert message in result.stderr


def test_a_script_goes_on_after_an_error_that_it_has_caught(tmp_path):
    steps = "t = build('streamed'); t.fit('numpy'); t.epochs = 0\ntry: t.fit('numpy')\nexcept Exception: t.epochs = 1\n"
    steps += f"t.initialize('numpy'); time.sleep(0 if LAST else 1); t.save({str(tmp_path / 'a')!r})"
    assert job(2, "-c", SCRIPT + steps).returncode == 0
    assert (tmp_path / "a").exists()


def test_without_the_extra_nothing_trains(tmp_path):
    code = "import sys; sys.modules['mpi4py'] = None; from veles_lite.cli.app import main; main()"
    result = job(2, "-c", code, *RUN[2:], "--out", tmp_path / "run")
    assert result.returncode != 0
    assert "pip install '.[mpi]'" in result.stderr
    assert not (tmp_path / "run").exists()


def test_a_launcher_of_another_library_is_noticed():
    assert "2 ranks were launched, but MPI sees 1" in job(1, *RUN, SLURM_STEP_NUM_TASKS="2").stderr


@pytest.mark.parametrize("environment", [{}, {"PMI_SIZE": "2", "VELES_LITE_MPI": "0"}])
def test_a_run_by_itself_never_imports_mpi(environment):
    result = job(1, "-X", "importtime", *RUN, **environment)
    assert "best epoch" in result.stdout
    assert "veles_lite.units" in result.stderr
    assert "mpi4py" not in result.stderr


def test_a_batch_needs_a_row_for_each_rank():
    ranks = Ranks()
    ranks.size = 3
    with pytest.raises(BadFormatError, match="a batch of 2 can't be shared among 3 ranks"):
        ranks.rows(2)


def test_local_ranks_take_devices_of_one_kind_in_turn(monkeypatch):
    def candidate(name, kind):
        device = NumpyDevice()
        device.name = name
        return Candidate("opencl", name, kind, lambda: device)

    listed = [candidate("a", "discrete GPU"), candidate("b", "discrete GPU"), candidate("c", "CPU")]
    monkeypatch.setattr(selection, "list_candidates", lambda backend: listed)
    assert [open_device("opencl", local_rank=rank).name for rank in range(3)] == ["a", "b", "a"]


@pytest.mark.slow
@pytest.mark.parametrize(("value", "event"), [(-4, "sqrt made NaN"), (0, "the gradient of sqrt made")])
def test_all_ranks_name_the_fault_that_one_has_made(value, event):
    code = f"""if True:
        from tests.units.training.test_divergence import Apply, build, failure, marks, root, u, with_value
        marks._LEAST_SECONDS, marks._STEPS_BETWEEN_VOTES = 0, 2
        training = build(Apply(root), u.BatchNorm(), x=with_value({value}), sync_batch_norm=True)
        assert "In own (Apply), {event}" in (message := failure(training, "cpu")), message"""
    assert (done := job(2, "-c", code)).returncode == 0, done.stderr
