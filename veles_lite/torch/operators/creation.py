"""New tensors, copies and conversions."""

from typing import Any

from veles_lite import ops
from veles_lite.ops.graph import DType, Value
from veles_lite.torch.operators.table import computes, converted


@computes("full")
def full(size: list[int], fill: Any, *, dtype: DType) -> Value:
    return ops.broadcast_to(converted(fill, dtype), size)


computes("zeros empty")(lambda size, *, dtype: full(size, 0, dtype=dtype))
computes("ones")(lambda size, *, dtype: full(size, 1, dtype=dtype))
computes("clone contiguous alias lift_fresh_copy _to_copy to")(lambda x: x)
computes("_assert_tensor_metadata")(lambda *_: None)
