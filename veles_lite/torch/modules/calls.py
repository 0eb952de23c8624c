"""A module with its example, as a function from tensors to tensors."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from veles_lite.array import Array
from veles_lite.errors import BadFormatError
from veles_lite.torch.graphs import NUMPY_TYPES


class Call:
    """The example's tensors are the `inputs`, by the names of forward's parameters. Its other arguments are fixed."""

    def __init__(self, module: torch.nn.Module, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        self.module, self._positional = module, _parameter_names(module.forward, len(arguments))
        given = {**dict(zip(self._positional, arguments, strict=True)), **keywords}
        self._given = pytree.tree_map(_as_tensor, given)
        self.inputs: dict[str, torch.Tensor] = {}
        for name, argument in self._given.items():
            if isinstance(argument, torch.Tensor):
                require_its_type(argument, f"the example's {name}")
                self.inputs[name] = argument
            elif pytree.tree_any_only(torch.Tensor, lambda _: True, argument):
                raise BadFormatError(
                    f"the example's {name} holds tensors in a {type(argument).__name__}. Give each as an argument "
                    "or a keyword of its own, if need be through a module around yours."
                )
        if not self.inputs:
            raise BadFormatError("it needs an example of the module's input, as in from_torch(module, x).")

    def arguments(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """With copies of these in the place of the inputs, since a forward may change them in place."""
        given = self._given | {name: x.clone() for name, x in zip(self.inputs, tensors, strict=True)}
        return tuple(given.pop(name) for name in self._positional), given

    @property
    def batch(self) -> int | None:
        """The size of the first input's first axis."""
        first = next(iter(self.inputs.values()))
        return len(first) if first.ndim else None

    def has_the_batch(self, x: torch.Tensor) -> bool:
        return x.ndim > 0 and len(x) == self.batch

    def with_batch(self, size: int) -> list[torch.Tensor]:
        """The inputs, with their samples repeated or cut to this many."""
        return [x[torch.arange(size) % len(x)] if self.has_the_batch(x) else x for x in self.inputs.values()]

    def singles(
        self, inputs: Sequence[torch.Tensor], is_free: Callable[[str, int], bool]
    ) -> Iterator[list[torch.Tensor]]:
        """These inputs for one sample, for one step of each axis that may be a time, and for both."""
        batch = [(number, 0) for number, x in enumerate(self.inputs.values()) if self.has_the_batch(x)]
        times = defaultdict(list)
        for number, (name, x) in enumerate(zip(self.inputs, inputs, strict=True)):
            for axis in range(1, x.ndim):
                if x.ndim < 4 and is_free(name, axis):
                    times[x.shape[axis]].append((number, axis))
        for axes in batch, *times.values(), *(batch + own for own in times.values()):
            smaller = [*inputs]
            for number, axis in axes:
                smaller[number] = smaller[number].narrow(axis, 0, 1)
            yield smaller


def numbered(result: Any, flat: list[torch.Tensor]) -> Any:
    """The result with a number for each tensor, which goes to `flat`. Other entries of a dict, such as caches, go."""
    if isinstance(result, torch.Tensor):
        flat.append(result)
        return len(flat) - 1
    if isinstance(result, list | tuple):
        return [numbered(part, flat) for part in result]
    if isinstance(result, Mapping):
        parts = {str(key): numbered(part, flat) for key, part in result.items()}
        return {key: part for key, part in parts.items() if part is not None}
    return None


def require_its_type(tensor: torch.Tensor, what: str) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise BadFormatError(f"{what} has no shape yet. Call the module once first.")
    if tensor.is_meta:
        raise BadFormatError(f"{what} is on the meta device, so it has no values.")
    if tensor.layout != torch.strided:
        raise BadFormatError(f"{what} is sparse, which a layer can't hold. Convert it with .to_dense().")
    if tensor.dtype not in NUMPY_TYPES:
        advice = " Convert it with .float(), and choose a lower precision here." if tensor.is_floating_point() else ""
        raise BadFormatError(f"{what} has the type {tensor.dtype}, which a layer can't hold.{advice}")


def _parameter_names(forward: Callable[..., Any], count: int) -> list[str]:
    parameters = inspect.signature(forward).parameters.values()
    names = [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    return [names[place] if place < len(names) else f"input{place + 1}" for place in range(count)]


def _as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, Array | np.ndarray):
        return torch.from_numpy(np.array(leaf, order="C"))
    return leaf.detach().contiguous() if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided else leaf
