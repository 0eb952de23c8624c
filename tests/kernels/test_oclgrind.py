"""Every kernel under Oclgrind, which finds the races and stray accesses that PoCL hides."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import unavailable
from veles_lite.parity.cases import CASES

pytestmark = pytest.mark.slow

UNITS = sorted({case.unit for case in CASES})
GROUPS = [UNITS[first::6] for first in range(6)]  # starting a process costs more than most units do


def oclgrind(tmp_path, *arguments):
    """The program's output, and Oclgrind's log. Its exit code says nothing about what it found."""
    if not shutil.which("oclgrind"):
        unavailable("oclgrind is not installed")
    log, script = tmp_path / "log", Path(__file__).with_name("under_oclgrind.py")
    options = ["--data-races", "--uniform-writes", "--max-errors", "5", "--log", log]
    result = subprocess.run(["oclgrind", *options, sys.executable, script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr + log.read_text()
    return result.stdout, log.read_text()


@pytest.mark.parametrize("units", GROUPS, ids="-".join)
@pytest.mark.parametrize(
    "shapes", ["gpu", "width4", *(pytest.param(f"width{width}", marks=pytest.mark.sweep) for width in (8, 16))]
)
def test_the_log_is_empty(tmp_path, shapes, units):
    output, log = oclgrind(tmp_path, shapes, *units)
    assert output.splitlines() == [str(case) for case in CASES if case.unit in units]
    assert log == ""


@pytest.mark.parametrize(
    ("fault", "finding"), [("out-of-bounds write", "Invalid write"), ("missing barrier", "data race")]
)
def test_a_planted_fault_is_found(tmp_path, fault, finding):
    assert finding in oclgrind(tmp_path, "gpu", fault)[1]
