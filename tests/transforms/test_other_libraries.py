"""Arrays pass to and from other libraries, and the host and the device never disagree about them."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
import torch

from tests.backends import open_backend
from veles_lite import Array, BadFormatError, dlpack, jit

X = np.arange(6.0).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class OnAGpu:
    def __init__(self, array, **changes):
        self.owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def on_the_host(array):
    """PyTorch here has no CUDA."""
    return torch.from_dlpack(np.from_dlpack(array, device="cpu"))


def test_an_array_takes_anything_with_dlpack():
    assert np.array_equal(Array(OnlyDLPack(X)), X)


def test_a_result_shares_its_memory(device):
    next_of = jit(lambda x: x + 1, device=device)
    result = next_of(X)
    tensor = on_the_host(result)
    assert np.shares_memory(tensor.numpy(), np.asarray(result))
    tensor.zero_()
    assert not result.read().any()
    assert (next_of(result).read() == 1).all()


@pytest.mark.parametrize("kind", ["array", "result"])
@pytest.mark.parametrize("view", [lambda array: array, np.asarray, Array.read], ids=["itself", "asarray", "read"])
def test_host_and_device_agree_whatever_pytorch_writes(device, kind, view):
    array = Array(X) if kind == "array" else jit(lambda x: x * 1, device=device)(X)
    doubled = jit(lambda: 2 * array, device=device)
    for _ in range(2):
        tensor = on_the_host(view(array))
        for _ in range(2):
            tensor += 1
            values = array.read()
            assert np.array_equal(doubled(), 2 * values)


def test_an_array_sees_writes_until_it_is_used():
    array = Array(X)
    torch.from_dlpack(array).zero_()
    assert not array.read().any()
    assert X.any()


def test_arrays_pass_on_a_gpu_without_the_host():
    device = open_backend("cuda")
    next_of = jit(lambda x: x + 1, device=device)
    result = next_of(X)
    theirs = OnAGpu(result)
    assert (next_of(next_of(theirs)).read() == X + 3).all()
    assert result.__cuda_array_interface__ == theirs.__cuda_array_interface__
    assert (result.read() == X + 1).all()
    device.upload(result.reserve(device), X * 7)  # as they would write
    assert (result.read() == X * 7).all()
    with pytest.raises(BadFormatError, match="contiguous"):
        next_of(OnAGpu(result, strides=(8, 16)))
    assert not hasattr(Array(X), "__cuda_array_interface__")


def test_tensors_that_dlpack_cannot_describe():
    same, z = jit(lambda x: x + 0, device="numpy"), torch.tensor([1 + 2j])
    assert [same(x).item() for x in (z.conj(), z.conj().imag, z.imag.bfloat16())] == [1 - 2j, -2, 2]


def test_numpy_shares_an_array_on_request():
    array = Array(X)
    shared, own = np.asarray(array, copy=False), np.array(array)
    shared[0], own[1] = 7, 9
    assert np.shares_memory(shared, np.asarray(array, copy=False))
    assert np.asarray(array).tolist() == jit(lambda: array + 0, device="numpy")().tolist() == [[7, 7, 7], [3, 4, 5]]


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint8 * 4),
        ("shape", ctypes.POINTER(ctypes.c_int64 * 2)),
    )


@pytest.mark.parametrize(("version", "name", "header"), [(None, b"dltensor", 0), ((1, 0), b"dltensor_versioned", 32)])
@pytest.mark.parametrize("copy", [None, True])
def test_dlpack_leaves_an_array_on_its_gpu(version, name, header, copy):
    device = open_backend("cuda")
    next_of = jit(lambda x: x + 1, device=device)
    result = next_of(X)
    assert result.__dlpack_device__() == (2, 0)
    capsule = result.__dlpack__(stream=1, max_version=version, copy=copy)
    tensor = DLTensor.from_address(dlpack._capsule_pointer(capsule, name) + header)
    assert ([*tensor.device], [*tensor.dtype], [*tensor.shape.contents]) == ([2, 0], [2, 64, 1, 0], [2, 3])
    assert (tensor.data == int(result.reserve(device))) != bool(copy)
    assert not result.on_host
    theirs, buffer = OnAGpu(result, data=(tensor.data, False)), weakref.ref(result.reserve(device))
    theirs.owner = result = None
    next_of(X * 7)
    gc.collect()
    assert (buffer() is None) == bool(copy)
    assert (next_of(theirs).read() == X + 2).all()
