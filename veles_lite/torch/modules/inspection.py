"""Running a module in PyTorch, to find what it does that no graph would hold."""

from __future__ import annotations

import pickle
import random
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from veles_lite.errors import BadFormatError
from veles_lite.torch.modules.calls import Call, numbered
from veles_lite.torch.modules.state import assigning_in_place, attributes, keeping_attributes, value_restorer
from veles_lite.trees import leaves_of


def refuse_backward_hooks(module: torch.nn.Module) -> None:
    for name, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:
            raise BadFormatError(f"the backward hook of {name or 'the module'} would never run. Remove it.")
    for name, weights in module.named_parameters():
        if weights._backward_hooks:
            raise BadFormatError(f"the hook on the gradient of its {name} would never run. Remove it.")


def require_a_graph_to_suffice(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """In its present mode. The module and PyTorch's random numbers stay as they are."""
    runs = _Runs(call)
    with keeping_attributes(call.module):
        results, changed = runs.changes(inputs)
        if changed:  # the first run may fill caches
            results = _without_python_state(runs, inputs)
        _require_the_same_again(runs, inputs, results)
        if not changed:
            return
        others = _other_values(inputs)
        later = runs.results(others)
    with keeping_attributes(call.module):
        first = runs.results(others)
    # A graph repeats the first call. That is right for a cache, but not for a start from the first batch.
    if not _are_alike(first, later):
        raise BadFormatError(
            f"its first call sets {changed[0]}, and so differs from later ones. Call it once on real data first."
        )


class _Runs:
    """Of what a run changes, only Python's part lasts."""

    def __init__(self, call: Call) -> None:
        self.module, self._call, self._restore = call.module, call, value_restorer(call.module)

    def results(self, inputs: Sequence[torch.Tensor], watcher: TorchFunctionMode | None = None) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), ExitStack() as stack:
            stack.callback(self._restore)
            arguments, keywords = self._call.arguments(
                [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
            )
            with assigning_in_place(self.module), watcher or nullcontext():
                numbered(self.module(*arguments, **keywords), results)
            return [y.detach().clone() for y in results]

    def changes(self, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], list[str]]:
        """The results, and the attributes that the run has changed."""
        before = attributes(self.module)
        results = self.results(inputs)
        after = attributes(self.module)
        return results, [name for name, new in after.items() if _contents(new) != _contents(before.get(name, []))]


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[torch.Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors.update(_tensors(leaves_of((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _without_python_state(runs: _Runs, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A run's results. A tensor that is only kept to be looked at, such as attention's weights, is no state."""
    before = attributes(runs.module)
    results = runs.results(inputs, reads := _Reads())
    for name, new in attributes(runs.module).items():
        old = before.get(name, [])
        is_carried = _tensors(old) != _tensors(new) and not reads.tensors.isdisjoint(_tensors(old))
        if is_carried or _numbers(old) != _numbers(new):
            raise BadFormatError(
                f"its forward changes {name} at each call, but Python's part of it would run only once. "
                "Keep that in a buffer of a fixed shape, with register_buffer."
            )
    return results


def _require_the_same_again(runs: _Runs, inputs: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    generators = _generators()
    again = _without_python_state(runs, inputs)
    if _generators() != generators:
        raise BadFormatError("its forward would draw Python's or numpy's random numbers only once. Use torch.rand.")
    if not _are_alike(results, again):
        raise BadFormatError(
            "its results change from call to call through some Python object, which a graph would read only once. "
            "Keep that state in a buffer, with register_buffer."
        )


def _other_values(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    noise = torch.Generator().manual_seed(0)
    return [(x + torch.rand(x.shape, generator=noise)) / 2 if x.is_floating_point() else x for x in inputs]


def _are_alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    if [y.shape for y in first] != [y.shape for y in second]:
        return False
    return all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in zip(first, second, strict=True))


def _contents(items: Sequence[Any]) -> tuple[set[torch.Tensor], list[str]]:
    return _tensors(items), _numbers(items)


def _tensors(items: Sequence[Any]) -> set[torch.Tensor]:
    return {item for item in items if isinstance(item, torch.Tensor)}


def _numbers(items: Sequence[Any]) -> list[str]:
    return [repr(item) for item in items if isinstance(item, int | float | np.number)]


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])
