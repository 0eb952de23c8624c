"""What `Optimizer.minimize` needs of a traced function: the arrays to train, the whole loss, and its gradients."""

from collections.abc import Collection

from veles_lite import ops
from veles_lite.array import Array
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import Value
from veles_lite.transforms.grad import as_loss, loss_gradients
from veles_lite.transforms.results import plain
from veles_lite.transforms.tracing import Trace, source_array
from veles_lite.trees import leaves_of
from veles_lite.units.layers import holdings
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.tracer import Tracer
from veles_lite.units.optimizers.parameters import is_frozen, listed_arrays, listed_layers, owner_of


def trained_arrays(parameters: object) -> dict[Array, list[Layer]]:
    """Each array to train, with the listed layers that hold it."""
    parts = leaves_of(parameters)
    held = {layer: {*holdings.tensors(layer, trained=True)} for layer in listed_layers(parts)}
    found = {}
    for item in listed_arrays(parts):
        if isinstance(item, Value):
            raise BadFormatError(
                "it updates parameters in place, so they can't be arguments of the function, or computed in it. "
                "Keep each in an Array that the function reaches by name."
            )
        if not isinstance(item, Array) or item.dtype.kind != "f":
            raise BadFormatError(f"it trains layers, networks and Arrays of floats, not {item!r}.")
        layers = [layer for layer, tensors in held.items() if plain(item) in tensors]
        if item.allocated and (layers or not is_frozen(owner_of(item))):
            found[plain(item)] = layers
    return found


def with_added_losses(trace: Trace, loss: object) -> Value:
    """Layers' own losses count if they come from a call that the loss's gradient reaches."""
    total = as_loss(loss)
    if Tracer in trace.notes:
        reached = _upstream(total)
        for added, outputs in trace.notes[Tracer].added:
            if not reached.keys().isdisjoint(outputs):
                total = total + ops.mean(added)
    return total


def gradients_of(loss: Value, arrays: Collection[Array]) -> dict[Array, Value]:
    """An array may have been read in several places. One that the loss doesn't depend on gets zeros."""
    reads = {value: array for value in _upstream(loss) if (array := source_array(value)) and array in arrays}
    if not reads:
        raise BadFormatError(
            "the loss depends on none of the parameters that it is to train. Compute the loss from them in the same "
            "function, and check that they aren't all frozen."
        )
    terms: dict[Array, Value] = {}
    for array, term in zip(reads.values(), loss_gradients(loss, [*reads]), strict=True):
        terms[array] = terms[array] + term if array in terms else term
    return {array: terms[array] if array in terms else ops.zeros(array.shape) for array in arrays}


def _upstream(loss: Value) -> dict[Value, None]:
    """The values that the loss's gradient can reach, in an order that depends only on the graph."""
    reached, waiting = dict[Value, None](), [loss]
    while waiting:
        if (value := waiting.pop()) not in reached and value.dtype.kind in "fc":
            reached[value] = None
            waiting += value.node.op.sources(value.node)
    return reached
