"""An initializer that several nodes use becomes one tensor, which their layers share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.onnx.file import Node
from veles_lite.onnx.refusals import RefusalError
from veles_lite.onnx.running.support import SHAPE_OPS
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import own_state, share_state, tensors
from veles_lite.units.layers.layer import Layer
from veles_lite.units.networks.network import Network


class Sharing:
    def __init__(self, initializers: Mapping[str, Values]) -> None:
        self._initializers = initializers
        self._origins = {
            name: {name} for name, values in initializers.items() if values.dtype.kind == "f" and values.ndim
        }
        """For each constant, the initializers that it was made from."""
        self._uses: defaultdict[str, list[list[Tensor]]] = defaultdict(list)
        """For each node that uses an initializer, the tensors of its layers."""

    def pass_on(self, node: Node) -> None:
        """The node makes constants."""
        self._origins |= dict.fromkeys(node.outputs, set() if node.kind in SHAPE_OPS else self._origins_of(node))

    def note(self, node: Node, layers: Sequence[Layer]) -> None:
        for name in sorted(self._origins_of(node)):
            self._uses[name].append([tensor for layer in layers for tensor in tensors(layer)])

    def tie(self, network: Network) -> None:
        """Refuses weights that its layers hold in different layouts."""
        firsts: dict[Array, Array] = {}
        for name, uses in self._uses.items():
            if len(uses) < 2 or not any(uses):
                continue
            values = np.sort(self._initializers[name].astype(np.float32), axis=None)
            holders = [t for own in uses for t in [t for t in own if _holds(t, values)][:1]]
            if len(holders) == len(uses) and all(np.array_equal(t.peek(), holders[0].peek()) for t in holders):
                firsts |= dict.fromkeys(holders, holders[0])
            elif values[0] != values[-1]:  # a constant, such as a first state of zeros
                raise RefusalError("weights that layers can't share")
        for layer in network.layers:
            for name, array in own_state(layer).items():
                share_state(layer, name, firsts.get(array, array))

    def _origins_of(self, node: Node) -> set[str]:
        return {origin for name in node.reads for origin in self._origins.get(name, ())}


def _holds(tensor: Tensor, sorted_values: Values) -> bool:
    return tensor.size == sorted_values.size and np.array_equal(np.sort(tensor.peek(), axis=None), sorted_values)
