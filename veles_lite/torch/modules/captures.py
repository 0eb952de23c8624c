"""What is kept of a PyTorch module, apart from its weights, and its form in a snapshot."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from veles_lite.array import Shape
from veles_lite.torch.modules.sizes import Expression, as_text, evaluated
from veles_lite.torch.replay import Graph, Ref, Step


@dataclass(frozen=True)
class Variant:
    """The module's forward in one mode, for the shapes that meet its conditions."""

    graph: Graph
    """It takes the `reads` and then the inputs. It gives the new values of the `writes`, and then the results."""
    reads: Sequence[str]
    writes: Sequence[str]
    results: Any
    """Tuples and dicts as the module returned them, with the number of each result."""
    conditions: Sequence[Expression]
    """They name a size like `x.shape[0]`."""

    def unmet(self, shapes: Mapping[str, Shape]) -> str | None:
        """The first condition that these shapes fail."""
        sizes = {size_name(name, axis): size for name, shape in shapes.items() for axis, size in enumerate(shape)}
        return next((as_text(own) for own in self.conditions if not evaluated(own, sizes)), None)


@dataclass(frozen=True)
class Example:
    shape: Sequence[int]
    dtype: str


@dataclass(frozen=True)
class Capture:
    inputs: Mapping[str, Example]
    """By the names of forward's parameters."""
    training: Sequence[Variant]
    evaluation: Sequence[Variant]
    state_dict: Mapping[str, str]
    """For each key of the module's, the name of its array. Tied weights have one."""
    running: Sequence[str]
    """The buffers of floats that training updates."""
    has_doubles: bool


_KINDS = {kind.__name__: kind for kind in (Capture, Example, Variant, Graph, Step, Ref)}


def size_name(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


def to_bytes(capture: Capture) -> bytes:
    return json.dumps(_tagged(capture), separators=(",", ":")).encode()


def from_bytes(text: bytes) -> Capture:
    capture = json.loads(text, object_hook=_untagged)
    if not isinstance(capture, Capture):
        raise TypeError("it is no captured module")
    return capture


def _tagged(item: Any) -> Any:
    """Each JSON object has one key, which says what it stands for."""
    if is_dataclass(item):
        return {type(item).__name__: [_tagged(field) for field in vars(item).values()]}
    if isinstance(item, Mapping):
        return {"dict": [[key, _tagged(part)] for key, part in item.items()]}
    if isinstance(item, np.ndarray):
        return {"array": [item.dtype.name, item.shape, _tagged(item.ravel().tolist())]}
    if isinstance(item, complex):
        return {"complex": [item.real, item.imag]}
    return [*map(_tagged, item)] if isinstance(item, list | tuple) else item


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    if kind == "dict":
        return dict(content)
    if kind == "array":
        dtype, shape, numbers = content
        return np.array(numbers).astype(_number_type(dtype)).reshape(shape)
    return complex(*content) if kind == "complex" else _KINDS[kind](*content)


def _number_type(name: str) -> np.dtype[Any]:
    if (dtype := np.dtype(name)).kind not in "biufc":
        raise TypeError(f"{name!r} is no type of numbers")
    return dtype
