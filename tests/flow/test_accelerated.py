"""Arrays, backends, and users' own kernels."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from zope.interface import implementer

from tests.flow.test_control_flow import chain
from veles_lite import (
    AcceleratedUnit,
    Array,
    BadFormatError,
    DeviceError,
    INumpyUnit,
    IOpenCLUnit,
    KernelUnit,
    Launch,
)
from veles_lite.flow.unit import wiring
from veles_lite.testing import MismatchError, assert_close, check_parity


class Scale(KernelUnit):
    def __init__(self, factor, file=Path(__file__).with_name("scale.cl"), **options):  # noqa: B008
        super().__init__(**options)
        self.factor, self.file, self.output = factor, file, Array()
        self.demand("input")

    def prepare(self):
        self.output.allocate(self.input.shape, self.input.dtype)

    def numpy_run(self):
        self.output.write(self.factor * self.input.read())

    def launches(self, target):
        constants = {"COUNT": self.input.size, "FACTOR": self.factor}
        yield Launch(
            self.file,
            "scale",
            grid=self.input.size,
            reads=[self.input],
            writes=[self.output],
            constants=constants,
        )


def scaling(*units):
    units[0].input = Array(np.arange(300, dtype=np.float32))
    for source, unit in itertools.pairwise(units):
        unit.link_attrs(source, ("input", "output"))
    return chain(*units)


def edited_kernel(tmp_path, old, new):
    text = Path(__file__).with_name("scale.cl").read_text()
    assert old in text
    (tmp_path / "edited.cl").write_text(text.replace(old, new))
    return tmp_path / "edited.cl"


def test_an_array_shares_nothing_with_its_callers():
    values = np.zeros(3)
    array = Array(values)
    before = array.read()
    values[0] = 1
    assert array.read()[0] == 0
    array.write([2, 2, 2])
    assert before.tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="read-only"):
        array.read()[0] = 3


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2], "don't fit a 3 array"),
        ([0.5] * 3, "float64 values"),
        (["a"] * 3, "numbers"),
        ([2**40] * 3, "range"),
    ],
)
def test_an_array_refuses_what_does_not_fit(values, message):
    array = Array(np.ones(3, np.int32))
    with pytest.raises(BadFormatError, match=message):
        array.write(values)
    assert array.read().tolist() == [1, 1, 1]


def test_device_and_host_units_mix(device):
    flow = scaling(Scale(2.0), Scale(3.0, force_numpy=True), last := Scale(-0.5))
    flow.initialize(device)
    flow.run()
    assert last.output.read().tolist() == [-3.0 * i for i in range(300)]


def test_data_moves_only_when_stale(kernel_device, monkeypatch):
    flow = scaling(first := Scale(2.0), last := Scale(2.0))
    flow.initialize(kernel_device)
    moves = []
    for name in ("upload", "download"):
        real = getattr(kernel_device, name)
        monkeypatch.setattr(kernel_device, name, lambda *args, real=real, name=name: (moves.append(name), real(*args)))
    flow.run()
    flow.run()
    assert (last.output.read()[1], last.output.read()[2], first.input.read()[1]) == (4, 8, 1)
    assert moves == ["upload", "download"]
    first.input.write(np.ones(300))
    flow.run()
    assert last.output.read()[2] == 4
    assert moves == ["upload", "download"] * 2


def test_strided_and_float64_values_arrive_intact(device):
    unit = Scale(2.0)
    unit.input = Array(np.arange(300.0).reshape(30, 10).T)
    unit.initialize(device)
    unit.run()
    assert_close(unit.output.read(), 2 * np.arange(300.0).reshape(30, 10).T)


def test_a_replaced_input_is_followed(device):
    flow = scaling(unit := Scale(2.0))
    flow.initialize(device)
    flow.run()
    unit.input = Array(np.ones(300, np.float32))
    flow.run()
    assert set(unit.output.read()) == {2}


def test_a_replaced_link_is_followed_without_a_demand(device):
    flow = scaling(first := Scale(2.0, force_numpy=True), last := Scale(2.0))
    wiring(last).demands.clear()
    flow.initialize(device)
    first.numpy_run()
    first.output = Array(np.ones(300, np.float32))
    last.run()
    assert set(last.output.read()) == {2}


def test_a_reallocated_array_is_not_read_stale(kernel_device):
    flow = scaling(unit := Scale(2.0))
    flow.initialize(kernel_device)
    unit.input.allocate([5])
    unit.input.write(np.arange(5))
    flow.run()
    assert unit.output.read().tolist() == [0, 2, 4, 6, 8]


@implementer(INumpyUnit)
class HostOnly(AcceleratedUnit):
    def numpy_init(self):
        self.runs = 0

    def numpy_run(self):
        self.runs += 1


def test_a_missing_backend_is_an_error_unless_numpy_is_forced(kernel_device):
    fault = "its backends are" if kernel_device.backend == "cpu" else f"it has no {kernel_device.backend} backend"
    with pytest.raises(DeviceError, match=rf"lone \(HostOnly\): {fault}"):
        chain(HostOnly(name="lone")).initialize(kernel_device)
    flow = chain(unit := HostOnly(force_numpy=True))
    flow.initialize(kernel_device)
    flow.run()
    assert unit.runs == 1


def test_a_declared_backend_is_verified(opencl):
    @implementer(IOpenCLUnit)
    class Half(HostOnly):
        def ocl_init(self):
            pass

    with pytest.raises(DeviceError, match="ocl_run"):
        Half().initialize(opencl)


def test_a_unit_may_call_pyopencl_itself(opencl):
    import pyopencl as cl

    @implementer(IOpenCLUnit)
    class Fill(AcceleratedUnit):
        def ocl_init(self):
            self.output = Array.zeros([4])

        def ocl_run(self):
            cl.enqueue_fill_buffer(self.device.queue, self.output.buffer(self.device, write=True), np.float32(7), 0, 16)

    unit = Fill()
    unit.initialize(opencl)
    unit.run()
    assert unit.output.read().tolist() == [7] * 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("input[i];", "inptu[i];", r"(?s)doesn't compile.*edited.cl[:(]4.*inptu"),
        ("KERNEL scale", "KERNEL other", "no kernel named 'scale'|\"scale\" is undefined"),
        ("OUT(float) output", "OUT(float) output, OUT(float) more", "kernel .?scale.* gets 2"),
        ("// output", '#include "absent.cl"\n//', "no kernel file 'absent.cl'"),
    ],
)
def test_a_faulty_kernel_file_is_explained(kernel_device, tmp_path, old, new, message):
    with pytest.raises(DeviceError, match=message):
        scaling(Scale(2.0, edited_kernel(tmp_path, old, new))).initialize(kernel_device)


def test_a_kernel_file_saved_on_windows_works(kernel_device, tmp_path):
    file = edited_kernel(tmp_path, "// output", "// größer: output")
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert check_parity(lambda: Scale(2.0, file), kernel_device, input=(300,)) < 1e-6


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("FACTOR * input[i]", "FACTOR * input[i] * 1.001f", "should be"),
        ("FOR_EACH(i, COUNT)", "FOR_EACH(i, COUNT - 1)", "never writes 1 of the values of output .* in the last value"),
    ],
)
def test_the_parity_check_catches_wrong_and_unwritten_values(kernel_device, tmp_path, old, new, message):
    file = edited_kernel(tmp_path, old, new)
    with pytest.raises(MismatchError, match=message):
        check_parity(lambda: Scale(2.0, file), kernel_device, input=(300,))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ([1, 10**6], [2, 10**6]),
        ([np.nan], [1.0]),
        ([1.0], [np.nan]),
        ([np.inf], [-np.inf]),
        ([1e-9], [0.0]),
        ([1.0], [[1.0]]),
    ],
)
def test_assert_close_is_strict_where_rounding_is_no_excuse(actual, expected):
    with pytest.raises(MismatchError):
        assert_close(actual, expected)
