"""Reductions."""

from veles_lite import ops
from veles_lite.torch.operators.table import computes, converted

computes("sum")(lambda x, dim=None, keep=False, *, dtype: ops.sum(converted(x, dtype), dim or None, keepdims=keep))
computes("mean")(lambda x, dim=None, keep=False, *, dtype: ops.mean(converted(x, dtype), dim or None, keepdims=keep))
