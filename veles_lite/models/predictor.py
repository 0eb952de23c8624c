"""A network's compiled programs, one for each shape, over one copy of its weights."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from functools import partial

from veles_lite.array import Array
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.executable import Options
from veles_lite.compiler.precision import Precision
from veles_lite.devices.device import Device
from veles_lite.locks import Lock
from veles_lite.models.queries import Query
from veles_lite.selection import with_fallback
from veles_lite.units.batches.feed import Kind
from veles_lite.units.layers.function import Function, Mode
from veles_lite.units.networks.network import Network

_MOST_PROGRAMS = 16


class Predictor:
    """Weights are constants to the compiler, which folds and packs them once. When they change, it starts anew."""

    def __init__(self, network: Network, device: Device, fuse: bool) -> None:
        self._network, self._device, self._fuse = network, device, fuse
        self.precision: Precision = "float32"
        self.lock = Lock()
        """For tracing the network."""
        self.functions: OrderedDict[Hashable, Function] = OrderedDict()
        """The least recently used comes first."""
        self._weights: dict[Array, int] = {}
        self._constants = Constants()

    def function(self, kinds: Mapping[str, Kind], query: Query) -> Function:
        with self.lock:
            self._follow_the_weights()
            if (key := (*kinds.items(), query)) not in self.functions:
                with_fallback(self._device, partial(self._compile, key, kinds, query))
                if len(self.functions) > _MOST_PROGRAMS:
                    self.functions.popitem(last=False)
            self.functions.move_to_end(key)
            return self.functions[key]

    def _compile(self, key: Hashable, kinds: Mapping[str, Kind], query: Query, device: Device) -> None:
        options = Options(device, self._fuse, device.dtype, self._constants, self.precision)
        apply = partial(query.apply, self._network)
        self.functions[key] = Function(apply, kinds, options, Mode(weights=self._weights))
        self._device = device

    def _follow_the_weights(self) -> None:
        now = {array: array.version for layer in self._network.layers for array in layer.state().values()}
        if now != self._weights:
            self._weights, self._constants = now, Constants()
            self.functions.clear()
