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
from veles_lite.ops.contraction import einsum
from veles_lite.ops.convolution import conv, conv_transpose
from veles_lite.ops.creation import arange, asarray, full, ones, ones_like, zeros, zeros_like
from veles_lite.ops.elementwise import (
    abs, add, astype, bitwise_and, bitwise_or, bitwise_xor, ceil, clip, cos, divide, equal, erf, exp, expm1, floor,
    floor_divide, greater, greater_equal, invert, isfinite, isnan, less, less_equal, log, log1p, logical_and,
    logical_not, logical_or, maximum, minimum, multiply, negative, not_equal, power, remainder, round, sigmoid, sign,
    sin, softplus, sqrt, square, subtract, tanh, where,
)  # fmt: skip
from veles_lite.ops.elementwise import angle, conj, imag, real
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
from veles_lite.ops.reductions import all, any, argmax, argmin, logsumexp, max, mean, min, prod, std, sum, var
from veles_lite.ops.sequences import lengths, padded, with_lengths
from veles_lite.ops.slicing import flip, split
from veles_lite.ops.views import (
    broadcast_to, expand_dims, moveaxis, reshape, squeeze, stop_gradient, swapaxes, transpose,
)  # fmt: skip

# The array API standard's names, which einops uses.
concat, permute_dims, pow = concatenate, transpose, power
bool, float32, float64 = np.bool_, np.float32, np.float64
int8, int16, int32, int64 = np.int8, np.int16, np.int32, np.int64
uint8, uint16, uint32, uint64 = np.uint8, np.uint16, np.uint32, np.uint64
complex64, complex128 = np.complex64, np.complex128
inf, nan, pi, newaxis = math.inf, math.nan, math.pi, None

__all__ = [
    "Value",
    "abs",
    "add",
    "all",
    "angle",
    "any",
    "arange",
    "argmax",
    "argmin",
    "asarray",
    "astype",
    "attention",
    "avg_pool",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "bool",
    "broadcast_to",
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
    "cos",
    "depool",
    "divide",
    "einsum",
    "equal",
    "erf",
    "exp",
    "expand_dims",
    "expm1",
    "fft",
    "flip",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "full",
    "greater",
    "greater_equal",
    "imag",
    "inf",
    "int8",
    "int16",
    "int32",
    "int64",
    "invert",
    "isfinite",
    "isnan",
    "layer_norm",
    "lengths",
    "less",
    "less_equal",
    "linalg",
    "log",
    "log1p",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logsumexp",
    "matmul",
    "max",
    "max_pool",
    "maximum",
    "mean",
    "min",
    "minimum",
    "moveaxis",
    "multiply",
    "nan",
    "negative",
    "newaxis",
    "normal",
    "not_equal",
    "ones",
    "ones_like",
    "pad",
    "padded",
    "permute_dims",
    "pi",
    "pow",
    "power",
    "print",
    "prod",
    "real",
    "remainder",
    "repeat",
    "reshape",
    "roll",
    "round",
    "scan",
    "scatter_add",
    "sigmoid",
    "sign",
    "sin",
    "softmax",
    "softplus",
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
    "tanh",
    "tile",
    "transpose",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "uniform",
    "var",
    "where",
    "while_loop",
    "with_lengths",
    "zeros",
    "zeros_like",
]  # fmt: skip

RECORDED = watch_all(sys.modules[__name__], unless="print") | watch_all(fft, "fft.") | watch_all(linalg, "linalg.")
"""The functions that a snapshot may hold calls of, by name."""
Value.methods = Methods(sys.modules[__name__], watched("index", index), evaluate, masked)
Symbolic.namespace = sys.modules[__name__]
