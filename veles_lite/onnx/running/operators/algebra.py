"""Determinants and Fourier transforms. ONNX holds a complex number as a last axis of two."""

import numpy as np

from veles_lite import ops
from veles_lite.onnx.running.calls import Call, computes
from veles_lite.onnx.running.tensors import Tensor
from veles_lite.ops.elementwise import from_parts
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import axis_of


@computes("Det")
def _det(call: Call) -> Tensor:
    return ops.linalg.det(call.value(0))


@computes("DFT")
def _dft(call: Call) -> Tensor:
    x, (given,) = _signal(call), call.ints(2, "axis", [-2])
    if (axis := axis_of(given, x.ndim + 1)) == x.ndim:
        raise ValueError("the last axis holds the parts of complex numbers, and can't be transformed")
    (length,) = call.ints(1, "dft_length", [None])
    if length is not None:
        call.fits([*x.shape[:axis], length, *x.shape[axis + 1 :], 2])
    if call["inverse"] and call["onesided"]:
        return ops.fft.irfft(x, length, axis)[..., None]
    transform = ops.fft.ifft if call["inverse"] else ops.fft.rfft if call["onesided"] else ops.fft.fft
    return _pairs(transform(x, length, axis))


@computes("STFT")
def _stft(call: Call) -> Tensor:
    x, window, (step,) = _signal(call), call.value(2), call.ints(1, "frame_step")
    samples = int(x.shape[1])
    (length,) = call.ints(3, "frame_length", [samples if window is None else len(window)])
    if step < 1 or not 0 < length <= samples or (window is not None and window.shape != (length,)):
        raise ValueError("the frames must fit the signal and the window, and their step must be positive")
    count = (samples - length) // step + 1
    call.fits([x.shape[0], count, length, 2])
    frames = ops.take(x, step * np.arange(count)[:, None] + np.arange(length), 1)
    transform = ops.fft.rfft if call["onesided"] else ops.fft.fft
    return _pairs(transform(frames if window is None else frames * window))


def _signal(call: Call) -> Value:
    x: Value = call.value(0)
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError("a signal's last axis must have the size 1 or 2")
    return x[..., 0] if x.shape[-1] == 1 else from_parts(x[..., 0], x[..., 1])


def _pairs(z: Value) -> Value:
    return ops.stack([z.real, z.imag], -1)
