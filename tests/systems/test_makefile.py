import shutil
import subprocess

import pytest

from tests import ROOT


@pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")
@pytest.mark.parametrize(
    ("target", "expected"), [("demo", "veles-lite run digits"), ("check", "pytest @tests/check.txt"), ("lint", "mypy")]
)
def test_a_checkouts_path_may_have_spaces(target, expected, tmp_path):
    (programs := tmp_path / "Zoë's work" / ".venv" / "bin").mkdir(parents=True)
    for name in ("veles-lite", "pytest", "ruff", "pip", "mypy"):
        (programs / name).write_text(f'#!/bin/sh\nmkdir -p build/site; echo ran {name} "$@"')
        (programs / name).chmod(0o755)
    command = ["make", "--file", ROOT / "Makefile", "VENV=.venv", "-o", ".venv/installed", "-o", ".venv/installed-dev"]
    assert f"ran {expected}" in subprocess.check_output([*command, target], cwd=tmp_path / "Zoë's work", text=True)
