"""A driver's selftest, in a real child process."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from veles_lite import DeviceError, open_device, selection
from veles_lite.parity.cases import case_named
from veles_lite.sanitizer import isolation
from veles_lite.trust import child, selftest
from veles_lite.units import FullyConnected

# The child's driver does this in the place of a download.
FAULTY = """
import os, signal, sys, time
from veles_lite.devices.opencl import OpenCLDevice
from veles_lite.sanitizer import worker

def download(device, buffer, values, real=OpenCLDevice.download):
    real(device, buffer, values)
    {}

OpenCLDevice.download = download
worker.main(*sys.argv[1:])
"""


@pytest.fixture
def gpu(monkeypatch, request):
    """OpenCL's first device is the only one, and poses as a discrete GPU. The result plants a fault in its child."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(selection, "vet", lambda device: None)
        request.getfixturevalue("opencl")
    listed = {name: selection.list_candidates(name)[:1] for name in ("opencl", "cpu", "numpy")}
    listed["opencl"] = [replace(listed["opencl"][0], kind="discrete GPU")]
    monkeypatch.setattr(selection, "list_candidates", lambda backend: listed.get(backend, []))
    monkeypatch.setattr(selection, "may_have_a_discrete_gpu", lambda: True)
    monkeypatch.setattr(selftest, "CASES", ("Tanh, ragged",))

    def plant(fault):
        child.stop_children()
        monkeypatch.setattr(isolation, "COMMAND", [sys.executable, "-c", FAULTY.format(fault)])

    return plant


def test_the_cases_exist():
    assert [str(case_named(name)) for name in selftest.CASES] == [*selftest.CASES]


@pytest.mark.parametrize(
    ("fault", "deed"),
    [
        ("values.view('u1')[...] ^= 64", "Tanh"),
        pytest.param("os.abort()", "crashed (Aborted)", marks=pytest.mark.slow),
        pytest.param("time.sleep(999)", "hangs", marks=pytest.mark.slow),
    ],
    ids=["wrong", "crash", "hang"],
)
def test_auto_passes_over_a_driver_that_fails_and_naming_it_stops(gpu, fault, deed, caplog, monkeypatch):
    gpu(fault)
    monkeypatch.setattr(child, "TIMEOUT", 15 if deed == "hangs" else child.TIMEOUT)
    assert open_device().backend == "cpu"
    (line,) = caplog.messages
    assert ("fails the selftest" in line, deed in line, "\n" in line) == (True, True, False)
    monkeypatch.delattr(selftest, "_failure")
    with pytest.raises(DeviceError, match="fails the selftest"):
        open_device("opencl")
    assert selection.open_to_test("opencl").backend == "opencl"


@pytest.mark.slow
def test_a_mended_driver_passes_when_it_is_tried_again(gpu, monkeypatch):
    gpu("os.abort()")
    assert open_device().backend == "cpu"
    gpu("pass")
    selection.vet(selection.open_to_test("opencl"), retry=True)
    monkeypatch.delattr(selftest, "_failure")
    assert open_device().backend == "opencl"


def test_a_pass_holds_until_the_kernels_or_the_driver_change(gpu, monkeypatch):
    tested = []
    monkeypatch.setattr(selftest, "_failure", tested.append)

    def tests_so_far():
        open_device()
        return len(tested)

    assert (tests_so_far(), tests_so_far()) == (1, 1)
    monkeypatch.setattr(selftest, "digest_of_kernels", lambda: "others")
    assert tests_so_far() == 2
    monkeypatch.setattr("veles_lite.devices.opencl._driver", lambda device: "another")
    assert tests_so_far() == 3


@pytest.mark.parametrize("how", ["frozen", "embedded", "can't start", "killed"])
def test_where_no_child_can_answer_it_runs_in_this_process(gpu, how, monkeypatch, stored):
    if how == "frozen":
        monkeypatch.setattr(sys, "frozen", True, raising=False)
    elif how == "embedded":
        monkeypatch.setattr(sys, "executable", "/usr/bin/uwsgi")
    elif how == "killed":
        gpu("os.kill(os.getpid(), signal.SIGTERM)")
    else:
        monkeypatch.setattr(isolation, "COMMAND", ["no such python"])
    here, real = [], selftest.Context
    monkeypatch.setattr(selftest, "Context", lambda: here.append(how) or real())
    assert (open_device().backend, here, [*stored.values()]) == ("opencl", [how], [b"passed"])


def test_a_later_compile_error_moves_auto_on(gpu, no_child, monkeypatch, caplog):
    device = open_device()
    compile_it = device.compile
    monkeypatch.setattr(device, "_find", lambda source: None)
    monkeypatch.setattr(device, "compile", lambda source: compile_it("#error this driver can't"))
    assert FullyConnected(3)(np.ones((2, 5), np.float32), device).shape == (2, 3)
    (line,) = caplog.messages
    assert (line.startswith("Using cpu"), "this driver can't" in line, "\n" in line) == (True, True, False)
