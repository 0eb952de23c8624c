"""A network's compiled programs, one for each shape, over one copy of its weights."""

import math
from collections.abc import Hashable, Mapping
from functools import partial

from veles_lite import limits
from veles_lite.compiler.cache import ShapeCache
from veles_lite.compiler.executable import Options
from veles_lite.compiler.precision import Precision
from veles_lite.devices.device import Device
from veles_lite.locks import Lock
from veles_lite.models.queries import Query
from veles_lite.selection import with_fallback
from veles_lite.units.batches.feed import InputSpec
from veles_lite.units.layers.function import Function, Mode
from veles_lite.units.networks.network import Network


class Predictor:
    def __init__(self, network: Network, device: Device, fuse: bool) -> None:
        self._network, self._device, self._fuse = network, device, fuse
        self.precision: Precision = "float32"
        self.lock = Lock()
        """For tracing the network."""
        self.functions = ShapeCache[Function]()
        self.from_a_file = False
        """Whether the limits on files apply."""

    def function(self, kinds: Mapping[str, InputSpec], query: Query) -> Function:
        with self.lock:
            self.functions.follow(array for layer in self._network.layers for array in layer.state().values())
            compile_on = partial(self._compile, key := (*kinds.items(), query), kinds, query)
            return self.functions.fetch(key, partial(with_fallback, self._device, compile_on))

    def _compile(self, key: Hashable, kinds: Mapping[str, InputSpec], query: Query, device: Device) -> None:
        options = Options(device, self._fuse, device.dtype, self.functions.constants, self.precision)
        apply = partial(query.apply, self._network)
        shapes = [spec.shape for spec in kinds.values()] + [a.shape for a in self.functions.weights if a.allocated]
        with limits.bounded(sum(map(math.prod, shapes)) if self.from_a_file else None):
            self.functions[key] = Function(apply, kinds, options, Mode(weights=self.functions.weights))
        self._device = device
