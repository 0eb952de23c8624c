"""A run's figures, epoch by epoch."""

import math
from typing import Any, TypeAlias

from veles_lite.errors import extra

Epoch: TypeAlias = dict[str, Any]
"""`epoch`, `train_loss`, `train_seconds`, `validation_loss`, `validation_accuracy`, other losses, and metrics."""


class History(list[Epoch]):
    def curves(self) -> dict[str, dict[str, list[float]]]:
        """For each figure that every epoch has, its values in training and in validation."""
        found: dict[str, dict[str, list[float]]] = {}
        for key in self[0] if self else ():
            split, _, name = key.partition("_")
            if name not in ("", "seconds") and None not in (values := [epoch.get(key) for epoch in self]):
                found.setdefault(name, {})[split] = values  # type: ignore[assignment]
        return found

    def plot(self) -> Any:
        """A matplotlib figure, with a chart for each loss and metric."""
        curves = self.curves()
        figure = extra("matplotlib.pyplot", "plot").figure(layout="constrained")
        columns = min(3, len(curves)) or 1
        rows = math.ceil(len(curves) / columns) or 1
        figure.set_size_inches(4 * columns, 3 * rows)
        for place, (name, splits) in enumerate(curves.items(), start=1):
            chart = figure.add_subplot(rows, columns, place, xlabel="epoch")
            chart.set_title(name, parse_math=False)
            for split, values in splits.items():
                colour = "C0" if split == "train" else "C1"
                chart.plot([epoch["epoch"] for epoch in self], values, ".-", color=colour, label=split)
            chart.xaxis.get_major_locator().set_params(integer=True)
            chart.legend()
        return figure
