"""A loss for each of several outputs."""

from collections.abc import Mapping
from typing import Any

from veles_lite import settings
from veles_lite.data.parts import as_parts, keys_text
from veles_lite.errors import BadFormatError, GraphError, blame, suggest
from veles_lite.flow.unit import wiring
from veles_lite.units.batches.tensor import owner_of, parts_of
from veles_lite.units.losses.loss import Loss


class Losses(Loss):
    """The sum of each output's loss, times its weight. Outputs and targets are matched by key.

    A target that is no dict serves every loss. An output without a loss is only predicted.
    """

    MAPPING = ("losses",)

    def __init__(
        self, losses: Mapping[str, Loss], loss_weights: Mapping[str, float] | None = None, *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.losses, given = as_parts(dict(losses)), dict(loss_weights or {})
        for key, loss in self.losses.items():
            if not isinstance(loss, Loss) or isinstance(loss, Losses):
                raise GraphError(f"the loss for {key!r} must be a Loss, such as MeanSquaredError(), not {loss!r}.")
            if wiring(loss).sources or sum(other is loss for other in self.losses.values()) > 1:
                raise GraphError(f"the loss for {key!r} is used elsewhere too. Make a new one.")
            loss.name = key.replace("/", " ")
        for key in given.keys() - self.losses.keys():
            raise BadFormatError(f"loss_weights has {key!r}, but loss has no such key.{suggest(key, self.losses)}")
        self.loss_weights = {key: settings.number(f"the weight of {key!r}", given.get(key, 1)) for key in self.losses}

    def heads(self) -> dict[str, tuple[Loss, float]]:
        return {key: (loss, self.loss_weights[key]) for key, loss in self.losses.items()}

    def fresh(self) -> Loss:
        return Losses({key: loss.fresh() for key, loss in self.losses.items()}, self.loss_weights)

    def predict(self, output: Any, /) -> Any:
        return {key: self.losses[key].predict(part) if key in self.losses else part for key, part in output.items()}

    def check_input(self) -> None:
        outputs, targets = parts_of(self.input), parts_of(self.target)
        for key, loss in self.losses.items():
            for what, parts in (("the network's output", outputs), ("the target", targets)):
                if key not in parts and not (parts is targets and "" in parts):
                    raise BadFormatError(f"there is a loss for {key!r}, but {what} is {keys_text(parts)}.")
            loss.input, loss.target = outputs[key], targets.get(key, self.target)
            with blame(f"{self}, for {key!r}"):
                loss.check_input()
        reconstructs = self.target is getattr(owner_of(self.target), "output", None)
        for key in () if reconstructs else targets.keys() - {"", *self.losses}:
            raise BadFormatError(f"there is a target {key!r}, but no loss for it. Add one, or leave the target out.")
