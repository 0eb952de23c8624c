"""A restricted Boltzmann machine of binary units, and its training by contrastive divergence (Hinton, 2002)."""

import numpy as np

from veles_lite import ops, settings
from veles_lite.array import Array
from veles_lite.errors import blame
from veles_lite.flow.gates import Bool
from veles_lite.flow.ops_unit import OpsUnit
from veles_lite.flow.precision import floats_of
from veles_lite.ops import Value
from veles_lite.units.batches.tensor import Tensor
from veles_lite.units.layers.holdings import normal
from veles_lite.units.layers.layer import Layer


class RestrictedBoltzmann(Layer):
    """The probability of each of its `hidden` units, given visible values from 0 to 1.

    `weights` is (visible, hidden). It flattens its input.

    Examples:
        >>> RestrictedBoltzmann(hidden=16)(np.ones((2, 8, 8, 1))).shape
        (2, 16)
    """

    MAPPING = ("restricted_boltzmann",)
    NAME = "rbm"
    STATE = TRAINED = ("weights", "hidden_bias", "visible_bias")

    weights: Tensor
    hidden_bias: Tensor
    visible_bias: Tensor

    def __init__(self, hidden: int, *, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.hidden = settings.integer("hidden", hidden)

    def forward(self, x: Value) -> Value:
        visible = x.reshape(x.shape[0], -1)
        self.parameter("visible_bias", visible.shape[1], init=0)
        weights = self.parameter("weights", (visible.shape[1], self.hidden), init=normal(0.01))
        return ops.sigmoid(visible @ weights + self.parameter("hidden_bias", self.hidden, init=0))


class GibbsStep(OpsUnit):
    """Each firing draws the hidden units and then the visible ones. Link it in a loop that `done` gates.

    Args:
        rbm: The machine, from which it links its weights, and its output as `start`.
        steps: After so many firings `done` is true, and the next one begins at `start` again.

    `visible` holds the drawn values, and `hidden` the probabilities that follow from them.

    Examples:
        >>> rbm, chain, again = RestrictedBoltzmann(16), Repeater(), Unit()
        >>> gibbs = GibbsStep(rbm, steps=3).link_from(chain.link_from(rbm, again))
        >>> again.link_from(gibbs).gate_block = gibbs.done
    """

    MAPPING = ("gibbs_step",)
    TRANSIENT = ("hidden",)  # each batch starts a chain of its own
    STATE = ("taken",)
    UNIT_ARGUMENTS = ("rbm",)

    start: Array

    def __init__(
        self,
        rbm: RestrictedBoltzmann | None = None,
        steps: int = 1,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.steps = settings.integer("steps", steps)
        self.visible, self.hidden, self.done = Array(), Array(), Bool()
        # The host counts too, so that the gate needn't wait for the device.
        self.taken, self.firings = Array.zeros([1], np.int32), 0
        if rbm is not None:
            self.link_attrs(rbm, ("start", "output"), "weights", "hidden_bias", "visible_bias")

    def prepare(self) -> None:
        self.hidden.allocate(self.start.shape, floats_of(self))
        super().prepare()

    def run(self) -> None:
        super().run()
        self.firings += 1
        self.done.set(self.firings % self.steps == 0)

    def forward(
        self, start: Value, hidden: Value, weights: Value, hidden_bias: Value, visible_bias: Value, taken: Value
    ) -> dict[str, Value]:
        visible = _drawn(ops.sigmoid(_drawn(ops.where(taken == 0, start, hidden)) @ weights.T + visible_bias))
        hidden = ops.sigmoid(visible @ weights + hidden_bias)
        return {"visible": visible, "hidden": hidden, "taken": (taken + 1) % self.steps}


class ContrastiveDivergence(OpsUnit):
    """Writes the gradients of the machine's parameters, for any optimizer to follow.

    They are the statistics at the end of the `chain`, less those of the batch.

    Examples:
        >>> rbm = RestrictedBoltzmann(16)
        >>> gibbs = GibbsStep(rbm)
        >>> ContrastiveDivergence(rbm, gibbs).link_from(gibbs).gate_block = ~gibbs.done
    """

    MAPPING = ("contrastive_divergence",)
    UNIT_ARGUMENTS = ("rbm", "chain")

    def __init__(
        self,
        rbm: RestrictedBoltzmann | None = None,
        chain: GibbsStep | None = None,
        *,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        if rbm is not None:
            self.link_attrs(rbm, "input", ("start", "output"))
            vars(self).update({f"{name}_gradient": getattr(rbm, name).gradient for name in rbm.TRAINED})
        if chain is not None:
            self.link_attrs(chain, "visible", "hidden")

    def forward(self, input: Value, start: Value, visible: Value, hidden: Value) -> dict[str, Value]:
        data, count = input.reshape(len(input), -1), len(input)
        return {
            "weights_gradient": (visible.T @ hidden - data.T @ start) / count,
            "hidden_bias_gradient": ops.sum(hidden - start, axis=0) / count,
            "visible_bias_gradient": ops.sum(visible - data, axis=0) / count,
        }


def _drawn(chances: Value) -> Value:
    return ops.astype(ops.uniform(chances.shape) < chances, ops.float32)
