"""The figure by which a run chooses its best epoch."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from veles_lite import settings
from veles_lite.errors import BadFormatError, suggest
from veles_lite.units.losses.loss import Loss
from veles_lite.units.training.history import Epoch
from veles_lite.units.training.metrics import Metric

LAST_EPOCH = "epoch"
"""To monitor this is to keep the last epoch."""


@dataclass(frozen=True)
class Monitor:
    key: str
    maximize: bool

    @classmethod
    def chosen(cls, key: str | None, mode: str | None, loss: Loss, metrics: dict[str, Metric]) -> Self:
        key = key or ("validation_accuracy" if loss.HAS_ACCURACY else "validation_loss")
        own = key.removeprefix("validation_")
        if mode is None and callable(metrics.get(own)):
            raise BadFormatError(f'is more of {own} better, or less? Give monitor_mode="max" or "min".')
        if key == "validation_accuracy" and not loss.HAS_ACCURACY and own not in metrics:
            raise BadFormatError(f"{type(loss).__name__} has no accuracy to monitor. Use 'validation_loss'.")
        default = "min" if key.endswith("_loss") else "max"
        monitor = cls(key, settings.choice("monitor_mode", mode or default, ("max", "min")) == "max")
        if not key.endswith("_loss"):  # layers name their losses only when they are traced
            monitor.require_among(metric_names(loss, metrics))
        return monitor

    def require_among(self, names: Collection[str]) -> None:
        keys = [f"validation_{name}" for name in names]
        if self.key not in (*keys, LAST_EPOCH):
            raise BadFormatError(
                f"monitor is {' or '.join(map(repr, keys))}, not {self.key!r}.{suggest(f'validation_{self.key}', keys)}"
            )

    def cost_of(self, epoch: Epoch) -> float:
        """Less is better. For an accuracy, it is the error rate."""
        value: float | None = epoch.get(self.key)
        return float("inf") if value is None else 1 - value if self.maximize else value


def metric_names(loss: Loss, metrics: Collection[str], added: Collection[str] = ()) -> list[str]:
    heads = loss.heads().items()
    accuracies = (f"{key}_accuracy" if key else "accuracy" for key, (head, _) in heads if head.HAS_ACCURACY)
    return [*dict.fromkeys(["loss", *(f"{name}_loss" for name in added), *accuracies, *metrics])]
