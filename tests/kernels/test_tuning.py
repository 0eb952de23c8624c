"""Choosing kernels by timing. The times are made up, so that the tests know which variant should win."""

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.backends import open_backend
from veles_lite import open_device, selection
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.devices.device import Candidate, Tuning
from veles_lite.kernels import program, tuning
from veles_lite.units.parallel.ranks import Ranks

X = np.random.default_rng(0).standard_normal((2, 8, 8, 12), np.float32)


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    device = open_backend("cuda")
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    monkeypatch.setattr(device, "tuning", Tuning(3, seconds=1e9))
    monkeypatch.setattr(tuning, "_LEAST_CYCLES", 0)
    return device


@pytest.fixture
def timed(monkeypatch):
    """Each variant is faster than the one before."""
    launches, real = [], tuning._Trial.seconds

    def seconds(trial, launch, copies):
        assert real(trial, launch, 2) > 0
        launches.append(launch)
        return 0.5 ** len(launches)

    monkeypatch.setattr(tuning._Trial, "seconds", seconds)
    return launches


def convolve(device):
    """The result, and the constants of the kernel that made it."""
    layer, chosen, real = u.Sequential(u.Conv(20, padding=1), u.Relu(), u.MaxPooling(2)), [], program.Program.substitute
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program.Program, "substitute", lambda own, new: chosen.extend(new) or real(own, new))
        return layer(X, device).tobytes(), next(launch.constants for launch in chosen if launch.name == "tiles")


def test_the_fastest_is_remembered_and_gives_the_same_bits(gpu, timed):
    tuned = convolve(gpu)
    assert len(timed) == 3 and tuned[1] == timed[-1].constants
    assert convolve(gpu) == tuned and len(timed) == 3
    gpu.tuning = None
    assert convolve(gpu) == (tuned[0], timed[0].constants)


def test_a_longer_search_goes_on_where_a_short_one_stopped(gpu, timed):
    convolve(gpu)
    gpu.tuning = Tuning(5, seconds=1e9)
    assert convolve(gpu)[1] == timed[-1].constants and len(timed) == 8


def test_a_variant_with_other_bits_does_not_compete(gpu, timed, monkeypatch):
    def source(launch, *arguments):
        text = real(launch, *arguments)
        return (
            text
            if launch.constants == first
            else text.replace("column[i] * row[j];", "column[i] * row[j] * 1.0000001f;")
        )

    tuner, gpu.tuning = gpu.tuning, None
    (expected, first), real, gpu.tuning = convolve(gpu), program.kernel_source, tuner
    monkeypatch.setattr(program, "kernel_source", source)
    assert convolve(gpu) == (expected, first)
    assert len(timed) == 1


def test_it_stops_when_its_time_is_spent(gpu, timed):
    gpu.tuning.seconds = 1e-9
    u.Sequential(u.Conv(4), u.Conv(40))(X, gpu)
    assert {launch.constants["FILTERS"] for launch in timed} in ({4}, {40})


def test_only_a_gpu_tunes_unless_told_not_to(monkeypatch):
    monkeypatch.setattr(selection, "Tuning", Tuning)
    assert open_device("cpu").tuning is None
    device = open_device("opencl")
    monkeypatch.setattr(
        selection, "list_candidates", lambda _: [Candidate("opencl", "", "discrete GPU", lambda: device)]
    )
    assert open_device("opencl").tuning == Tuning()
    assert open_device("opencl", tune=False).tuning is None


def test_the_command(gpu, timed, monkeypatch, tmp_path):
    (file := tmp_path / "net.py").write_text(
        "from veles_lite.units import *\n"
        "def workflow(): return Training(load_dataset('digits'), [FullyConnected(10)], SoftmaxCrossEntropy())"
    )
    assert "Only a GPU's kernels are tuned" in CliRunner().invoke(app, ["tune", str(file), "--device", "cpu"]).output
    monkeypatch.setattr(Ranks, "open_device", lambda *_: gpu)
    outputs = [" ".join(CliRunner().invoke(app, ["tune", str(file), "--variants", "2"]).output.split()) for _ in "ab"]
    assert "2 kernels take 312.500 ms in all, where untuned they take 625.000 ms" in outputs[0]
    assert "tuned already" in outputs[1]
