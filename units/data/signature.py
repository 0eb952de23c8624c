"""What a trained network takes and gives."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from veles_lite.array import Shape
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.data.dataset import Dataset
from veles_lite.units.data.preprocessing import Preprocessing, Scaling


@dataclass(frozen=True)
class Signature:
    sample: Shape
    ragged: bool = False
    """Whether the samples are sequences of unequal length."""
    reconstructs: bool = False
    classes: tuple[str, ...] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)

    @classmethod
    def of(cls, data: Dataset) -> Signature:
        x, y = data.train
        return cls(x.shape[1:], isinstance(x, Sequences), y is None, data.classes, data.preprocessing)

    @property
    def output_scaling(self) -> Scaling | None:
        return self.preprocessing.inputs if self.reconstructs else self.preprocessing.targets

    def class_names(self, count: int) -> list[str]:
        """Classes without a name go by their number."""
        return [*(self.classes or ()), *map(str, range(len(self.classes or ()), count))][:count]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Signature:
        classes = None if fields["classes"] is None else tuple(map(str, fields["classes"]))
        preprocessing = Preprocessing.from_json(fields["preprocessing"])
        return cls(tuple(fields["sample"]), fields["ragged"], fields["reconstructs"], classes, preprocessing)
