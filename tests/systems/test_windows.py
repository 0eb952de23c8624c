"""What a user of Windows does, under Wine, in a folder whose name has a space, a quote and an accent."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock
from safetensors.numpy import load_file

from tests.backends import unavailable
from tests.systems.wine import Windows
from veles_lite.devices import host
from veles_lite.testing import assert_close
from veles_lite.units import load_model

pytestmark = pytest.mark.sweep

PREDICTION = """if True:
    import sys, numpy
    from veles_lite.units import load_model
    started = []
    sys.addaudithook(lambda event, arguments: started.append(arguments) if event == "subprocess.Popen" else None)
    y = load_model(sys.argv[1], "cpu").predict(numpy.eye(8, dtype="float32").reshape(1, 8, 8, 1))
    print(y.tobytes().hex(), "veles_lite.compiler.executable" in sys.modules, bool(started))"""

# A virtual environment's Python only starts the real one, which Wine would leave running after the kill.
SERVING = """if True:
    import http.client, json, os, subprocess, sys
    os.environ["__PYVENV_LAUNCHER__"] = sys.executable
    command = [sys._base_executable, "-m", "veles_lite", "serve", sys.argv[1], "--port", "0", "--batch-size", "1"]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        ready = next(line for line in server.stdout if line.startswith("Ready") or print(line))
        client = http.client.HTTPConnection("127.0.0.1", int(ready.rpartition(":")[2]), timeout=120)
        client.request("POST", "/predict", sys.argv[2], {"Content-Type": "application/json"})
        print(json.dumps(json.load(client.getresponse())))
    finally:
        server.kill()
        server.wait()"""

PIPELINE = """
import os

import numpy as np

from tests.units.pipelines.conftest import RunningMean, frame
from veles_lite import Pipeline, Sink, Source


def write(number, values):
    if str(number) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), 9)
    return {"name": "Zoë", "sum": np.sum(values)}


def workflow() -> Pipeline:
    return Pipeline(Source(range(60), frame), RunningMean(), Sink(write))
"""


@pytest.fixture(scope="session")
def windows(tmp_path_factory):
    if host.architecture() != "x86_64" or not (shutil.which("wine") and shutil.which("micromamba")):
        unavailable("it needs x86-64, Debian's wine and wine64, and micromamba")
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "windows"  # workers share one
    with FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            folder.mkdir()
            Windows(folder).install()
            (folder / "installed").touch()
    return Windows(folder)


@pytest.fixture(scope="session")
def digits_on_linux(tmp_path_factory):
    out = tmp_path_factory.mktemp("digits")
    subprocess.run([sys.executable, "-m", "veles_lite", "run", "digits", "--device", "cpu", "--out", out], check=True)
    return out


def test_digits_gives_the_bits_of_linux_and_leaves_no_temporary_file(windows, digits_on_linux):
    (temporary := windows.home / "own Temp").mkdir()
    code = "import os; os.environ['TEMP'] = 'own Temp'; import veles_lite.__main__"  # Wine would set its own
    output = windows.run("python", "-c", code, "run", "digits", "--out", "runs\\first one")
    assert output.startswith("Device cpu") and "8×8×1" in output
    assert [*temporary.iterdir()] == []
    for name in ("best.safetensors", "last.safetensors"):
        ours, theirs = (load_file(folder / name) for folder in (windows.home / "runs/first one", digits_on_linux))
        assert ours.keys() == theirs.keys()
        assert [key for key in ours if ours[key].tobytes() != theirs[key].tobytes()] == []


def test_a_stored_model_predicts_without_building_or_starting_anything(windows, digits_on_linux):
    model = shutil.copy(digits_on_linux / "best.safetensors", windows.home / "from Linux.safetensors")
    expected = load_model(model, "cpu").predict(np.eye(8, dtype=np.float32).reshape(1, 8, 8, 1)).tobytes().hex()
    first, second = (windows.run("python", "-c", PREDICTION, model.name).split() for _ in range(2))
    assert (first, second) == ([expected, "True", "True"], [expected, "False", "False"])


def test_a_table_with_time_zones_trains_and_is_served(windows):
    rows = [{"when": f"2024-{1 + n % 12:02}-{1 + n % 28:02}T10:00:00+01:00", "size": n % 7} for n in range(80)]
    lines = ["when,size,price", *(f"{row['when']},{row['size']},{3.5 * row['size']}" for row in rows)]
    (windows.home / "prices.csv").write_text("\r\n".join(lines))
    windows.run("veles-lite", "train", "prices.csv", "--label", "price", "--out", "prices")
    output = windows.run("python", "-c", SERVING, "prices\\best.safetensors", json.dumps({"rows": rows[:3]}))
    answers = [answer["prediction"] for answer in json.loads(output.splitlines()[-1])["predictions"]]
    assert_close(answers, load_model(windows.home / "prices/best.safetensors", "cpu").predict(rows[:3]).ravel())


def test_a_killed_pipeline_resumes(windows):
    (windows.home / "means.py").write_text(PIPELINE, encoding="utf-8")
    command = "python", "-m", "veles_lite", "run", "means.py", "--out"
    whole, killed = (windows.home / name / "results.jsonl" for name in ("whole", "killed"))
    windows.run(*command, "whole")
    windows.run(*command, "killed", status=9, KILL_AT="40")
    assert len(killed.read_bytes().splitlines()) <= 40
    windows.run(*command, "killed", "--resume")
    assert killed.read_bytes() == whole.read_bytes()
    assert [json.loads(line)["item"] for line in killed.read_bytes().splitlines()] == [*map(str, range(60))]


def test_part_of_the_selftest_passes(windows):
    assert "LSTM" in windows.run("veles-lite", "selftest", "LSTM", "LayerNorm", "Gelu", "--device", "cpu")


@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("transforms/test_shortcuts.py", "no_python or each_kind_of_guard or leak_nothing or threads"),
        ("sanitizer/test_planted_faults.py", "cpu and (far or one and past or hang) or no_address"),
        ("devices/cpu/test_libraries.py", "any_company or starts_no_process"),
    ],
)
def test_these_tests_pass(windows, file, names):
    assert " passed" in windows.run("pytest", "-q", f"tests/{file}", "-k", names)
