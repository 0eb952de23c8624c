"""Users' own kernels on the cpu device, and where "auto" takes those that need OpenCL itself."""

import numpy as np
import pyopencl as cl
import pytest
from zope.interface import implementer

from tests.flow.test_accelerated import Scale, scaling
from tests.flow.test_control_flow import chain
from veles_lite import (
    AcceleratedUnit,
    Array,
    DeviceError,
    Grid,
    INumpyUnit,
    IOpenCLUnit,
    KernelUnit,
    Launch,
    Unit,
    open_device,
    selection,
)
from veles_lite import units as u
from veles_lite.testing import assert_close, check_parity

X = np.random.default_rng(0).normal(size=(6, 100)).astype(np.float32)
ROW_SUMS = """
#include "reduce.cl"
KERNEL own(IN(float) input, OUT(float) output) {
  LOCAL_ARRAY float shared[GROUP_SIZE];
  float sum = 0.0f;
  for (int i = LOCAL_ID; i < 100; i += GROUP_SIZE) sum += input[GROUP_ID * 100 + i];
  sum = group_sum(sum, shared);
  for (int i = LOCAL_ID; i < 100; i += GROUP_SIZE) output[GROUP_ID * 100 + i] = sum;
}"""


@pytest.fixture(autouse=True)
def no_cuda(opencl, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", ("opencl", "cpu", "numpy"))
    if opencl.kind != "CPU":
        pytest.skip("auto takes this machine's GPU")


@pytest.fixture
def own(tmp_path):
    def make(text, grid, reference):
        class Own(KernelUnit):
            output = None

            def prepare(self):
                self.output = self.output or Array.zeros(self.input.shape, self.input.dtype)

            def numpy_run(self):
                self.output.write(np.broadcast_to(reference(self.input.read()), self.input.shape))

            def launches(self, target):
                size = grid(target) if callable(grid) else grid
                yield Launch(tmp_path / "own.cl", grid=size, reads=[self.input], writes=[self.output])

        (tmp_path / "own.cl").write_text(text)
        return Own

    return make


def row_sums(x):
    return x.sum(axis=1, keepdims=True)


def run_on(spec, unit):
    """Between two units that need nothing special."""
    flow = scaling(first := Scale(2.0), unit, last := Scale(0.5))
    first.input = Array(X)
    flow.initialize(spec)
    flow.run()
    return flow.device.backend, last.output.read()


PLAIN = {
    "ids": ("KERNEL own(IN(float) x, OUT(float) y) { if (GLOBAL_ID < 600) y[GLOBAL_ID] = -x[GLOBAL_ID]; }", 600),
    "groups of a fixed size": (
        "KERNEL own(IN(float) x, OUT(float) y) { int i = GROUP_ID * GROUP_SIZE + LOCAL_ID; y[i] = -x[i]; }",
        Grid(12, 50),
    ),
    "a helper that asks for its id": (
        """__attribute__((noinline)) int place(void);
        KERNEL own(IN(float) x, OUT(float) y) { y[place()] = -x[place()]; }
        int place(void) { return GLOBAL_ID; }""",
        Grid(60, 10),
    ),
    "local memory of its own": (
        """KERNEL own(IN(float) x, OUT(float) y) {
          LOCAL_ARRAY float row[100];
          for (int i = 0; i < 100; i++) row[99 - i] = x[GROUP_ID * 100 + i];
          BARRIER();
          for (int i = 0; i < 100; i++) y[GROUP_ID * 100 + i] = -row[99 - i];
        }""",
        Grid(6),
    ),
    "plain OpenCL": (
        """__constant float signs[] = {1.0f, -1.0f};
        __kernel void own(__global const float* x, __global float* y) {
          for (size_t i = get_global_id(0); i < 150; i += get_global_size(0))
            vstore4(signs[1 + get_global_id(1)] * vload4(i, x), i, y);
        }""",
        64,
    ),
}


@pytest.mark.parametrize("name", PLAIN)
def test_a_kernel_without_barriers_runs_on_the_cpu_device(own, name):
    assert check_parity(own(*PLAIN[name], np.negative), open_device("cpu", threads=3), input=X) == 0


def test_so_does_one_with_barriers_that_sizes_its_groups_by_the_limit(own):
    make = own(ROW_SUMS, lambda target: Grid(6, min(64, target.group_limit)), row_sums)
    assert check_parity(make, "cpu", input=X) < 1e-6


@implementer(INumpyUnit, IOpenCLUnit)
class Copy(AcceleratedUnit):
    def prepare(self):
        self.output = Array.zeros(self.input.shape)

    def numpy_init(self):
        pass

    def numpy_run(self):
        self.output.write(self.input.read())

    def ocl_init(self):
        pass

    def ocl_run(self):
        device = self.device
        cl.enqueue_copy(device.queue, self.output.buffer(device, write=True), self.input.buffer(device))


class Waiting(Scale):
    def ocl_run(self):
        super().ocl_run()
        self.device.queue.finish()


@pytest.fixture(params=["by hand", "ocl_run", "barriers", "barriers in groups that it didn't choose"])
def needy(request, own):
    """A unit that needs OpenCL, and its result."""
    return {
        "by hand": lambda: (Copy(), X),
        "ocl_run": lambda: (Waiting(1.0), X),
        "barriers": lambda: (own(ROW_SUMS, Grid(6, 64), row_sums)(), row_sums(X) + 0 * X),
        "barriers in groups that it didn't choose": lambda: (own(ROW_SUMS, 6 * 256, row_sums)(), row_sums(X) + 0 * X),
    }[request.param]()


def test_auto_takes_opencl_for_a_unit_that_needs_it_and_says_so(needy, caplog):
    unit, expected = needy
    backend, result = run_on("auto", unit)
    assert backend == "opencl"
    assert_close(result, expected)
    assert f"not the cpu device, because of {unit}" in caplog.text


def test_so_it_does_for_one_that_is_alone_or_nested(needy):
    unit, expected = needy
    unit.input = Array(X)
    for runner in (lambda: unit, lambda: chain(chain(unit))):
        (whole := runner()).initialize("auto")
        whole.run()
        assert unit.device.backend == "opencl"
        assert_close(unit.output.read(), expected)


def test_without_opencl_auto_takes_numpy_for_it(needy, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", ("cpu", "numpy"))
    backend, result = run_on("auto", needy[0])
    assert backend == "numpy"
    assert_close(result, needy[1])


def test_the_cpu_device_when_asked_for_refuses_it(needy):
    with pytest.raises(DeviceError, match=r"\(\w+\): its .* Use the device auto or opencl"):
        run_on("cpu", needy[0])


def test_a_plain_unit_may_take_the_queue_when_it_is_initialized():
    class Marker(Unit):
        def initialize(self, device):
            self.queue = device.queue

    chain(marker := Marker()).initialize("auto")
    assert isinstance(marker.queue, cl.CommandQueue)
    assert not hasattr(open_device("cpu"), "queue")


def test_what_only_opencl_can_compile_goes_there(own):
    text = "KERNEL own(IN(float) x, OUT(float) y) { int q; FOR_EACH(i, 600) y[i] = remquo(x[i], 1000.0f, &q); }"
    backend, result = run_on("auto", own(text, 600, np.positive)())
    assert backend == "opencl"
    assert_close(result, X)


@pytest.mark.parametrize("backends", [("opencl", "cpu", "numpy"), ("cpu", "numpy")])
def test_a_faulty_kernel_is_reported_and_not_left_to_numpy(own, backends, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", backends)
    with pytest.raises(DeviceError, match=r"(?s)doesn't compile.*own.cl:1.*inptu"):
        run_on("auto", own("KERNEL own(IN(float) x, OUT(float) y) { y[0] = inptu[0]; }", 1, np.positive)())


def test_a_training_with_such_a_layer_trains_predicts_and_loads_as_on_opencl(tmp_path, opencl):
    class Watched(u.Relu):
        def ocl_run(self):
            super().ocl_run()
            self.device.queue.flush()

    def trained(device):
        layers = [u.FullyConnected(8), Watched(), u.FullyConnected(10)]
        training = u.Training(u.load_dataset("digits"), layers, u.SoftmaxCrossEntropy(), epochs=1)
        training.fit(device)
        return training

    training, x = trained("auto"), u.load_dataset("digits").test.x
    training.save(tmp_path / "model.safetensors")
    expected = trained(opencl).predict(x, layer="dense2")  # each device has its own exp for the softmax
    assert np.array_equal(training.predict(x, layer="dense2"), expected)
    assert np.array_equal(u.load_model(tmp_path / "model.safetensors").predict(x, layer="dense2"), expected)
