"""Complex numbers and Fourier transforms."""

from __future__ import annotations

from typing import Any

from veles_lite import ops
from veles_lite.ops.elementwise import from_parts
from veles_lite.ops.graph import Value
from veles_lite.ops.views import named
from veles_lite.torch.operators.table import Compute, computes


def at_the_boundary(x: Value) -> Value:
    """PyTorch's gradient by a complex number is the conjugate of ours. So a graph's inputs and outputs turn it."""
    return named(x, "pytorch_gradient", x, rule=lambda dy, y, x: [ops.conj(dy)]) if x.dtype.kind == "c" else x


computes("real")(ops.real)
computes("imag")(ops.imag)
computes("conj _conj conj_physical _conj_physical")(ops.conj)
computes("_neg_view")(ops.negative)
computes("complex")(lambda x, y: from_parts(*ops.broadcast_arrays(x, y)))
computes("polar")(lambda size, angle: from_parts(size * ops.cos(angle), size * ops.sin(angle)))
computes("view_as_complex")(lambda x: from_parts(x[..., 0], x[..., 1]))
computes("view_as_real")(lambda z: ops.stack([ops.real(z), ops.imag(z)], -1))


@computes("angle")
def _angle(z: Value) -> Value:
    if z.dtype.kind != "c":
        return ops.stop_gradient(ops.where(z != z, z, ops.where(z < 0, ops.pi, 0.0)))
    return ops.where(z == 0, 0, ops.angle(ops.where(z == 0, 1, z)))


def _transform(function: Compute) -> Compute:
    def compute(x: Value, sizes: Any, dims: Any, norm: str | None) -> Any:
        return function(x, sizes, dims, norm or "backward")

    return compute


for _name in "fft ifft rfft irfft hfft ihfft fftn ifftn rfftn irfftn fft2 ifft2 rfft2 irfft2".split():  # noqa: SIM905
    computes(f"fft_{_name}")(_transform(getattr(ops.fft, _name)))

# What the others decompose into. A scaling of 0 is none, 1 divides by the root of the length, and 2 by the length.
_FORWARD: Any = ("backward", "ortho", "forward")


@computes("_fft_c2c")
def _complex_to_complex(z: Value, dims: list[int], scaling: int, forward: bool) -> Value:
    return (
        ops.fft.fftn(z, None, dims, _FORWARD[scaling])
        if forward
        else ops.fft.ifftn(z, None, dims, _FORWARD[2 - scaling])
    )


@computes("_fft_r2c")
def _real_to_complex(x: Value, dims: list[int], scaling: int, one_sided: bool) -> Value:
    return (ops.fft.rfftn if one_sided else ops.fft.fftn)(x, None, dims, _FORWARD[scaling])


@computes("_fft_c2r")
def _complex_to_real(z: Value, dims: list[int], scaling: int, length: int) -> Value:
    return ops.fft.irfftn(z, [*(z.shape[dim] for dim in dims[:-1]), length], dims, _FORWARD[2 - scaling])
