"""Runs that are stopped, and go on."""

import errno
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.backends import open_backend
from tests.units.training import runs
from tests.units.training.runs import X, Y, build, results
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.data import rows
from veles_lite.snapshot import read_snapshot
from veles_lite.testing import assert_close
from veles_lite.units.loading import streaming

pytestmark = pytest.mark.usefixtures("no_reports")
ROUNDS = 8  # of an epoch: six of training, and two of validation


class PowerCut(Exception):
    pass


def cut():
    raise PowerCut


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """What an unbroken run leaves."""

    @cache
    def run(label="numpy", seed=3):
        build().fit(open_backend(label), seed=seed, out=(folder := tmp_path_factory.mktemp("whole")))
        return results(folder)

    return run


def loader_progress(folder):
    return read_snapshot(folder / "last.safetensors").facts["checkpoint"]["progress"]["/loader"]


def stopped(folder, at, device="numpy", seconds=0, **options):
    with pytest.raises(PowerCut):
        build(at=at, action=cut, **options).fit(device, seed=3, out=folder, snapshot_seconds=seconds)


@pytest.mark.parametrize(
    ("label", "at"),
    [("cpu", ROUNDS + 4), ("opencl", ROUNDS + 4), ("cuda", ROUNDS + 4)]
    + [("numpy", at) for at in (1, 2, 7, 8, 9, 20, 3 * ROUNDS, 3 * ROUNDS + 2)],
)
def test_a_resumed_run_gives_the_same_bits(tmp_path, whole, label, at):
    device = open_backend(label)
    stopped(tmp_path / "broken", at, device)
    resumed = build()
    resumed.fit(device, seed=3 if at == 1 else 0, out=tmp_path / "broken", resume=True)
    assert results(tmp_path / "broken") == whole(label)
    assert resumed["tripwire"].count.read() == 3 * ROUNDS + 2


def test_streamed_data_and_a_plateau_resume_too(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 3 * 8 * 65 * 4)
    np.save(tmp_path / "x.npy", X)
    data = u.Dataset((np.load(tmp_path / "x.npy", mmap_mode="r"), Y))
    options = {"data": data, "rate": u.OnPlateau(0.5, patience=0), "epochs": 5}
    whole = build(**options)
    whole.fit("numpy", seed=3, out=tmp_path / "whole")
    assert whole.loader.streamed and whole.optimizer.rate_at(0) < 0.5
    stopped(tmp_path / "broken", 32, **options)
    build(**options).fit("numpy", out=tmp_path / "broken", resume=True)
    assert results(tmp_path / "broken") == results(tmp_path / "whole")


def test_a_finished_run_resumes_to_the_same_end_or_goes_on_from_its_last_weights(tmp_path):
    options = {"rate": 0.05, "data": runs.MISLEADING, "monitor": "validation_loss"}
    short = build(4, **options)
    short.fit("numpy", out=tmp_path / "short")
    assert short.decision.best["epoch"] < 4
    before = results(tmp_path / "short")
    build(4, **options).fit("numpy", out=tmp_path / "short", resume=True)
    assert results(tmp_path / "short") == before
    build(6, **options).fit("numpy", out=tmp_path / "short", resume=True)
    build(6, **options).fit("numpy", out=tmp_path / "long")
    assert results(tmp_path / "short") == results(tmp_path / "long")


def test_the_schedule_stretches(tmp_path):
    build(2).fit("numpy", out=tmp_path)
    longer = build(4)
    history = longer.fit("numpy", out=tmp_path, resume=True)
    assert (len(history), longer.optimizer.step) == (4, 24)
    assert longer.optimizer.rate_at(12) == pytest.approx(0.025)
    assert history[3]["validation_loss"] != history[2]["validation_loss"]


def test_a_run_goes_on_on_another_backend(tmp_path, cpu):
    stopped(tmp_path, ROUNDS + 3)
    history = build().fit(cpu, out=tmp_path, resume=True)
    assert_close(*([epoch["train_loss"] for epoch in run] for run in (history, build().fit("numpy", seed=3))))


def test_a_kill_between_any_two_writes_loses_nothing(tmp_path, monkeypatch, whole):
    real = Path.replace
    for writes in range(1, 7):
        left = iter(range(writes))
        with monkeypatch.context() as patch, pytest.raises(PowerCut):
            patch.setattr(
                Path, "replace", lambda *paths, left=left: cut() if next(left, None) is None else real(*paths)
            )
            build().fit("numpy", seed=3, out=tmp_path / str(writes))
        build().fit("numpy", seed=3, out=tmp_path / str(writes), resume=True)
        assert results(tmp_path / str(writes)) == whole("numpy")


def command(folder, *settings):
    arguments = ["run", runs.__file__, *settings, "--device", "numpy", "--out", folder]
    return subprocess.run([sys.executable, "-m", "veles_lite", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("name", "code", "position"), [("SIGKILL", -9, 14), ("SIGTERM", 143, 24), ("SIGINT", 130, 24)])
def test_a_real_signal(tmp_path, whole, name, code, position):
    result = command(tmp_path / "broken", f"at={ROUNDS + 3}", f"send={name}")
    assert result.returncode == code
    assert ("--resume" in result.stderr) == (name != "SIGKILL")
    assert loader_progress(tmp_path / "broken")["position"] == position
    build().fit("numpy", out=tmp_path / "broken", resume=True)
    assert results(tmp_path / "broken") == whole(seed=0)


def test_a_full_disk_leaves_the_earlier_snapshot(tmp_path, monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(VelesError, match=r"No space left on device. The earlier one is intact"):
        build(at=ROUNDS + 1, action=lambda: monkeypatch.setattr(os, "fsync", no_room)).fit("numpy", out=tmp_path)
    assert loader_progress(tmp_path)["epoch"] == 1
    assert not list(tmp_path.glob(".*.part"))


def test_a_run_that_diverges_keeps_its_last_good_snapshot(tmp_path):
    training = build(at=ROUNDS + 2, action=lambda: training["dense1"].bias.write(np.full(10, np.nan)))
    with pytest.raises(VelesError, match="turned NaN"):
        training.fit("numpy", out=tmp_path, snapshot_seconds=0)
    for name in ("best", "last"):
        assert np.isfinite(u.load_model(tmp_path / f"{name}.safetensors", "numpy").predict(X)).all()


def test_two_runs_cannot_share_a_folder(tmp_path):
    seen = []
    build(at=ROUNDS + 1, action=lambda: seen.append(command(tmp_path, "--resume").stderr)).fit("numpy", out=tmp_path)
    assert "another run is using" in seen[0]


def test_a_new_run_leaves_anothers_results_alone(tmp_path):
    stopped(tmp_path, 3)
    with pytest.raises(VelesError, match=r"another run's last.safetensors.*resume=True"):
        build().fit("numpy", out=tmp_path)
    (tmp_path / "last.safetensors").rename(tmp_path / "best.safetensors")
    with pytest.raises(VelesError, match=r"best.safetensors, but no last.safetensors to resume"):
        build().fit("numpy", out=tmp_path, resume=True)
    with pytest.raises(VelesError, match="resuming needs a folder"):
        build().fit("numpy", resume=True)


def frozen():
    training = build()
    training["conv1"].freeze()
    return training


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build(filters=8), "its conv1 has filters=4, but here it is 8"),
        (frozen, "its conv1 has frozen=False, but here it is True"),
        (lambda: build(batch_size=4), "it has batch_size=8, but here it is 4"),
        (lambda: build(data=u.Dataset((X, Y))), "its train set was 42×8×8×1, but here it is 63×8×8×1"),
        (lambda: build(data=u.Dataset((X[1:43], Y[1:43]), (X, Y))), "its train set held other samples"),
        (
            lambda: u.Training(build().data, [u.FullyConnected(10)], u.SoftmaxCrossEntropy()),
            r"its layer 1 is shift1 \(random_shift\), but here it is dense1",
        ),
    ],
)
def test_another_run_is_not_resumed(tmp_path, make, message):
    stopped(tmp_path, ROUNDS + 3)
    before = {path: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    with pytest.raises(BadFormatError, match=message):
        make().fit("numpy", out=tmp_path, resume=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("[!.]*")} == before


def test_tensorboard_gets_each_epoch_once(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    with pytest.raises(PowerCut):
        build(at=ROUNDS + 2, action=cut).fit("numpy", out=tmp_path, tensorboard=True)
    history = build().fit("numpy", out=tmp_path, resume=True, tensorboard=True)
    (file,) = (tmp_path / "tensorboard").iterdir()
    content, found = file.read_bytes(), []
    while content:
        size = int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "train/loss"]
    assert_close(found, [(epoch["epoch"], epoch["train_loss"]) for epoch in history])


def test_a_rate_that_was_assigned_in_the_run_is_kept(tmp_path):
    def slowing(**options):
        training = build(**options)
        slower = runs.Tripwire(3, lambda: setattr(training.optimizer, "rate", 0.001))
        slower.name = "slower"
        slower.link_from(training.loader)
        return training

    with pytest.raises(PowerCut):
        slowing(at=11, action=cut).fit("numpy", out=tmp_path)
    resumed, unbroken = slowing().fit("numpy", out=tmp_path, resume=True), slowing().fit("numpy")
    assert resumed[-1]["train_loss"] == unbroken[-1]["train_loss"]


def test_momentum_may_be_turned_on(tmp_path):
    for epochs, momentum in ((1, 0), (2, 0.9)):
        optimizer = u.SGD(0.1, momentum)
        training = u.Training(runs.MISLEADING, u.FullyConnected(10), u.SoftmaxCrossEntropy(), optimizer, epochs=epochs)
        history = training.fit("numpy", out=tmp_path, resume=True)
    assert history[1]["train_loss"] < history[0]["train_loss"]


def test_a_parameter_without_axes_resumes(tmp_path):
    class Scale(u.Layer):
        def forward(self, x):
            return x * self.parameter("factor", (), init=1.0)

    def trained(epochs, **where):
        layers = [Scale(), u.FullyConnected(10)]
        training = u.Training(u.load_dataset("digits"), layers, u.SoftmaxCrossEntropy(), epochs=epochs)
        training.fit("numpy", **where)
        return layers[0].factor.read()

    assert trained(1, out=tmp_path) != trained(2, out=tmp_path, resume=True) == trained(2)
