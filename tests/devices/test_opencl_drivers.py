"""`auto` leaves OpenCL unloaded only where it can't have a GPU."""

import os
import sys

import pytest

from veles_lite.devices import opencl_drivers

WHEEL = "wheel/libOpenCL-1.so wheel/pocl.icd dev/null"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    def ask(files):
        for path in (tmp_path / file.replace("vendors", "etc/OpenCL/vendors") for file in files.split()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return opencl_drivers.may_have_a_gpu(tmp_path)

    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(opencl_drivers, "_wheel_folder", lambda: tmp_path / "wheel")
    return ask


@pytest.mark.parametrize(
    ("files", "possible"),
    [
        (f"{WHEEL} dev/dri", False),
        (f"{WHEEL} vendors/pocl.icd dev/nvme0", False),
        (f"{WHEEL} vendors/pocl.icd dev/nvidia0", True),
        (f"{WHEEL} wheel/intel.icd", True),
        ("dev/null", True),
    ],
)
def test_the_installed_files_decide(ask, files, possible):
    assert ask(files) == possible


def test_a_driver_counts_as_soon_as_it_is_installed(ask):
    assert [ask(WHEEL), ask("vendors/mali.icd")] == [False, True]


def test_with_a_setting_for_the_loader_or_on_another_system_the_drivers_are_asked(ask, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(os.environ, "OCL_ICD_VENDORS", "elsewhere")
        assert ask(WHEEL)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert ask(WHEEL)
