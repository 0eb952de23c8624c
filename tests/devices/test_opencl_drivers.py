"""`auto` loads OpenCL's drivers only if one of them has a discrete GPU."""

import os
import platform
import subprocess
import sys

import pytest

from veles_lite.devices import opencl_drivers

WHEEL = "wheel/libOpenCL-1.so wheel/pocl.icd dev/null"


@pytest.fixture
def asked(monkeypatch):
    """An entry for each child process. They find no discrete GPU."""
    asked = []
    monkeypatch.setattr(opencl_drivers, "_ask_a_child", lambda: asked.append(1) or b"no")
    return asked


@pytest.fixture
def look(tmp_path, monkeypatch):
    def look(files):
        for path in (tmp_path / file.replace("vendors", "etc/OpenCL/vendors") for file in files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return opencl_drivers.may_have_a_discrete_gpu(tmp_path)

    monkeypatch.setattr(os, "environ", {"VELES_LITE_CACHE": str(tmp_path / "cache")})
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opencl_drivers, "_wheel_folder", lambda: tmp_path / "wheel")
    return look


@pytest.mark.parametrize(
    ("files", "children"),
    [
        (f"{WHEEL} dev/dri", 0),
        (f"{WHEEL} vendors/pocl.icd vendors/rusticl.icd dev/nvme0", 0),
        (f"{WHEEL} vendors/pocl.icd dev/nvidia0", 1),
        (f"{WHEEL} wheel/intel.icd dev/dri/renderD128", 1),
        ("dev/kfd", 1),
    ],
)
def test_a_child_is_asked_only_if_the_files_leave_it_open(look, asked, files, children):
    assert (look(files), len(asked)) == (False, children)


def test_the_answer_holds_until_a_driver_a_card_or_a_setting_changes(look, asked):
    counts = []
    for files in [f"{WHEEL} vendors/intel.icd dev/dri/card0", "", "vendors/amd.icd", "dev/dri/card1", ""]:
        look(files)
        counts.append(len(asked))
    os.environ["RUSTICL_ENABLE"] = "radeonsi"
    look("")
    assert [*counts, len(asked)] == [1, 1, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("question", "found", "warns"),
    [("print(True)", True, False), ("print(False)", False, False), ("import os; os.abort()", False, True)],
)
def test_the_child_answers_or_crashes_alone(look, question, found, warns, monkeypatch, caplog):
    monkeypatch.setattr(opencl_drivers, "_QUESTION", question)
    assert (look("dev/kfd"), "crashes" in caplog.text) == (found, warns)


def test_without_a_child_the_drivers_are_loaded_except_on_apple_silicon(look, asked, monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert (look("dev/kfd"), asked) == (True, [])
    monkeypatch.setattr(sys, "platform", "darwin")
    for machine, possible in [("x86_64", True), ("arm64", False)]:
        monkeypatch.setattr(platform, "machine", lambda machine=machine: machine)
        assert look("") == possible


def test_auto_takes_cpu_without_loading_the_driver_of_a_cpu(opencl, cpu):
    code = "import sys, veles_lite; print(veles_lite.open_device().backend, 'pyopencl' in sys.modules)"
    settings = os.environ | {"OCL_ICD_VENDORS": "/etc/OpenCL/vendors", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=settings)
    assert done.stdout.split() == (["opencl", "True"] if opencl.kind == "discrete GPU" else ["cpu", "False"])
