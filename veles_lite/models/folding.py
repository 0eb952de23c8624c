"""A network as prediction needs it: without what acts only in training, and with its weights fixed."""

from collections import Counter

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.conv import Conv, Deconv
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.normalization.standardizing import BatchNorm
from veles_lite.units.layers.randomness import Dropout, RandomFlip, RandomShift
from veles_lite.units.layers.recurrent.recurrence import Recurrence
from veles_lite.units.layers.reshaping import Identity
from veles_lite.units.layers.weighted import Weighted
from veles_lite.units.networks.network import Network, Source


def for_prediction(network: Network) -> Network:
    """Twins with the weights as they stand now. Being constant, those are packed for the kernels only once."""
    twins, result = network.copy(), Network()
    readers = Counter(source for sources in twins.sources.values() for source in sources)
    watched = {slot.unit for layer in twins.layers for _, slot in layer._data_links()}
    stand_in: dict[Source, Source] = {None: None}
    for layer, sources in twins.sources.items():
        source = sources[0]
        foldable = type(source) in (Conv, Deconv, FullyConnected) and readers[source] == 1 and source not in watched
        if type(layer) in (Identity, Dropout, RandomFlip, RandomShift) and layer not in watched:
            stand_in[layer] = stand_in[source]
        elif type(layer) is BatchNorm and foldable and layer not in watched:
            assert isinstance(source, Weighted)
            _fold(layer, source)
            stand_in[layer] = source
        else:
            stand_in[layer] = result.join(layer, [stand_in[source] for source in sources])
    for layer in result.layers:
        if isinstance(layer, Weighted | Recurrence):
            _fix(layer, **{name: array.read() for name, array in layer.state().items()})
    return result.leading_to(stand_in[twins.layers[-1]] or result.join(Identity(), [None]))


def _fold(norm: BatchNorm, layer: Weighted) -> None:
    """In evaluation a batch norm scales and shifts each channel, and the layer before it can do that itself."""
    scale = norm.weights.read() / np.sqrt(norm.running_variance.read().astype(float) + norm.epsilon)
    bias = ((0 if layer.bias is None else layer.bias.read()) - norm.running_mean.read()) * scale + norm.bias.read()
    weights = layer.weights.read()
    if isinstance(layer, Deconv):  # its filters lie on the axis before the last, in groups
        scale = np.repeat(scale.reshape(layer.groups, -1).T, weights.shape[-1] // layer.groups, axis=1)
    _fix(layer, weights=(weights * scale).astype(weights.dtype), bias=bias.astype(weights.dtype))


def _fix(layer: Layer, **state: Values) -> None:
    for name, values in state.items():
        setattr(layer, name, Tensor.constant(values))


def holdings(network: Network) -> list[tuple[Array, object]]:
    """Each array of state with its values on the host, which are replaced whenever anything writes it."""
    arrays = [array for layer in network.layers for array in layer.state().values()]
    return [(array, array.read().base) for array in arrays]
