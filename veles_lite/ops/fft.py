"""Discrete Fourier transforms of any length, as in the Python array API standard and `numpy.fft`.

`n` or `s` cuts the signal or fills it up with zeros. `norm` says which direction divides by the length: "backward",
"forward", or with "ortho" both by its root.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from veles_lite import limits, settings
from veles_lite.errors import BadFormatError
from veles_lite.ops.assembly import roll
from veles_lite.ops.creation import asarray
from veles_lite.ops.elementwise import as_complex, as_float, conj
from veles_lite.ops.fourier import real_transformed, resized, transformed
from veles_lite.ops.graph import Operand, Value
from veles_lite.ops.leaves import as_value
from veles_lite.ops.masks import refuse_across_sequences, refuse_padded
from veles_lite.ops.sizes import axes_of, axis_of

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

Norm = Literal["backward", "ortho", "forward"] | None
Sizes = Sequence[int] | None


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The transform along one axis."""
    return _complex(as_complex(x), n, axis, norm, inverse=False)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The inverse of `fft`."""
    return _complex(as_complex(x), n, axis, norm, inverse=True)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The n // 2 + 1 frequencies of a real signal that aren't negative."""
    return _of_real(x, n, axis, norm, divides="forward")


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The inverse of `rfft`. The signal's length `n` is even by default."""
    return _to_real(as_complex(x), n, axis, norm, divides="backward")


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The real spectrum of a signal with Hermitian symmetry, from its first half."""
    return _to_real(conj(as_complex(x)), n, axis, norm, divides="forward")


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Value:
    """The inverse of `hfft`."""
    return conj(_of_real(x, n, axis, norm, divides="backward"))


def fftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Value:
    """`fft` along several axes: by default all, or the last ones that `s` has sizes for."""
    y = as_complex(x)
    for size, axis in _paired(y, s, axes)[::-1]:
        y = fft(y, size, axis, norm)
    return y


def ifftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Value:
    """The inverse of `fftn`."""
    y = as_complex(x)
    for size, axis in _paired(y, s, axes):
        y = ifft(y, size, axis, norm)
    return y


def rfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Value:
    """`rfft` along the last of the axes, and `fft` along the others."""
    *others, last = _paired(as_value(x), s, axes)
    y = rfft(x, *last, norm)
    for size, axis in others:
        y = fft(y, size, axis, norm)
    return y


def irfftn(x: Operand, /, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Value:
    """The inverse of `rfftn`."""
    *others, last = _paired(y := as_complex(x), s, axes)
    for size, axis in others:
        y = ifft(y, size, axis, norm)
    return irfft(y, *last, norm)


def fft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Value:
    """`fftn` along the last two axes."""
    return fftn(x, s, axes, norm)


def ifft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Value:
    """The inverse of `fft2`."""
    return ifftn(x, s, axes, norm)


def rfft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Value:
    """`rfftn` along the last two axes."""
    return rfftn(x, s, axes, norm)


def irfft2(x: Operand, /, s: Sizes = None, axes: Sizes = (-2, -1), norm: Norm = "backward") -> Value:
    """The inverse of `rfft2`."""
    return irfftn(x, s, axes, norm)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: None = None) -> Value:
    """The frequencies of `fft`, for n samples that lie d apart."""
    limits.require_axis(settings.integer("n", n))
    return _frequencies(np.fft.fftfreq(n), d, dtype)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: None = None) -> Value:
    """The frequencies of `rfft`, for n samples that lie d apart."""
    limits.require_axis(settings.integer("n", n))
    return _frequencies(np.fft.rfftfreq(n), d, dtype)


def fftshift(x: Operand, /, axes: int | Sizes = None) -> Value:
    """With the frequency 0 in the middle of these axes, by default all."""
    chosen = axes_of(axes, (x := as_value(x)).ndim)
    return roll(x, [x.shape[axis] // 2 for axis in chosen], chosen)


def ifftshift(x: Operand, /, axes: int | Sizes = None) -> Value:
    """The inverse of `fftshift`."""
    chosen = axes_of(axes, (x := as_value(x)).ndim)
    return roll(x, [-(x.shape[axis] // 2) for axis in chosen], chosen)


def _complex(x: Value, n: int | None, axis: int, norm: Norm, *, inverse: bool) -> Value:
    axis = _from_the_end(x, axis)
    length = _length(n, x.shape[axis])
    scale = _scale(norm, length, "backward" if inverse else "forward")
    return transformed(resized(x, axis, length), axis, inverse, scale)


def _of_real(signal: Operand, n: int | None, axis: int, norm: Norm, divides: str) -> Value:
    if (x := as_float(signal)).dtype.kind == "c":
        raise BadFormatError(f"a real transform doesn't take {x.dtype.name}. Use fft, or take the real part.")
    axis = _from_the_end(x, axis)
    length = _length(n, x.shape[axis])
    return real_transformed(resized(x, axis, length), axis, length, False, _scale(norm, length, divides))


def _to_real(x: Value, n: int | None, axis: int, norm: Norm, divides: str) -> Value:
    axis = _from_the_end(x, axis)
    length = _length(n, 2 * (x.shape[axis] - 1))
    return real_transformed(resized(x, axis, length // 2 + 1), axis, length, True, _scale(norm, length, divides))


def _from_the_end(x: Value, axis: int) -> int:
    refuse_padded(x.shape[axis := axis_of(axis, x.ndim)], "take a Fourier transform")
    refuse_across_sequences(x.shape, axis, "take a Fourier transform")
    return axis - x.ndim


def _length(n: int | None, default: int) -> int:
    return settings.integer("a transform's length", default if n is None else n)


def _scale(norm: Norm, length: int, divides: str) -> float:
    """`divides` is the norm under which this direction divides by the length."""
    chosen = settings.choice("norm", "backward" if norm is None else norm, ("backward", "ortho", "forward"))
    return 1 / math.sqrt(length) if chosen == "ortho" else 1 / length if chosen == divides else 1.0


def _paired(x: Value, s: Sizes, axes: Sizes) -> list[tuple[int | None, int]]:
    """Each axis with its length. -1 keeps the length that it has."""
    chosen = axes_of(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    if not chosen or (s is not None and len(s) != len(chosen)):
        raise BadFormatError(f"a transform needs at least one axis, and a length for each, not s={s} and axes={axes}.")
    if s is None:
        return [(None, axis) for axis in chosen]
    return [(x.shape[axis] if size == -1 else size, axis) for size, axis in zip(s, chosen, strict=True)]


def _frequencies(cycles: np.ndarray, spacing: float, dtype: DTypeLike | None) -> Value:
    return asarray(cycles, dtype) / spacing
