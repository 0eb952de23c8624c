"""The fixture `veles_device`, in a user's own run of pytest."""

import os
import subprocess
import sys

import pytest

from tests import ROOT


def run_pytest(folder, code, *options):
    (folder / "test_mine.py").write_text(code)
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "-v", "-p", "veles_lite.pytest_plugin", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_other_peoples_tests_import_next_to_nothing(tmp_path):
    code = """import sys
def test_modules():
    assert "numpy" not in sys.modules
    ours = {name for name in sys.modules if name.startswith("veles_lite.")}
    assert ours == {"veles_lite.lazy", "veles_lite.pytest_plugin"}
"""
    assert "1 passed" in run_pytest(tmp_path, code)


@pytest.mark.slow
def test_the_fixture_gives_each_device_or_those_asked_for(tmp_path, opencl):
    code = "def test_it(veles_device, request):\n    assert f'[{veles_device.backend}' in request.node.name\n"
    printed = run_pytest(tmp_path, code)
    assert all(f"test_it[{name}" in printed for name in ("numpy", "cpu", "opencl"))
    assert "FAILED" not in printed
    printed = run_pytest(tmp_path, code, "--veles-device", "cpu", "--veles-device", "opencl:absent")
    assert "1 passed, 1 error" in printed
