"""Arrays pass to and from other libraries, and the host and the device never disagree about them."""

import numpy as np
import pytest
import torch

from tests.backends import open_backend
from veles_lite import Array, BadFormatError, jit

X = np.arange(6.0).reshape(2, 3)


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


class OnAGpu:
    def __init__(self, array, **changes):
        self.owner, self.__cuda_array_interface__ = array, array.__cuda_array_interface__ | changes


def test_an_array_takes_anything_with_dlpack():
    assert np.array_equal(Array(OnlyDLPack(X)), X)


def test_a_result_shares_its_memory(device):
    next_of = jit(lambda x: x + 1, device=device)
    result = next_of(X)
    tensor = torch.from_dlpack(result)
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
        tensor = torch.from_dlpack(view(array))
        for _ in range(2):
            tensor += 1
            on_the_host = array.read()
            assert np.array_equal(doubled(), 2 * on_the_host)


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
