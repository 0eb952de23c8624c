"""The command line, as a user meets it."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pytest
from typer.testing import CliRunner

from tests.backends import open_backend
from veles_lite import BadFormatError
from veles_lite.benchmark import ALL_NETS
from veles_lite.cli.app import app
from veles_lite.cli.settings import parse_settings
from veles_lite.compiler import expressions, functions


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def workflow_file(tmp_path, text, name="mine.py"):
    (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")
    return tmp_path / name


def test_digits_reaches_97_percent_in_a_process_of_its_own(tmp_path):
    command = [sys.executable, "-m", "veles_lite", "run", "digits", "--device", "cpu", "--threads", "3", "--out", "run"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert result.stdout.startswith("Device cpu")
    assert "on 3 threads" in result.stdout
    assert "conv2   Conv            32×8×8×32       4,640" in result.stdout
    assert "\x1b" not in result.stdout and "\r" not in result.stdout
    assert json.loads((tmp_path / "run/summary.json").read_text())["test_accuracy"] >= 0.97


def test_a_terminal_gets_a_progress_bar():
    command = [sys.executable, "-m", "veles_lite", "run", "digits", "epochs=1", "--device", "numpy"]
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm", "PYTHONUTF8": "1"}
    assert "━" in subprocess.run(command, capture_output=True, check=True, env=terminal).stdout.decode()


def test_profile_gives_time_per_unit():
    output = invoke("run", "digits", "epochs=1", "--device", "numpy", "--profile").stdout
    firings = {line.split()[0]: line.split()[1] for line in output[output.index("firings") :].splitlines()}
    assert (firings["conv1"], firings["conv1_backward"], firings["optimizer"]) == ("58", "41", "41")


def test_list_shows_settings():
    assert "data=fashion-mnist epochs=8 rate=0.003" in invoke("list").stdout


def test_devices_says_what_works(opencl):
    lines = invoke("devices").stdout.splitlines()
    for backend in ("cpu:", "opencl:"):
        assert any(line.startswith(backend) and " works " in line for line in lines)
    assert lines[-1].startswith("auto takes ")


ODD_NAMES = """
    from veles_lite import Unit, Workflow

    def workflow():
        flow, inner = Workflow(), Workflow(name="inner")
        inner.end_point.link_from(Unit(name='say "hi" <b> [red]').link_from(inner.start_point))
        flow.end_point.link_from(inner.link_from(flow.start_point))
        return flow
"""


def test_graphs_and_tables_keep_names_as_text(tmp_path):
    file = workflow_file(tmp_path, ODD_NAMES)
    assert r'[label="say \"hi\" <b> [red]\nUnit"]' in invoke("graph", file).stdout
    assert '("say #quot;hi#quot; #lt;b#gt; [red]<br>Unit")' in invoke("graph", file, "--format", "mermaid").stdout
    assert 'inner/say "hi" <b> [red]' in invoke("run", file, "--device", "numpy").stdout


def test_the_graph_has_control_and_data_links():
    dot = invoke("graph", "digits").stdout
    ids = {line.split('"')[1].split("\\n")[0]: line.split()[0] for line in dot.splitlines() if "[label=" in line}
    assert f"{ids['snapshotter']} -> {ids['repeater']};" in dot
    assert f"{ids['loader']} -> {ids['loss']} [style=dashed" in dot


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["digts"], "Did you mean 'digits'"),
        (["digits", "epoch=2"], "Did you mean 'epochs'"),
        (["digits", "epochs=two"], "epochs must be a whole number, not 'two'"),
        (["digits", "epochs=0"], "epochs must be a whole number from 1 up"),
        (["digits", "epochs"], "Write name=value"),
        (["digits", "seed=1"], "Did you mean --seed"),
        (["digits", "--device", "gpu"], "There is no device 'gpu'"),
        (["digits", "--device", "numpy", "--out", __file__], "can't write into"),
        (["fashion_cnn", "data=nowhere"], "'nowhere' doesn't exist"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message):
    result = invoke("run", *arguments)
    assert result.exit_code == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("def workflow():\n    return 1 / 0", ["line 2", "return 1 / 0", "ZeroDivisionError"]),
        ("def workflow(:\n", ["line 1", "SyntaxError"]),
        ("from veles_lite.units import Conv\nConv(-4)", ["line 2", "Conv(-4)", "filters must be"]),
        ("from veles_lite.units import Conv\nConv(4, kernal=3)", ["line 2", "kernal"]),
        ("import veles_lite\nclass U(veles_lite.Unit):\n    def initialize(self): ...", ["line 2", "(self, device)"]),
        ("x = 1", ["has no function named workflow"]),
        ("def workflow():\n    pass", ["must return a Workflow"]),
    ],
)
def test_a_bug_in_the_users_file_shows_their_line_alone(tmp_path, text, shown):
    result = invoke("run", workflow_file(tmp_path, text), "--device", "numpy")
    assert result.exit_code == 1
    assert all(part in result.stderr for part in shown)
    assert result.stderr.count("File ") <= 1


def test_a_workflow_file_saved_on_windows_works(tmp_path):
    (tmp_path / "My Flow.PY").write_bytes(textwrap.dedent(ODD_NAMES).replace("\n", "\r\n").encode("utf-8-sig"))
    assert invoke("run", tmp_path / "My Flow.PY", "--device", "numpy").exit_code == 0


def test_a_workflow_subclass_with_postponed_annotations_runs(tmp_path):
    text = """
        from __future__ import annotations
        from veles_lite import Workflow

        class Mine(Workflow):
            def initialize(self, device):
                super().initialize(device)
                print("seed", self.seed)

        def workflow(size: int = 1, other: OnlyForTypeCheckers = 2) -> OnlyForTypeCheckers:
            flow = Mine()
            flow.end_point.link_from(flow.start_point)
            print("sum", size + other)
            return flow
    """
    result = invoke("run", workflow_file(tmp_path, text), "size=3", "other=4", "--device", "numpy", "--seed", 5)
    assert "sum 7" in result.stdout
    assert "seed 5" in result.stdout


def configurable(
    size: int,
    rate: float = 0.1,
    on: bool = True,
    name: str = "",
    limit: int | None = 1,
    widths: tuple[int, ...] = (),
    mode: Literal["fast", "exact"] = "fast",
    folder: Path = Path(),
    untyped=3,
):
    pass


def test_settings_follow_the_parameters_types():
    given = "size=2 rate=1e-3 on=False name=007 limit=none widths=8,16 mode=exact folder=a=b untyped=4"
    assert parse_settings(configurable, given.split()) == {
        "size": 2,
        "rate": 0.001,
        "on": False,
        "name": "007",
        "limit": None,
        "widths": (8, 16),
        "mode": "exact",
        "folder": Path("a=b"),
        "untyped": 4,
    }


@pytest.mark.parametrize("text", ["id,Price (USD)", "[id, Price (USD)]", " (id,Price (USD),) "])
def test_a_list_keeps_its_items_brackets(text):
    def workflow(ignore: tuple[str, ...]):
        pass

    assert parse_settings(workflow, [f"ignore={text}"]) == {"ignore": ("id", "Price (USD)")}
    assert parse_settings(workflow, ["ignore=(a),(b)"]) == {"ignore": ("(a)", "(b)")}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "'size' has no default"),
        ("size=1 size=2", "given twice"),
        ("size=1.5", "whole number"),
        ("rate=0,1", "must be a number"),
        ("rate=nan", "must be a number"),
        ("on=maybe", "true or false"),
        ("limit=x", "a whole number or none"),
        ("widths=8,x", "commas between them"),
        ("mode=fsat", "Did you mean 'fast'"),
    ],
)
def test_a_wrong_setting_is_refused(given, message):
    with pytest.raises(BadFormatError, match=message):
        parse_settings(configurable, given.split())


@pytest.mark.parametrize("label", ["cpu", "opencl"])
def test_selftest_prints_a_row_per_unit(label):
    result = invoke("selftest", "Relu", "Adam", "--device", label)
    assert result.exit_code == 0
    assert open_backend(label).driver in result.stdout
    assert [line.split()[0] for line in result.stdout.splitlines() if line.endswith(" ok")] == ["Relu", "Adam"]


def test_selftest_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setitem(functions._CODE, "maximum", "LARGER({0}, 0.01f * {0})")
    monkeypatch.setattr(expressions, "code_of", functions.code_of.__wrapped__)
    result = invoke("selftest", "Relu", "--device", "cpu")
    assert result.exit_code == 1
    assert "FAILED" in result.stdout
    assert "but should be 0.0" in result.stdout


def test_bench_times_a_net(monkeypatch):
    monkeypatch.setitem(ALL_NETS, "mlp", replace(ALL_NETS["mlp"], steps=2))
    name, batch, milliseconds, *_ = invoke("bench", "mlp", "--device", "numpy").stdout.splitlines()[-1].split()
    assert (name, batch) == ("mlp", "32")
    assert float(milliseconds) > 0
    assert "Did you mean 'mlp'" in invoke("bench", "mpl", "--device", "numpy").stderr


def test_generated_code_is_shown():
    output = invoke("run", "digits", "epochs=1", "--device", "cpu", "--show-kernels").stdout
    assert "LARGER(" in output.partition("// conv1: correlate")[2].partition("// conv2")[0]
    assert "exp(" in output.partition("// loss")[2]
