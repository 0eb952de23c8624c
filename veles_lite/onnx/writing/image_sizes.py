"""Leaving the rows and columns of an exported graph free.

The graph is written for several sizes. If the nodes are the same each time, and the constants too but for sizes that
follow from the image's, one graph serves all. It pads and crops as `predict` does.
"""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from veles_lite.array import Shape
from veles_lite.errors import VelesError

_LOG = logging.getLogger("veles_lite.run")
_NAMES = ("depth", "rows", "columns")
# Steps to add to the usual size. Their bits make each level of pools odd in one and even in another.
_PROBES = (384, 1, 383, 0b101010, 0b1010101)


class FreeAxis(NamedTuple):
    """An axis of a sample that takes any size."""

    period: int
    """It is padded until it differs from the usual size by a multiple of this."""
    ratios: Sequence[tuple[int, Fraction]]
    """For each output: the axis of its sample that follows this one, and its entries for each pixel."""


class _Formula(NamedTuple):
    """`slope` times the product of the padded sizes along some axes, plus `offset`."""

    axes: tuple[int, ...]
    slope: Fraction
    offset: Fraction


def with_free_sizes(
    usual: onnx.ModelProto, sample: Shape, axes: Mapping[int, FreeAxis], write: Callable[[Shape], onnx.ModelProto]
) -> onnx.ModelProto:
    """`usual` is written for this sample. It stays as it is if no graph serves all sizes."""
    samples = [sample]
    for turn in range(len(_PROBES)):
        steps = {axis: _PROBES[(turn + axis) % len(_PROBES)] * own.period for axis, own in axes.items()}
        samples.append(tuple(size + steps.get(axis, 0) for axis, size in enumerate(sample)))
    try:
        tables = [_changed_constants(usual.graph, write(other).graph) for other in samples[1:]]
        formulas = {}
        for constant in usual.graph.initializer:
            if any(constant.name in table for table in tables):
                own = numpy_helper.to_array(constant).tolist()
                entries = zip(own, *(table.get(constant.name, own) for table in tables), strict=True)
                formulas[constant.name] = [_formula(samples, [*axes], values) for values in entries]
    except VelesError as error:
        _LOG.warning("The file takes only the size of training, since %s", error)
        return usual
    _Editor(usual.graph, sample, axes).free(formulas)
    return usual


def _changed_constants(usual: onnx.GraphProto, other: onnx.GraphProto) -> dict[str, list[int]]:
    for ours, theirs in itertools.zip_longest(usual.node, other.node):
        if ours != theirs:
            raise VelesError(f"{(ours or theirs).name} is another operator at another size.")
    changed = {}
    for ours, theirs in zip(usual.initializer, other.initializer, strict=True):
        if ours != theirs:
            if ours.dims != theirs.dims or len(ours.dims) != 1 or ours.data_type != onnx.TensorProto.INT64:
                raise VelesError(f"{ours.name} has other values at another size.")
            changed[ours.name] = numpy_helper.to_array(theirs).tolist()
    return changed


def _formula(samples: Sequence[Shape], axes: Sequence[int], values: Sequence[int]) -> _Formula:
    for count in range(len(axes) + 1):
        for some in itertools.combinations(axes, count):
            sizes = [math.prod(sample[axis] for axis in some) for sample in samples]
            slope = Fraction(values[1] - values[0], sizes[1] - sizes[0] or 1)
            offset = values[0] - slope * sizes[0]
            if all(slope * size + offset == value for size, value in zip(sizes, values, strict=True)):
                return _Formula(some, slope, offset)
    raise VelesError("one of its shapes doesn't grow evenly with the image.")


class _Editor:
    def __init__(self, graph: onnx.GraphProto, sample: Shape, axes: Mapping[int, FreeAxis]) -> None:
        self._graph, self._sample, self._axes = graph, sample, axes
        self._nodes: list[onnx.NodeProto] = []
        self._names = (f"sizes/{number}" for number in itertools.count())

    def free(self, formulas: Mapping[str, Sequence[_Formula]]) -> None:
        graph, (given,) = self._graph, self._graph.input
        image, sizes, paddings = given.name, {}, {}
        for axis, own in self._axes.items():
            sizes[axis] = size = self._node("Shape", given.name, start=axis + 1, end=axis + 2)
            if own.period > 1:
                paddings[axis] = self._node("Mod", self._node("Sub", [self._sample[axis]], size), [own.period])
                sizes[axis] = self._node("Add", size, paddings[axis])
                image = self._node("Gather", image, self._mirrored(size, sizes[axis]), axis=axis + 1)
        for name, entries in formulas.items():
            parts = [self._computed(entry, sizes) for entry in entries]
            self._nodes.append(helper.make_node("Concat", parts, [name], name, axis=0))
            graph.initializer.remove(next(own for own in graph.initializer if own.name == name))
        _read_instead(graph, given.name, image)
        self._nodes += graph.node
        for number, output in enumerate(graph.output):
            last = next(node for node in self._nodes if output.name in node.output)
            self._nodes.remove(last)
            cropped = self._cropped(last.input[0], number, paddings)
            self._nodes.append(helper.make_node("Identity", [cropped], [output.name]))
        nodes = [onnx.NodeProto.FromString(node.SerializeToString()) for node in self._nodes]
        del graph.node[:]
        graph.node.extend(nodes)
        self._declare()

    def _mirrored(self, size: str, padded: str) -> str:
        """The pixel for each place of a padded axis. ONNX's Pad can't mirror an image that is smaller than that."""
        places = self._node("Range", 0, self._node("Squeeze", padded), 1)
        period = self._node("Max", self._node("Sub", self._node("Mul", size, [2]), [2]), [1])
        places = self._node("Mod", places, period)
        return self._node("Min", places, self._node("Sub", period, places))

    def _computed(self, formula: _Formula, sizes: Mapping[int, str]) -> str:
        below = math.lcm(formula.slope.denominator, formula.offset.denominator)
        product = self._constant([int(formula.slope * below)])
        for axis in formula.axes:
            product = self._node("Mul", product, sizes[axis])
        return self._node("Div", self._node("Add", product, [int(formula.offset * below)]), [below])

    def _cropped(self, result: str, output: int, paddings: Mapping[int, str]) -> str:
        for axis, padding in paddings.items():
            place, ratio = self._axes[axis].ratios[output]
            extra = self._node("Div", self._node("Mul", padding, [ratio.numerator]), [ratio.denominator])
            end = self._node("Sub", self._node("Shape", result, start=place + 1, end=place + 2), extra)
            result = self._node("Slice", result, [0], end, [place + 1])
        return result

    def _declare(self) -> None:
        for name, (axis, own) in zip(_NAMES[-len(self._axes) :], self._axes.items(), strict=True):
            self._graph.input[0].type.tensor_type.shape.dim[axis + 1].dim_param = name
            for output, (place, ratio) in zip(self._graph.output, own.ratios, strict=True):
                dimension = output.type.tensor_type.shape.dim[place + 1]
                is_the_same = ratio == 1 and dimension.dim_value == self._sample[axis]
                dimension.dim_param = name if is_the_same else f"{output.name}_{name}"

    def _node(self, kind: str, *inputs: str | int | list[int], **attributes: int) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        self._nodes.append(helper.make_node(kind, names, [name := next(self._names)], name, **attributes))  # type: ignore[arg-type]
        return name

    def _constant(self, numbers: int | list[int]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(np.array(numbers, np.int64), name := next(self._names)))
        return name


def _read_instead(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _read_instead(attribute.g, old, new)
