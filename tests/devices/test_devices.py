"""Choosing devices, and the kernel cache."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl
import pytest

from tests.flow.test_accelerated import Scale, scaling
from veles_lite import DeviceError, open_device, selection
from veles_lite.devices.device import Candidate, NumpyDevice
from veles_lite.devices.opencl import _vector_width
from veles_lite.flow.kernel_unit import programs_of


@pytest.fixture
def pretend(monkeypatch):
    """Puts made-up devices in the drivers' place. A name that starts with "broken" doesn't open."""

    def install(**listed):
        def candidate(backend, name, kind):
            def open_it():
                if name.startswith("broken"):
                    raise DeviceError("It doesn't build.")
                device = NumpyDevice()
                device.name = name
                return device

            return Candidate(backend, name, kind, open_it)

        def import_module(module):
            backend = module.rpartition(".")[2]
            if backend not in listed:
                raise ImportError("no such module")
            return type("Driver", (), {"candidates": lambda: [candidate(backend, *item) for item in listed[backend]]})

        monkeypatch.setattr(selection, "import_module", import_module)
        monkeypatch.setattr(selection, "_has_nvidias_driver", lambda: "cuda" in listed)
        gpus = [kind for _, kind in listed.get("opencl", []) if kind == "discrete GPU"]
        monkeypatch.setattr(selection, "may_have_a_discrete_gpu", lambda: bool(gpus))

    return install


MIXED = [
    ("Oclgrind", "simulator"),
    ("pthread", "CPU"),
    ("Iris", "integrated GPU"),
    ("Radeon", "discrete GPU"),
]


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("auto", "Radeon"),
        ("opencl:0", "Radeon"),
        ("opencl:1", "Iris"),
        ("opencl:2", "pthread"),
        ("opencl:gpu", "Radeon"),
        ("OpenCL:CPU", "pthread"),
        ("opencl:iris", "Iris"),
        ("opencl:oclgrind", "Oclgrind"),
        ("cpu", "znver3"),
        ("auto:cpu", "znver3"),
        ("auto:pthread", "pthread"),
    ],
)
def test_a_spec_picks_its_device(pretend, spec, name):
    pretend(opencl=MIXED, cpu=[("znver3", "CPU")])
    assert open_device(spec).name == name


def test_auto_passes_over_what_does_not_work(pretend):
    pretend(opencl=[("broken GPU", "discrete GPU"), ("pthread", "CPU")])
    assert open_device().name == "pthread"
    assert "broken GPU: It doesn't build." in open_device().reason


def test_auto_takes_the_cpu_device_before_an_opencl_cpu(pretend, caplog):
    pretend(opencl=[("pthread", "CPU")], cpu=[("znver3", "CPU")])
    assert (open_device().name, open_device().fallback().name, caplog.text) == ("znver3", "pthread", "")
    pretend(opencl=[("pthread", "CPU")], cpu=[("broken znver3", "CPU")])
    assert open_device().name == "pthread"
    assert "broken znver3: It doesn't build." in caplog.text


@pytest.mark.parametrize(
    ("opencl", "order"),
    [
        (MIXED, ["H100", "Radeon", "znver3", "Iris", "pthread", "CPU, float32"]),
        (MIXED[:3], ["H100", "znver3", "Iris", "pthread", "CPU, float32"]),
    ],
)
def test_auto_has_cpu_between_the_discrete_and_the_integrated_gpus(pretend, opencl, order):
    pretend(cuda=[("H100", "discrete GPU")] * 2, opencl=opencl, cpu=[("znver3", "CPU")])
    taken = [open_device()]
    while taken[-1].fallback:
        taken.append(taken[-1].fallback())
    assert [device.name for device in taken] == order
    assert open_device("auto:iris").name == "Iris"


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_senseless_number_of_threads_is_refused(threads):
    with pytest.raises(DeviceError, match="threads"):
        open_device("cpu", threads=threads)


def test_auto_ends_at_numpy_and_says_why(pretend, caplog):
    pretend(opencl=[("broken PoCL", "CPU"), ("Oclgrind", "simulator")])
    device = open_device()
    assert device.name.startswith("CPU")
    assert "broken PoCL: It doesn't build." in device.reason
    assert device.reason in caplog.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("opencl:gpu", "opencl:0 is pthread"),
        ("opencl:7", "No working device"),
        ("opencll", "Did you mean 'opencl'"),
    ],
)
def test_a_spec_that_matches_nothing_lists_what_there_is(pretend, spec, message):
    pretend(opencl=[("pthread", "CPU")])
    with pytest.raises(DeviceError, match=message):
        open_device(spec)


def test_a_missing_library_gives_the_install_command(pretend):
    pretend()
    with pytest.raises(DeviceError, match="pip install pyopencl"):
        open_device("opencl")


def test_pocl_without_a_linker_is_refused(opencl, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    with pytest.raises(DeviceError, match="Install binutils"):
        open_device("opencl:pocl")


def scaled_twice(spec, monkeypatch):
    """How many kernels a fresh device compiles to run a small workflow."""
    device, compiled = open_device(spec), []
    real = device.compile_together
    monkeypatch.setattr(device, "compile_together", lambda sources: compiled.extend(sources) or real(sources))
    flow = scaling(Scale(2.0), last := Scale(2.0))
    flow.initialize(device)
    flow.run()
    assert last.output.read()[1] == 4
    return len(compiled)


@pytest.mark.parametrize("spec", ["cpu", "opencl"])
def test_kernels_compile_once_and_again_only_if_the_cache_is_damaged(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path))
    assert [scaled_twice(spec, monkeypatch) for _ in range(2)] == [1, 0]
    for file in (tmp_path / "kernels").iterdir():
        start = file.read_bytes()[:200]
        file.unlink()  # it may be loaded
        file.write_bytes(start)
    assert [scaled_twice(spec, monkeypatch) for _ in range(2)] == [1, 0]


def test_a_kernel_with_a_low_group_limit_gets_smaller_groups(opencl, monkeypatch):
    device = open_device("opencl")
    real = device.load
    monkeypatch.setattr(device, "load", lambda *args: replace(real(*args), group_limit=6))
    flow = scaling(unit := Scale(2.0))
    flow.initialize(device)
    flow.run()
    assert programs_of(unit)[0].target.group_limit == 4
    assert np.array_equal(unit.output.read(), 2 * np.arange(300))


@pytest.mark.parametrize(("target", "width"), [("znver3", 8), ("skylake-avx512", 16)])
def test_no_vector_is_wider_than_the_compiler_takes_the_cpu_to_have(target, width):
    listed = SimpleNamespace(version=f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-{target}", native_vector_width_float=16)
    assert _vector_width(listed) == width


def test_a_driver_that_refuses_every_binary_still_works(opencl, monkeypatch):
    def program(context, *arguments, real=pyopencl.Program):
        return real(context, *arguments[:1], *[[b"no binary"]] * len(arguments[1:]))

    monkeypatch.setattr(pyopencl, "Program", program)
    flow = scaling(unit := Scale(2.0))
    flow.initialize("opencl")
    flow.run()
    assert unit.output.read()[1] == 2
