"""What the configs of all of transformers' models say: the activation, and what the last layer means."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from veles_lite.models.pretrained.config import Config
from veles_lite.models.pretrained.folder import Folder
from veles_lite.units.layers.fully_connected import FullyConnected
from veles_lite.units.layers.layer import Layer
from veles_lite.units.losses.cross_entropy import SoftmaxCrossEntropy
from veles_lite.units.losses.elementwise import BinaryCrossEntropy, MeanSquaredError
from veles_lite.units.losses.loss import Loss

ACTIVATIONS: dict[str, Literal["gelu", "gelu_tanh", "relu"]] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
}
_LOSSES: dict[str, type[Loss]] = {
    "single_label_classification": SoftmaxCrossEntropy,
    "multi_label_classification": BinaryCrossEntropy,
    "regression": MeanSquaredError,
}


@dataclass(frozen=True)
class Head:
    kind: str
    """How the name of transformers' class ends, or "" for a model that gives embeddings."""
    loss: type[Loss]
    names: dict[str, str]

    @classmethod
    def of(cls, config: Config, headless: Sequence[str], *kinds: str) -> Head:
        name = str(next(iter(config.take("architectures", list[str]())), "Model"))
        if not name.endswith((*kinds, *headless)) or (name.endswith("HeadModel") and not name.endswith(kinds)):
            config.refuse("architectures", f"Its name can end in {', '.join([*headless, *kinds])}.")
        loss = config.choose("problem_type", _LOSSES, "single_label_classification")
        return cls(next(filter(name.endswith, kinds), ""), loss, config.take("id2label", dict[str, str]()))

    def loss_and_classes(self, folder: Folder, last: Layer) -> tuple[Loss, tuple[str, ...] | None]:
        """The loss, whose `predict` applies, and the classes. A single score stays as it is."""
        if not (self.kind and isinstance(last, FullyConnected)) or self.loss is MeanSquaredError:
            return MeanSquaredError(), None
        if last.outputs == 1 and self.loss is SoftmaxCrossEntropy:
            return MeanSquaredError(), None
        return self.loss(), folder.classes(self.names, last)


def require_an_encoder(config: Config) -> None:
    config.require(is_decoder=False, is_encoder_decoder=False, add_cross_attention=False, pruned_heads={})
