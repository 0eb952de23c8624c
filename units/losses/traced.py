"""A loss on traced values."""

from __future__ import annotations

from functools import partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import ops
from veles_lite.array import Values
from veles_lite.data.parts import as_parts, each_part, first_part
from veles_lite.errors import BadFormatError, blame, shape_text
from veles_lite.ops import Value
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import FLOAT
from veles_lite.ops.leaves import as_value
from veles_lite.ops.sizes import time_of
from veles_lite.transforms.tracing import Trace, untraced
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.tracer import check_on_the_host
from veles_lite.units.losses.tallies import Terms

if TYPE_CHECKING:
    from veles_lite.units.losses.loss import Loss


def head_terms(loss: Loss, output: Any, target: Any, *, is_weighted: bool) -> Terms:
    if isinstance(output, Value) and isinstance(target, Value) and not loss.ALIGNS_ITS_TARGET:
        ours, theirs = time_of(output.shape), time_of(target.shape)
        if ours is not None and theirs is not None and ours.extent == theirs.extent:
            ours.require_same(theirs)
    return loss.terms_of(output, target).by_sample(len(first_part(output)), is_weighted=is_weighted)


def traced_loss(trace: Trace, loss: Loss, output: Any, target: Any, weights: Any) -> Value:
    """The loss of a batch. A bad label raises if the host has it, and otherwise makes the loss NaN."""
    output, target = each_part(as_value, output), each_part(as_value, target)
    if not first_part(output).ndim:
        raise BadFormatError("its input holds no samples.")
    with untraced():
        checker = loss.fresh()
        checker.input, checker.target = _shaped_like(output), _shaped_like(target)
        checker.check_input()
    means = []
    for key, (head, factor) in loss.heads().items():
        own_target = target[key] if key and isinstance(target, dict) else target
        terms = head_terms(head, output[key] if key else output, own_target, is_weighted=weights is not None)
        if weights is not None:
            each = as_float(weights)
            if each.shape != terms.loss.shape[:1]:
                raise BadFormatError(f"{shape_text(each.shape)} weights don't fit its {len(terms.loss)} samples.")
            terms = terms.weighted(each)
        weight = terms.denominator()
        scale = ops.where(weight > 0, factor / weight, 0)
        if terms.invalid is not None:
            scale = ops.where(ops.sum(as_float(terms.invalid)) > 0, np.nan, scale)
            check_on_the_host(trace, own_target, partial(_check_labels, checker.heads()[key][0]))
        means.append(ops.sum(as_float(terms.loss)) * ops.stop_gradient(scale))
    return reduce(ops.add, means)


def _shaped_like(batch: Any) -> Tensor:
    """It holds no values, so it takes no memory."""
    tensor, parts = Tensor(), as_parts(batch)
    for own, part in zip(tensor.arrange(parts, len(first_part(batch)), FLOAT).values(), parts.values(), strict=True):
        own.allocate(part.padded_shape, part.dtype)
        own.steps = time_of(part.shape)
    return tensor


def _check_labels(loss: Loss, labels: Values) -> None:
    assert isinstance(loss.target, Tensor)
    loss.target.known = {"given": labels}
    with blame(loss):
        loss.check_target()
