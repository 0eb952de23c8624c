"""`print`. Each takes a token from the one before, which keeps them in order, and in loops and branches."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.errors import BadFormatError
from veles_lite.ops.context import CONTEXT
from veles_lite.ops.graph import INT, Node, Operation, Value, current_scope, emit, scoped
from veles_lite.ops.interpreter import evaluate
from veles_lite.ops.leaves import as_value, scalar
from veles_lite.ops.masks import valid
from veles_lite.ops.numbers import Varying
from veles_lite.ops.recording import watching
from veles_lite.ops.sizes import batch_axes, time_axes

Tree = TypeVar("Tree")
_MUTED = ContextVar("muted", default=False)


@dataclass(frozen=True, eq=False)
class Print(Operation):
    """Its inputs are a token, the value if it has one, and for sequences the mask of their steps. It gives a token."""

    PURE, TAKES_COMPLEX = False, True

    label: str
    text: str = ""
    batch_axis: int = 0
    """Of sequences. It counts from the end, like the `time_axes`, since `vmap` adds axes in front."""
    time_axes: tuple[int, ...] = ()

    def compute(self, node: Node, *inputs: Values) -> Values:
        if not _MUTED.get():
            text = self._shown(*inputs[1:]) if inputs[1:] else self.text
            sys.stdout.write(f"{self.label}:\n{text}\n" if "\n" in text else f"{self.label}: {text}\n")
        return np.zeros((), INT)

    def _shown(self, values: Values, mask: Values | None = None) -> str:
        if mask is None:
            return str(values)
        both = (np.moveaxis(own, self.batch_axis, 0) for own in np.broadcast_arrays(values, mask))
        axes = [axis + (axis < self.batch_axis) for axis in self.time_axes]
        return "\n".join(str(_trimmed(sample, steps, axes)) for sample, steps in zip(*both, strict=True))


def print(label: str, x: Tree) -> Tree:
    """Shows the values of x at each run, and gives x. It may be a tree. Sequences are shown without their padding.

    Examples:
        >>> from veles_lite import jit, ops
        >>> total = jit(lambda x: ops.print("doubled", 2 * x).sum())(np.float32([1, 2]))
        doubled: [2. 4.]
    """
    if not isinstance(label, str):
        raise BadFormatError(f"print takes a label first, as in ops.print('x', x), not {label!r}.")
    context = CONTEXT.get()
    with watching(None):  # which keeps it out of snapshots
        for name, leaf in _named_leaves(label, x):
            if context is None:
                evaluate([_printed(name, leaf, scalar(0, INT))])
            elif context.takes_print():
                context.store(context.token, _printed(name, leaf, context.load(context.token)))
    return x


@contextmanager
def muted() -> Iterator[None]:
    """What runs meanwhile prints nothing."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


def _named_leaves(label: str, tree: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict | tuple | list) and tree:
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _named_leaves(f"{label}[{key!r}]", item)
    else:
        yield label, tree


def _printed(label: str, leaf: Any, token: Value) -> Value:
    op, inputs = Print(label), [token]
    if isinstance(leaf, Value | Array) or type(leaf) is Varying:
        inputs.append(x := as_value(leaf))
        batches, times = batch_axes(x.shape), time_axes(x.shape)
        if len(batches) == 1 and (mask := valid(x.shape, times)) is not None:
            op = Print(label, "", batches[0] - x.ndim, tuple(axis - x.ndim for axis in times))
            inputs.append(mask)
    else:
        op = Print(label, str(leaf))
    with scoped(replace(current_scope(), on_host=True)):
        return emit(op, inputs, (), INT)


def _trimmed(values: Values, mask: Values, axes: list[int]) -> Values:
    for axis in axes:
        is_a_step = np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1).any(axis=1)
        values = np.compress(is_a_step, values, axis)
    return values
