"""Views, joins and sizes."""

import operator

from veles_lite import ops
from veles_lite.onnx.running.tensors import along, transposed
from veles_lite.ops.graph import Value
from veles_lite.torch.operators.table import computes

computes("python::getitem")(operator.getitem)
computes("view.default reshape _unsafe_view")(ops.reshape)
computes("permute")(transposed)
computes("unsqueeze")(ops.expand_dims)
computes("select")(lambda x, dim, index: x[along(dim % x.ndim, index)])
computes("squeeze.dim")(lambda x, dim: ops.squeeze(x, dim) if x.shape[dim] == 1 else x)


@computes("transpose")
def _transpose(x: Value, first: int, second: int) -> Value:
    order = [*range(x.ndim)]
    order[first], order[second] = order[second], order[first]
    y: Value = transposed(x, order)
    return y
