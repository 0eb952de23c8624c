"""What kernels call each type of number, and the rewriting that lets a file in floats serve the others."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
FLOAT32 = np.dtype(np.float32)
BFLOAT16_BITS = np.dtype([("bfloat16", np.int16)])
"""The type of an array that holds the upper halves of floats."""
DOUBLES, LONGS = "numbers/doubles.cl", "numbers/longs.cl"
_NARROW, _UNSIGNED = "narrow.cl", "numbers/unsigned.cl"


class NumberType(NamedTuple):
    entry: str
    """Of one number in memory."""
    vector: str
    """Of WIDTH numbers in registers. Those of fewer than 32 bits are widened."""
    lane: str
    suffix: str
    """Of its load_row and store_row."""
    files: tuple[str, ...] = ()
    """What defines them, besides vectors.cl."""


_TYPES: dict[DType, NumberType] = {
    FLOAT32: NumberType("float", "vec", "float", ""),
    np.dtype(np.float64): NumberType("double", "dvec", "double", "_float64", (DOUBLES,)),
    np.dtype(np.int32): NumberType("int", "ivec", "int", "_ints"),
    np.dtype(np.uint32): NumberType("uint", "uvec", "uint", "_uint32", (_UNSIGNED,)),
    np.dtype(np.int64): NumberType("LONG", "lvec", "LONG", "_int64", (LONGS,)),
    np.dtype(np.uint64): NumberType("ulong", "ulvec", "ulong", "_uint64", (LONGS,)),
    np.dtype(np.int16): NumberType("short", "ivec", "int", "_int16", (_NARROW,)),
    np.dtype(np.uint16): NumberType("ushort", "ivec", "int", "_uint16", (_NARROW,)),
    np.dtype(np.int8): NumberType("signed char", "ivec", "int", "_int8", (_NARROW,)),
    np.dtype(np.uint8): NumberType("uchar", "ivec", "int", "_uint8", (_NARROW,)),
    np.dtype(np.bool_): NumberType("uchar", "ivec", "int", "_bool", (_NARROW,)),
    BFLOAT16_BITS: NumberType("short", "vec", "float", "_bfloat16", (_NARROW,)),
}
_WORD = re.compile(r"\b[A-Za-z_]\w*")
_FLOAT_LITERAL = re.compile(r"(?<![\w.])((?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?|0x[\da-fA-F.]+p[+-]?\d+)f\b")
_WHOLE_FLOAT = re.compile(r"(?<![\w.])(\d+)\.0*f\b")


def number_type(dtype: DType) -> NumberType:
    return _TYPES[dtype]


def is_wide(dtype: DType) -> bool:
    """Whether its lanes, and those of a comparison between two of them, have 64 bits."""
    return dtype.itemsize == 8


def mask(condition: str, dtype: DType) -> str:
    """A comparison of ints, as a condition that chooses between values of this type."""
    return f"wide_mask({condition})" if is_wide(dtype) else condition


def retyped(text: str, dtype: DType) -> str:
    """Kernel text that is written in floats, in another type."""
    return text if dtype == FLOAT32 else _retyped(text, dtype)


@functools.lru_cache(maxsize=512)
def _retyped(text: str, dtype: DType) -> str:
    words = _words_in(dtype)
    text = (_FLOAT_LITERAL if dtype.kind == "f" else _WHOLE_FLOAT).sub(r"\1", text)
    return _WORD.sub(lambda word: words.get(word[0], word[0]), text)


def _words_in(dtype: DType) -> dict[str, str]:
    own = number_type(dtype)
    words = {"float": own.entry, "vec": own.vector}
    words |= {name: name + own.suffix for name in ("load", "store", "load_row", "store_row")}
    words["Floats"] = f"union {{ {own.vector} all; {own.lane} lane[WIDTH]; }}"
    stem = {"LONG": "long", "signed char": "char"}.get(own.entry, own.entry)
    words |= {f"float{count}": f"{stem}{count}" for count in (2, 3, 4, 8, 16)}
    if is_wide(dtype):
        # Masks must be as wide as the numbers that they choose between.
        on_ints = ("ivec", "LANE_NUMBERS", "load_row_ints", "store_row_ints", "mix_lanes", "LOCAL_ARRAY")
        words |= {name: f"WIDE_{name}" if name.isupper() else f"wide_{name}" for name in on_ints}
    if dtype.kind == "f":
        words |= {"hyperbolic": "tanh", "fmaxf": "fmax"}
        words |= {name: name + own.suffix for name in ("logistic", "sum_of_lanes", "load_row_bfloat16")}
        words |= {f"FLT_{name}": f"DBL_{name}" for name in ("MAX", "MIN", "EPSILON")}
    else:  # integers never come in bfloat16, but that branch has to compile
        words["load_row_bfloat16"] = "load_row_int16"
    return words
