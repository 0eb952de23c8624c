"""The ways to put layers together. Wherever they take a layer, they also take a list of layers, or each other."""

from typing import Any, Literal

from veles_lite.errors import GraphError
from veles_lite.units.layers.joins import ConcatJoin, Join, MergeJoin
from veles_lite.units.networks.composite import Composite
from veles_lite.units.networks.network import LayerLike, Network


class Sequential(Composite):
    """Layers one after another.

    Examples:
        >>> Sequential(FullyConnected(8), Relu(), FullyConnected(3))(np.ones((2, 5))).shape
        (2, 3)
    """

    MAPPING = ("sequential",)
    UNIT_ARGUMENTS = ("layers",)

    def __init__(self, *layers: LayerLike, name: str | None = None) -> None:
        network = Network()
        network.add(layers, None, "Sequential's layers")
        super().__init__(network, name=name)


class Concat(Composite):
    """Gives each branch the input, and puts their outputs side by side along the last axis.

    A branch is a layer or a list of them. An empty list passes the input on.

    Examples:
        >>> Concat([], FullyConnected(3))(np.ones((2, 5))).shape
        (2, 8)
    """

    MAPPING = ("concat",)
    UNIT_ARGUMENTS = ("branches",)

    def __init__(self, *branches: LayerLike, name: str | None = None) -> None:
        super().__init__(_joined(self, branches, ConcatJoin), name=name)


class Merge(Composite):
    """Gives each branch the input, and takes the sum or the product of their outputs.

    `mode` is "sum" or "product". All branches must end in the same shape.

    Examples:
        >>> Merge([], Relu(), mode="product")(np.array([[-2.0, 3]])).tolist()
        [[-0.0, 9.0]]
    """

    MAPPING = ("merge",)
    UNIT_ARGUMENTS = ("branches",)

    def __init__(self, *branches: LayerLike, mode: Literal["sum", "product"] = "sum", name: str | None = None) -> None:
        super().__init__(_joined(self, branches, MergeJoin, mode=mode), name=name)


class Residual(Composite):
    """The layers' output plus their input, which goes through `shortcut` if its shape has to change.

    Examples:
        >>> Residual(Conv(8, padding=1), shortcut=Conv(8, 1))(np.ones((2, 6, 6, 3))).shape
        (2, 6, 6, 8)
    """

    MAPPING = ("residual",)
    UNIT_ARGUMENTS = ("layers", "shortcut")

    def __init__(self, *layers: LayerLike, shortcut: "LayerLike | None" = None, name: str | None = None) -> None:
        if not layers:
            raise GraphError("Residual needs at least one layer.")
        branches = layers, () if shortcut is None else shortcut
        super().__init__(_joined(self, branches, MergeJoin), name=name)


def _joined(block: Composite, branches: tuple[LayerLike, ...], join: type[Join], **settings: Any) -> Network:
    kind, network = type(block).__name__, Network()
    if len(branches) < 2:
        raise GraphError(f"{kind} needs at least two branches, each an argument of its own: {kind}(first, second).")
    ends = [network.add(branch, None, f"{kind}'s branch {number}") for number, branch in enumerate(branches, start=1)]
    network.join(join(len(ends), **settings), ends)
    return network
