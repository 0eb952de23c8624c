"""benchmarks/gpu_check.py gets few runs on a real GPU, so each must tell as much as it can."""

import json
import subprocess
import sys
from argparse import Namespace

import pytest

from benchmarks import gpu_check
from tests import ROOT
from tests.backends import open_backend

# In place of the steps' scripts. Parity is the real loop, over cases that pass, differ, lose the device and crash.
PARITY = """
import json, os, sys
from pathlib import Path
from benchmarks.gpu_parity import DeviceError, MismatchError, run_checks

def failing(error):
    def check(device):
        raise error
    return check

checks = {"sound": float, "differs": failing(MismatchError("by 0.5")), "lost": failing(DeviceError("illegal address"))}
checks |= {"crashes": lambda device: os.abort(), "last": float}
Path(sys.argv[1]).write_text(json.dumps(run_checks(checks, 0, Path(sys.argv[1]))))
"""
STEPS = """
import sys, time
from pathlib import Path
Path(sys.argv[1]).write_text('{"summary": "1.5 ms"}')
if sys.argv[2] == "hangs":
    time.sleep(60)
assert sys.argv[2] != "raises", "out of memory"
"""


def runner_in(folder, *, seconds=100, resume=False):
    runner = gpu_check.Runner(
        Namespace(seconds=seconds, resume=resume, rehearse=False, jobs=1, out=folder / "out"), folder
    )
    (folder / "gpu_parity").write_text(PARITY)
    (folder / "gpu_steps").write_text(STEPS)
    runner._script = folder.joinpath
    return runner


def test_parity_goes_on_after_a_crash_and_prints_each_reason(tmp_path, capsys):
    (runner := runner_in(tmp_path)).check_parity("parity")
    assert [*runner.steps["parity"]["errors"]] == ["sound", "last"]
    output = capsys.readouterr().out
    for reason in ("failed", "differs: by 0.5", "lost: illegal address", "crashes: It died of SIGABRT"):
        assert reason in output


def test_a_step_that_fails_or_hangs_keeps_its_figures_and_is_resumed(tmp_path, capsys):
    runner = runner_in(tmp_path)
    for name, share in (("raises", 1), ("hangs", 0.01), ("works", 1)):
        runner.benchmark(name, share, name)
    output = capsys.readouterr().out
    assert "AssertionError: out of memory" in output and "It was stopped after 1 s" in output
    assert output.count("1.5 ms") == 3
    runner = runner_in(tmp_path, resume=True)
    for name in ("raises", "hangs", "works"):
        runner.benchmark(name, 1, "works")
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["raises", "ok"], ["hangs", "ok"]]


def test_no_peer_runs_before_parity_the_sanitizers_and_our_own_timings(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check.shutil, "which", lambda name: None)
    runner = runner_in(tmp_path)
    runner.check_parity = runner.benchmark = lambda title, *_: runner.record(title, {"failures": []})
    gpu_check.run_steps(runner, ["mlp", "cnn"], [])
    titles = [*runner.steps]
    assert {*titles[:4]} == {"parity on CUDA", "parity on an OpenCL GPU", "memcheck", "racecheck"}
    assert titles[4:7] == ["cnn", "mlp", "cnn, beside eager PyTorch"]
    assert "compute-sanitizer isn't on the PATH" in runner.steps["memcheck"]["failures"][0]


@pytest.mark.sweep
def test_it_rehearses(tmp_path):
    open_backend("cuda")
    command = [sys.executable, ROOT / "benchmarks/gpu_check.py", "--rehearse", "--only", "mlp", "large-conv"]
    command += ["--seconds", "5000", "--out", tmp_path / "out.json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["emulated"]
    assert sum("tf32" in name for name in report["steps"]["parity on CUDA"]["errors"]) >= 5
    for title in ("mlp, beside compiled PyTorch", "large-conv, beside eager PyTorch"):
        assert report["steps"][title]["speed_ratio"].keys() == {"float32", "tf32", "bfloat16"}
