"""The operations that a `forward` is written in. They take numpy's names, broadcasting and type promotion."""

import math
import sys

import numpy as np

from veles_lite.ops.control.branches import cond
from veles_lite.ops.control.loops import scan
from veles_lite.ops.control.repeating import while_loop
from veles_lite.ops.masks import masked
from veles_lite.ops.symbolic import Symbolic
from veles_lite.ops import fft, linalg
from veles_lite.ops.assembly import concatenate, pad, repeat, roll, stack, tile
from veles_lite.ops.attending import attention
from veles_lite.ops.contraction import einsum, tensordot, vecdot
from veles_lite.ops.convolution import conv, conv_transpose
from veles_lite.ops.creation import (
    arange, asarray, eye, full, full_like, linspace, meshgrid, ones, ones_like, tril, triu, zeros, zeros_like,
)  # fmt: skip
from veles_lite.ops.elementwise import (
    abs, acos, acosh, add, asin, asinh, astype, atan, atan2, atanh, bitwise_and, bitwise_left_shift, bitwise_or,
    bitwise_right_shift, bitwise_xor, ceil, clip, copysign, cos, cosh, divide, equal, erf, exp, expm1, floor,
    floor_divide, greater, greater_equal, hypot, invert, isfinite, isinf, isnan, less, less_equal, log, log1p, log2,
    log10, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply, negative,
    nextafter, not_equal, positive, power, reciprocal, remainder, round, sigmoid, sign, signbit, sin, sinh, softplus,
    sqrt, square, subtract, tan, tanh, trunc, where,
)  # fmt: skip
from veles_lite.ops.elementwise import angle, conj, imag, real
from veles_lite.ops.scattering import bincount, scatter_max, scatter_min
from veles_lite.ops.gathering import scatter_add, take, take_along_axis
from veles_lite.ops.graph import Methods, Value
from veles_lite.ops.indexing import index
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.normalization import layer_norm, log_softmax, softmax
from veles_lite.ops.pooling import avg_pool, depool, max_pool
from veles_lite.ops.printing import print
from veles_lite.ops.products import matmul
from veles_lite.ops.random import normal, uniform
from veles_lite.ops.recording import watch_all, watched
from veles_lite.ops.reductions import (
    all, any, argmax, argmin, count_nonzero, logsumexp, max, mean, min, prod, std, sum, var,
)  # fmt: skip
from veles_lite.ops.sequences import lengths, padded, with_lengths
from veles_lite.ops.slicing import flip, split, unstack
from veles_lite.ops.cumulative import cumulative_prod, cumulative_sum, diff
from veles_lite.ops.sorting import argsort, isin, searchsorted, sort, top_k
from veles_lite.ops.inspection import NamespaceInfo, can_cast, finfo, iinfo, isdtype, result_type
from veles_lite.ops.sizes import broadcast_shapes
from veles_lite.ops.views import (
    broadcast_arrays, broadcast_to, expand_dims, matrix_transpose, moveaxis, reshape, squeeze, stop_gradient, swapaxes,
    transpose,
)  # fmt: skip

# The array API standard's names, which einops uses.
concat, permute_dims, pow = concatenate, transpose, power
bitwise_invert, empty, empty_like = invert, zeros, zeros_like
__array_api_version__, __array_namespace_info__ = "2025.12", NamespaceInfo
bool, float32, float64 = np.bool_, np.float32, np.float64
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
complex64, complex128 = np.complex64, np.complex128
e, inf, nan, pi, newaxis = math.e, math.inf, math.nan, math.pi, None

__all__ = [
    "Value",
    "abs",
    "acos",
    "acosh",
    "add",
    "all",
    "angle",
    "any",
    "arange",
    "argmax",
    "argmin",
    "argsort",
    "asarray",
    "asin",
    "asinh",
    "astype",
    "atan",
    "atan2",
    "atanh",
    "attention",
    "avg_pool",
    "bincount",
    "bitwise_and",
    "bitwise_invert",
    "bitwise_left_shift",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bool",
    "broadcast_arrays",
    "broadcast_shapes",
    "broadcast_to",
    "can_cast",
    "ceil",
    "clip",
    "complex64",
    "complex128",
    "concat",
    "concatenate",
    "cond",
    "conj",
    "conv",
    "conv_transpose",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "cumulative_prod",
    "cumulative_sum",
    "depool",
    "diff",
    "divide",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "eye",
    "fft",
    "finfo",
    "flip",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "full",
    "full_like",
    "greater",
    "greater_equal",
    "hypot",
    "iinfo",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "invert",
    "isdtype",
    "isfinite",
    "isin",
    "isinf",
    "isnan",
    "layer_norm",
    "lengths",
    "less",
    "less_equal",
    "linalg",
    "linspace",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "matmul",
    "matrix_transpose",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "meshgrid",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "nextafter",
    "normal",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "padded",
    "permute_dims",
    "pi",
    "positive",
    "pow",
    "power",
    "print",
    "prod",
    "real",
    "reciprocal",
    "remainder",
    "repeat",
    "reshape",
    "result_type",
    "roll",
    "round",
    "scan",
    "scatter_add",
    "scatter_max",
    "scatter_min",
    "searchsorted",
    "sigmoid",
    "sign",
    "signbit",
    "sin",
    "sinh",
    "softmax",
    "softplus",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "stop_gradient",
    "subtract",
    "sum",
    "swapaxes",
    "take",
    "take_along_axis",
    "tan",
    "tanh",
    "tensordot",
    "tile",
    "top_k",
    "transpose",
    "tril",
    "triu",
    "trunc",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uniform",
    "unstack",
    "var",
    "vecdot",
    "where",
    "while_loop",
    "with_lengths",
    "zeros",
    "zeros_like",
]  # fmt: skip

_UNRECORDED = ("print", "broadcast_shapes", "can_cast", "finfo", "iinfo", "isdtype", "result_type")
RECORDED = watch_all(sys.modules[__name__], unless=_UNRECORDED) | watch_all(fft, "fft.") | watch_all(linalg, "linalg.")
"""The functions that a snapshot may hold calls of, by name."""
Value.methods = Methods(sys.modules[__name__], watched("index", index), evaluate, masked)
Symbolic.namespace = sys.modules[__name__]
