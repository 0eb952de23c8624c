"""Each piece of advice on installing CUDA's libraries, followed in an environment of its own. It needs a network."""

import re
import subprocess
import sys

import pytest

from tests import ROOT

pytestmark = pytest.mark.sweep
COMPILE = """
import sys
from veles_lite.devices.cuda import nvrtc
try:
    print(nvrtc.version(), bool(nvrtc.compile_cubin('extern "C" __global__ void k() {}', int(sys.argv[1]))[0]))
except Exception as error:
    print(error)
"""


def test_the_advice_works(tmp_path):
    def run(*words):
        done = subprocess.run([tmp_path / "bin/python", *map(str, words)], capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def follow(advice):
        run("-m", "pip", "install", f"{ROOT}{re.search(r'pip install ..(.cuda1[23].)', advice)[1]}")

    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    run("-m", "pip", "install", f"{ROOT}[cuda13]")
    assert re.fullmatch(r"13\.\d+ True\n", run("-c", COMPILE, 90))
    follow(run("-c", COMPILE, 61))
    assert re.fullmatch(r"12\.\d+ True\n", run("-c", COMPILE, 61))
    run("-m", "pip", "uninstall", "--yes", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc")
    follow(run("-c", COMPILE, 61))
    assert re.fullmatch(r"12\.\d+ True\n", run("-c", COMPILE, 61))
    follow(run("-c", COMPILE, 990))
    assert re.fullmatch(r"13\.\d+ True\n", run("-c", COMPILE, 120))
