"""A launch's arrays must have the types of its kernel's pointers, and its device must have those types."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends import KERNEL_BACKENDS, open_backend
from tests.units.layers.own_layers import Gain
from veles_lite import Array, DeviceError, Launch, checks, jit, open_device, ops, selection
from veles_lite.kernels.program import Program
from veles_lite.parity.number_types import TYPE_CASES
from veles_lite.testing import check_parity
from veles_lite.units import Activation, FullyConnected, Sequential

THIRDS = np.arange(1, 38) / 3


@pytest.fixture
def run(tmp_path):
    def run(label, head, values, result=None, body="FOR_EACH(i, 37) y[i] = 2 * x[i];", **settings):
        (file := tmp_path / "own.cl").write_text(f"{head} {{ {body} }}")
        x, y = Array(values), Array.zeros(values.shape, result or values.dtype)
        Program(open_backend(label), lambda _: [Launch(file, grid=37, reads=[x], writes=[y], **settings)]).run()
        return y.read()

    return run


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
@pytest.mark.parametrize(("name", "dtype"), [("double", "float64"), ("ulong", "uint64"), ("ushort", "uint16")])
def test_a_kernel_computes_in_the_type_that_it_names(run, label, name, dtype):
    values = (THIRDS * 1000).astype(dtype)
    assert (run(label, f"KERNEL own(IN({name}) x, OUT({name}) y)", values) == 2 * values).all()


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_a_kernel_on_floats_computes_in_doubles_if_it_gets_only_those(run, label):
    head = '#include "vectors.cl"\nKERNEL own(IN(float) x, OUT(float) y)'
    body = "FOR_EACH(i, VECTORS(37)) store_row(y, i * WIDTH, 37, load_row(x, i * WIDTH, 37) * 0.1f / FACTOR);"
    result = run(label, head, THIRDS, body=body, constants={"FACTOR": 0.3})
    np.testing.assert_allclose(result, THIRDS * 0.1 / 0.3, rtol=1e-15)


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_an_array_of_another_type_is_refused(run, label):
    message = "kernel 'own' takes x as a pointer to float, but gets an array of float64. Make that array float32, or"
    with pytest.raises(DeviceError, match=message):
        run(label, "KERNEL own(IN(float) x, OUT(float) y)", THIRDS, np.float32)


@pytest.mark.parametrize(
    ("head", "named"),
    [
        ("KERNEL own(IN(int) x, OUT(double) y)", "y as a pointer to double"),
        ("KERNEL own(GLOBAL const float4* x, OUT(int) y)", "x as a pointer to float"),
        ("__kernel void own(__global const int *x, /* a, b */\n global unsigned char * restrict y)", "y as .* uchar"),
        ("typedef long count;\nKERNEL own(IN(count) x, OUT(int) y)", "x as a pointer to long"),
        ("KERNEL own(IN(NUMBER) x, OUT(int) y)", "x as a pointer to short"),
        ("#define FIRST IN(int) x\n// KERNEL own(IN(int) x, OUT(int) y) {\nKERNEL own(FIRST, OUT(float) y)", "y as"),
    ],
)
def test_pointers_are_found_however_they_are_spelled(run, head, named):
    with pytest.raises(DeviceError, match=f"takes {named}.*int32"):
        run("cpu", head, np.arange(37, dtype=np.int32), constants={"NUMBER": "short"})


def test_either_branch_of_an_if_may_be_the_kernel(run):
    head = "#if 0\nKERNEL own(IN(float) x, OUT(float) y) {}\n#endif\nKERNEL own(IN(int) x, OUT(int) y)"
    assert run("cpu", head, np.arange(37, dtype=np.int32))[-1] == 72


def without_doubles(device):
    device.target = replace(device.target, types=device.target.types - {"float64"})
    return device


def through_doubles(x):
    return ops.astype((ops.astype(x, ops.float64) + 1e9) % 1e9, ops.float32)


def test_a_device_without_doubles_says_so():
    open_backend("cpu")
    device, x = without_doubles(open_device("cpu")), THIRDS.astype(np.float32)
    assert (np.asarray(jit(ops.negative, device=device)(x)) == -x).all()
    for function, argument in [(ops.negative, THIRDS), (through_doubles, x)]:
        with pytest.raises(DeviceError, match=r"computes in float64, which .* lacks"):
            jit(function, device=device)(argument)


def test_the_selftest_leaves_out_what_a_device_lacks(monkeypatch, capsys):
    open_backend("cpu")
    monkeypatch.setattr(checks, "CASES", TYPE_CASES[:3])
    assert checks.selftest(without_doubles(open_device("cpu")))
    printed = capsys.readouterr().out
    assert "2 cases are left out" in printed
    assert "1 of 1 cases agree" in printed


def test_auto_takes_a_device_that_has_doubles(monkeypatch, caplog):
    open_backend("opencl")
    monkeypatch.setattr(selection, "BACKENDS", ("opencl", "cpu", "numpy"))
    found = selection.list_candidates

    def with_a_gpu(backend):
        return [replace(own, kind="discrete GPU") if backend == "opencl" else own for own in found(backend)[:1]]

    monkeypatch.setattr(selection, "list_candidates", with_a_gpu)
    monkeypatch.setattr(selection, "may_have_a_discrete_gpu", lambda: True)
    device = without_doubles(open_device("auto"))
    negative = jit(ops.negative, device=device)
    assert (np.asarray(negative(THIRDS)) == -THIRDS).all()
    assert (device.backend, negative.device.backend) == ("opencl", "cpu")
    assert "not the opencl device" in caplog.text


@pytest.mark.parametrize("label", KERNEL_BACKENDS)
def test_users_layers_with_kernel_files_train_in_doubles(label, tmp_path, monkeypatch):
    (tmp_path / "slant.cl").write_text("""
        #include "activations/squashing.cl"
        FUNCTION vec activate(vec x) { return logistic(x) + SLOPE * 0.1f * x; }
        FUNCTION vec slope(vec x, vec y) { return logistic(x) * logistic(-x) + SLOPE * 0.1f; }""")

    class Slant(Activation):
        FILE = tmp_path / "slant.cl"

        def constants(self):
            return {"SLOPE": 0.7}

        def function(self, x):
            return 1 / (1 + np.exp(-x)) + 0.07 * x

        def derivative(self, x, y):
            return 1 / (2 + 2 * np.cosh(x)) + 0.07

    monkeypatch.setattr(device := open_backend(label), "dtype", np.dtype(np.float64))
    assert check_parity(lambda: Sequential(FullyConnected(19), Slant(), Gain()), device, input=(5, 7)) < 1e-14
