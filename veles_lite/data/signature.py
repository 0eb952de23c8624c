"""What a trained network takes and gives."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from veles_lite import limits
from veles_lite.array import Shape
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.preprocessing import Preprocessing, Scaling
from veles_lite.errors import BadFormatError
from veles_lite.sequences import Sequences

if TYPE_CHECKING:
    from veles_lite.data.dataset import Dataset


@dataclass(frozen=True)
class Signature:
    sample: Shape
    ragged: bool = False
    """Whether the samples are sequences of unequal length."""
    reconstructs: bool = False
    classes: tuple[str, ...] | None = None
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    inputs: dict[str, Signature] | None = None
    """If it takes a dict, that of each entry. `sample` is then empty."""
    integer: bool = False
    """Whether the network gets this entry as integers."""
    sequence_targets: tuple[str, ...] = ()
    """The keys of the targets that came as `Sequences`, and so end where an input does."""
    target_inputs: dict[str, str] = field(default_factory=dict)
    """For those of them that go by another than the first input of unequal lengths, the key of that one."""

    def __post_init__(self) -> None:
        scaling, table = self.preprocessing.inputs, self.preprocessing.table
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in self.sample):
            raise ValueError(f"a sample can't be {self.sample}")
        limits.require_values(math.prod(self.sample), "one sample")
        limits.require_axis(self.sample[0] if self.ragged and self.sample else 0)
        if self.ragged not in (False, True) or self.reconstructs not in (False, True):
            raise ValueError("ragged and reconstructs must be true or false")
        if scaling and self.sample and len(scaling.mean) not in (1, self.sample[-1]):
            raise ValueError(f"{len(scaling.mean)} means don't fit samples of {self.sample}")
        if table and self.sample != (table.starts[-1],):
            raise ValueError(f"a table's {table.starts[-1]} features don't fit samples of {self.sample}")

    @classmethod
    def of(cls, data: Dataset) -> Signature:
        x, y = data.train
        common: dict[str, Any] = {"reconstructs": y is None, "classes": data.classes}
        common |= {"preprocessing": data.preprocessing, "sequence_targets": (*data.target_inputs,)}
        if isinstance(x, dict):
            parts = {
                key: cls(
                    v.shape[1:],
                    isinstance(v, Sequences),
                    integer=v.dtype == np.int32,
                    preprocessing=data.preprocessing_of(key),
                )
                for key, v in x.items()
            }
            first = next((key for key, part in parts.items() if part.ragged), next(iter(parts)))
            others = {target: key for target, key in data.target_inputs.items() if key != first}
            return cls((), False, inputs=parts, target_inputs=others, **common)
        return cls(x.shape[1:], isinstance(x, Sequences), **common)

    @property
    def parts(self) -> dict[str, Signature]:
        return self.inputs or {"": self}

    def input_of(self, target: str, x: Mapping[str, Any]) -> Any:
        """The part of x whose lengths a target has."""
        first = next((part for part in x.values() if isinstance(part, Sequences)), next(iter(x.values())))
        return x.get(self.target_inputs[target], first) if target in self.target_inputs else first

    def scaling_of(self, output: str) -> Scaling | None:
        """An output that reconstructs an entry of the input is scaled as that is."""
        if self.inputs:
            return self.inputs[output].preprocessing.inputs if self.reconstructs and output in self.inputs else None
        return None if output else self.output_scaling

    def unscaled(self, outputs: Any) -> Any:
        """Predictions or targets, in the data's own units."""
        parts = as_parts(outputs)
        for key, values in parts.items():
            if scaling := self.scaling_of(key):
                shape = self.parts[key].sample if self.reconstructs else values.shape[1:]
                is_an_image = len(shape) > 2 and values.shape[-1] == shape[-1] and values.ndim == 1 + len(shape)
                fits = values[0].size == np.prod(shape) and not is_an_image
                flat = values.reshape(len(values), *shape) if fits else values
                if len(scaling.mean) not in (1, flat.shape[-1]):
                    raise BadFormatError(
                        f"The {flat.shape[-1]} outputs don't fit the scaling of the {len(scaling.mean)} targets."
                    )
                parts[key] = scaling.undo(flat).astype(values.dtype)
        return from_parts(parts)

    @property
    def output_scaling(self) -> Scaling | None:
        return self.preprocessing.inputs if self.reconstructs else self.preprocessing.targets

    def class_names(self, count: int) -> list[str]:
        """Classes without a name go by their number. Those that share a name get their number added."""
        names = [*(self.classes or ()), *map(str, range(len(self.classes or ()), count))][:count]
        uses = Counter(names)
        return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    @limits.bounded(0)
    def from_json(cls, fields: dict[str, Any]) -> Signature:
        classes = None if fields["classes"] is None else tuple(map(str, fields["classes"]))
        preprocessing = Preprocessing.from_json(fields["preprocessing"])
        inputs = {key: cls.from_json(part) for key, part in (fields.get("inputs") or {}).items()}
        return cls(
            tuple(fields["sample"]),
            fields["ragged"],
            fields["reconstructs"],
            classes,
            preprocessing,
            inputs or None,
            bool(fields.get("integer")),
            tuple(map(str, fields.get("sequence_targets", ()))),
            {str(target): str(key) for target, key in dict(fields.get("target_inputs", {})).items()},
        )
