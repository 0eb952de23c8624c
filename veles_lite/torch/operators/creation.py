"""New tensors, copies and conversions."""

from typing import Any

import numpy as np

from veles_lite import limits, ops
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.pending import under_transpose
from veles_lite.torch.operators.table import computes, converted, refuse

_COPIES = """clone contiguous alias alias_copy lift_fresh lift_fresh_copy resolve_conj resolve_neg positive _to_copy
    to.dtype to.dtype_layout to.device prims::convert_element_type prims::clone prims::view_of"""
computes(_COPIES)(lambda x: x)
computes("type_as to.other")(lambda x, other: x)
computes("_assert_tensor_metadata")(lambda *_: None)  # it held when the graph was taken
computes("tril")(ops.tril)
computes("triu")(ops.triu)
computes("eye")(lambda rows, columns=None, *, dtype: ops.eye(rows, columns, dtype=dtype))


@computes("full")
def _full(size: list[int], fill: Any, *, dtype: DType) -> Value:
    return ops.broadcast_to(converted(fill, dtype), size)


@computes("full_like fill copy")
def _full_like(x: Value, fill: Any, *, dtype: DType) -> Value:
    if isinstance(fill, Value):
        return _full([*x.shape], fill, dtype=dtype)
    y: Value = under_transpose(lambda x: _full(x.shape, fill, dtype=dtype), [x])
    return y


computes("scalar_tensor")(lambda fill, *, dtype: _full([], fill, dtype=dtype))
computes("zeros _efficientzerotensor")(lambda size, *, dtype: _full(size, 0, dtype=dtype))
computes("empty empty_strided empty_permuted")(lambda size, strides=None, *, dtype: _full(size, 0, dtype=dtype))
computes("ones")(lambda size, *, dtype: _full(size, 1, dtype=dtype))
computes("zeros_like empty_like zero")(lambda x, *, dtype: _full_like(x, 0, dtype=dtype))
computes("ones_like")(lambda x, *, dtype: _full_like(x, 1, dtype=dtype))
computes("new_full")(lambda x, size, fill, *, dtype: _full(size, fill, dtype=dtype))
computes("new_zeros new_empty new_empty_strided")(lambda x, size, strides=None, *, dtype: _full(size, 0, dtype=dtype))
computes("new_ones")(lambda x, size, *, dtype: _full(size, 1, dtype=dtype))


@computes("arange")
def _arange(start: Any, end: Any = None, step: Any = 1, *, dtype: DType) -> Value:
    start, end = (0, start) if end is None else (start, end)
    if start == 0 and step == 1 and not isinstance(end, float):
        return ops.arange(end)
    refuse(dtype.kind != "f" and any(number % 1 for number in (start, end, step)), "of fractions, as integers")
    limits.require_axis((end - start) / step)
    return ops.astype(start + step * np.arange(np.ceil((end - start) / step), dtype=int), dtype)


@computes("prims::iota")
def _iota(length: int, *, start: int = 0, step: int = 1, dtype: DType) -> Value:
    return _arange(start, start + length * step, step, dtype=dtype)
