"""The ONNX node for a Fourier transform, once its complex numbers are split."""

from typing import Any

import numpy as np

from veles_lite.compiler.fourier import FourierOfParts
from veles_lite.onnx.writing.draft import Draft, Term, writes
from veles_lite.ops.graph import Value


@writes(FourierOfParts)
def _fourier(draft: Draft, node: Any, *parts: Value) -> list[Term]:
    op, y = node.op.transform, node.outputs[0]
    # The first axis can't be transformed in every runtime, so the signal gets another before it.
    signal = draft.node("Concat", *(draft.node("Unsqueeze", draft.last(x), np.array([0, -1])) for x in parts), axis=-1)
    pairs = draft.node("DFT", signal, "", np.array(op.axis - 1), inverse=int(op.inverse))
    scale = op.scale * (y.shape[op.axis] if op.inverse else 1)  # ONNX's inverse divides by the length
    pairs = draft.node("Squeeze", pairs if scale == 1 else draft.node("Mul", pairs, scale), np.array([0]))
    return [Term(draft.node("Gather", pairs, np.array(part), axis=-1), y.ndim) for part in range(2)]
