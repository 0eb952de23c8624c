"""The pass that makes an optimizer's step on a large matrix the epilogue of the product that gives its gradient.

The gradient then never exists, and the weights and the moments are fetched while the product multiplies. The product
moves into the optimizer's sealed stretch, and behind all that still reads the old weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from veles_lite.compiler.graph import Graph, copied
from veles_lite.compiler.layouts import Layout, path_to
from veles_lite.compiler.options import Options
from veles_lite.compiler.planned import PlannedArray
from veles_lite.compiler.sealing import is_sealed
from veles_lite.devices.device import KernelDevice
from veles_lite.ops.elementwise import Elementwise
from veles_lite.ops.graph import Node, Scope, Value, emit, scoped
from veles_lite.ops.leaves import Load
from veles_lite.ops.products import MatMul
from veles_lite.ops.views import Transpose, with_shape

LEAST_MATRIX = 2**16
"""In entries. A smaller one stays in the cache with its gradient and its moments."""
LONGEST_K = 256


@dataclass(frozen=True)
class Copy(Elementwise):
    """Its result always gets memory."""


class Factors(NamedTuple):
    """A layer's inputs and the gradient of its outputs, with a row for each sample."""

    inputs: Value
    deltas: Value

    def whole(self, shape: tuple[int, ...]) -> Value:
        return with_shape(self.inputs.T @ self.deltas, shape)


def can_update_in_products(options: Options) -> bool:
    """A GPU's products are tuned by running them, which an update in place wouldn't survive."""
    on_cpu = isinstance(options.device, KernelDevice) and options.device.target.shapes == "cpu"
    return on_cpu and options.fuse and options.precision in ("float32", "float64")


def thin_factors(gradient: Value) -> Factors | None:
    """If it is a large product of two matrices that together are much smaller."""
    product, path = path_to(gradient)
    if not _is_thin_product(product.node):
        return None
    left, right = product.node.inputs
    is_in_order = Layout.of(product.size, path).merged() == Layout.of(product.size).merged()
    if not (is_in_order and isinstance(left.node.op, Transpose)):
        return None
    return Factors(*(with_shape(x, x.padded_shape) for x in (left.node.inputs[0], right)))


def update_in_products(graph: Graph) -> Graph:
    """It gives the same graph if there is nothing to do."""
    homes = {node: scope for node in graph.nodes if (scope := _step_that_takes(node, graph))}
    if not homes:
        return graph
    late = {*homes}
    for node in graph.nodes:
        if any(x.node in late for x in node.inputs):
            late.add(node)
    steps = {*homes.values()}

    def moved(node: Node, inputs: Sequence[Value]) -> Sequence[Value] | None:
        if node in homes:
            with scoped(homes[node]):
                return copied(node, inputs)
        # Only a merged launch can read planned numbers, so one copies them for the products.
        if isinstance(node.op, Load) and isinstance(node.op.array, PlannedArray) and node.scope in steps:
            (numbers,) = copied(node, inputs)
            return [emit(Copy(f"to_{numbers.dtype.name}", np.copy), [numbers], numbers.shape, numbers.dtype)]
        return None

    return graph.rewritten(moved, sorted(graph.nodes, key=late.__contains__))


def _is_thin_product(node: Node) -> bool:
    """Whether it is large, and its factors are much smaller. With a long K, the step hardly counts beside it."""
    if node.op != MatMul() or node.scope.on_host or node.inputs[0].ndim != 2 or node.inputs[0].dtype.kind != "f":
        return False
    (left, right), size = node.inputs, node.outputs[0].padded_size
    return right.padded_shape[0] <= LONGEST_K and size >= max(LEAST_MATRIX, 2 * (left.padded_size + right.padded_size))


def _step_that_takes(node: Node, graph: Graph) -> Scope | None:
    """The sealed stretch that alone uses a product, entry by entry. Clipping needs all entries first."""
    if not _is_thin_product(node):
        return None
    users = graph.users[node.outputs[0]]
    scope = users[0].scope
    is_alone = all(isinstance(user.op, Elementwise) and user.scope is scope for user in users)
    is_near = (scope.position, scope.region, scope.on_host) == (node.scope.position, node.scope.region, False)
    return scope if is_sealed(scope) and is_alone and is_near else None
