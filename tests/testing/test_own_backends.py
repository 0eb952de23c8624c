"""`check_parity` on units that call a driver themselves."""

import threading

import numpy as np
import pytest
from zope.interface import implementer

from tests.backends import open_backend
from veles_lite import AcceleratedUnit, Array, ICUDAUnit, INumpyUnit, IOpenCLUnit
from veles_lite.testing import MismatchError, check_parity

pytestmark = pytest.mark.slow
TWICE = "y[i] = 2 * x[i];"


def by_hand(body, held=None):
    @implementer(INumpyUnit, IOpenCLUnit, ICUDAUnit)
    class Twice(AcceleratedUnit):
        def prepare(self):
            self.output, self._held = Array.zeros(self.input.shape), held

        def numpy_init(self):
            pass

        def numpy_run(self):
            self.output.write(2 * self.input.read())

        def ocl_init(self):
            import pyopencl as cl

            text = f"kernel void twice(global float* x, global float* y) {{ int i = get_global_id(0); {body} }}"
            self._kernel = cl.Program(self.device.context, text).build().twice

        def ocl_run(self):
            self._kernel(self.device.queue, (self.input.size,), None, *self._buffers())

        def cuda_init(self):
            import pycuda.driver

            text = f'extern "C" __global__ void twice(float* x, float* y) {{ int i = threadIdx.x; {body} }}'
            self._kernel = pycuda.driver.module_from_buffer(self.device.compile(text)).get_function("twice")

        def cuda_run(self):
            self._kernel(*self._buffers(), block=(self.input.size, 1, 1), stream=self.device.stream)

        def _buffers(self):
            return self.input.buffer(self.device), self.output.buffer(self.device, write=True)

    return Twice


@pytest.mark.parametrize("label", ["opencl", "cuda"])
def test_a_sound_backend_passes(label):
    assert check_parity(by_hand(TWICE), open_backend(label), input=(4, 8)) == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (TWICE + "if (i == 0) y[32] = 1;", r"wrote 1 value past the end of output \(4×8\), at index 32"),
        ("y[i] = x[i] *= 2;", r"changed input \(4×8\), everywhere"),
        ("if (i % 8 < 7) " + TWICE, "in the last column. They are 0"),
        (TWICE + "if (i == 0) y[1L << 44] = 1;", "Twice.*its (own )?backend (crashed|failed)"),
    ],
)
@pytest.mark.parametrize("label", ["opencl", "cuda"])
def test_a_faulty_backend_is_caught(label, body, message):
    with pytest.raises(MismatchError, match=message):
        check_parity(by_hand(body), open_backend(label), input=(4, 8))


def test_a_backend_that_hangs_is_caught(opencl):
    with pytest.raises(MismatchError, match="Twice: its own backend hangs"):
        check_parity(by_hand("while (((global volatile float*)x)[i]) {}"), opencl, input=np.ones(4, "f"), timeout=2)


def test_a_unit_that_cant_be_sent_is_checked_here(opencl, caplog):
    with pytest.raises(MismatchError, match="past the end"):
        check_parity(by_hand(TWICE + "y[32] = 1;", threading.Lock()), opencl, input=(4, 8))
    assert "can't be sent to another process" in caplog.text
