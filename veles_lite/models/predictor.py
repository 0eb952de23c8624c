"""A network's compiled programs, one for each shape, over one copy of its weights."""

from collections import OrderedDict

from veles_lite.array import Array, Shape, Values
from veles_lite.compiler.constants import Constants
from veles_lite.compiler.executable import Options
from veles_lite.devices.device import Device
from veles_lite.locks import Lock
from veles_lite.selection import with_fallback
from veles_lite.units.layers.function import Function, Mode
from veles_lite.units.networks.network import Network

_MOST_PROGRAMS = 16


class Predictor:
    """Weights are constants to the compiler, which folds and packs them once. When they change, it starts anew."""

    def __init__(self, network: Network, device: Device, fuse: bool) -> None:
        self._network, self._device, self._fuse = network, device, fuse
        self.lock = Lock()
        """For tracing the network."""
        self.functions: OrderedDict[tuple[Shape, bool], Function] = OrderedDict()
        """The least recently used comes first."""
        self._weights: dict[Array, Values | None] = {}
        self._constants = Constants()

    def function(self, shape: Shape, ragged: bool) -> Function:
        with self.lock:
            self._follow_the_weights()
            if (key := (shape, ragged)) not in self.functions:
                with_fallback(self._device, lambda device: self._compile(device, shape, ragged))
                if len(self.functions) > _MOST_PROGRAMS:
                    self.functions.popitem(last=False)
            self.functions.move_to_end(key)
            return self.functions[key]

    def _compile(self, device: Device, shape: Shape, ragged: bool) -> None:
        options = Options(device, self._fuse, device.dtype, self._constants)
        self.functions[shape, ragged] = Function(
            self._network.apply, shape, ragged, options, Mode(weights=self._weights)
        )
        self._device = device

    def _follow_the_weights(self) -> None:
        """An array's values on the host are replaced whenever anything writes it."""
        now = {array: array.read().base for layer in self._network.layers for array in layer.state().values()}
        if now.keys() != self._weights.keys() or any(
            self._weights[array] is not values for array, values in now.items()
        ):
            self._weights, self._constants = now, Constants()
            self.functions.clear()
