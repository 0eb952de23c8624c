"""Holding a layer's inputs to what its module was captured for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from veles_lite import ops
from veles_lite.array import Shape, Values
from veles_lite.errors import BadFormatError, shape_text
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Value
from veles_lite.ops.sizes import time_of
from veles_lite.ops.steps import Steps
from veles_lite.torch.modules.captures import Example, Variant
from veles_lite.torch.operators.requirements import Requirement


def in_its_type(x: Value, name: str, example: Example, required: list[Requirement]) -> Value:
    """Loaders hand tokens over as floats."""
    dtype = np.dtype(example.dtype)
    if dtype.kind in "fc":
        return as_float(x) if dtype == np.float32 else ops.astype(x, dtype)
    if x.dtype.kind == "f":
        complaint = f"its {name} holds fractions, but the example has whole numbers there"
        required.append(Requirement(ops.all(x == ops.floor(x)), complaint, True, (x, _are_whole)))
    return ops.astype(x, dtype)


def _are_whole(values: Values) -> bool:
    return values.dtype.kind != "f" or bool(np.all(values == np.floor(values)))


def variant_for(variants: Sequence[Variant], inputs: Mapping[str, Value], examples: Mapping[str, Example]) -> Variant:
    shapes = {name: x.padded_shape for name, x in inputs.items()}
    odd = next((name for name, shape in shapes.items() if len(shape) != len(examples[name].shape)), None)
    if odd is not None:
        raise BadFormatError(
            f"its {odd} is {shape_text(shapes[odd])}, but the example's is {shape_text(examples[odd].shape)}."
        )
    for variant in variants:
        if not variant.unmet(shapes):
            _require_it_for_each_length(variant, inputs)
            return variant
    given = ", ".join(f"{name} of {shape_text(shape)}" for name, shape in shapes.items())
    raise BadFormatError(
        f"it was captured for {variants[0].unmet(shapes)}, but is given {given}. {_advice(shapes, examples)}"
    )


def _require_it_for_each_length(variant: Variant, inputs: Mapping[str, Value]) -> None:
    """Each of unequal sequences must give what it would alone."""
    times = [steps for x in inputs.values() if (steps := time_of(x.shape)) is not None]

    def shapes_at(length: int) -> dict[str, Shape]:
        return {
            name: tuple(length if isinstance(size, Steps) else size for size in x.shape) for name, x in inputs.items()
        }

    for steps in times:
        unmet = [variant.unmet(shapes_at(int(length))) if length else None for length in steps.table]
        if why := next(filter(None, unmet), None):
            steps.refuse(
                np.array([own is not None for own in unmet]), f"isn't one that it was captured for, with {why}."
            )


def _advice(shapes: Mapping[str, Shape], examples: Mapping[str, Example]) -> str:
    for name, shape in shapes.items():
        if len(shape) > 2 and shape[-1] == examples[name].shape[1] != shape[1]:
            order = len(shape) - 2, *range(len(shape) - 2)
            return f"PyTorch has the channels first, so put Transpose({order}) before it."
    return "Give from_torch an example of such a shape. A forward fixes a size that it passes to int() or range()."
