"""Running a module in PyTorch, to find what it does that no graph would hold."""

from __future__ import annotations

import pickle
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from veles_lite.errors import BadFormatError
from veles_lite.torch.modules.calls import Call
from veles_lite.torch.modules.detaching import GET_DATA, is_in_place

_PLAINLY = (
    "Write it in plain operators, as x + (y - x).detach() for y with the gradient of x, or use "
    'torch.compile(module, backend="veles").'
)


def require_a_graph_to_suffice(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """The module's buffers and PyTorch's random numbers stay as they are."""

    def run() -> object:
        buffers = {name: buffer.clone() for name, buffer in call.module.named_buffers()}
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in inputs]
        return torch.func.functional_call(call.module, buffers, *call.arguments(given))

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        with _UnseenWrites():
            results = run()
        _refuse_stated_gradients(call.module, results)
        _refuse_python_state(call.module, run)  # after a first run, which may fill caches


class _UnseenWrites(TorchFunctionMode):
    """Refuses to change a tensor behind autograd's back. A graph would differentiate the change."""

    def __init__(self) -> None:
        super().__init__()
        self._detached: set[torch.UntypedStorage] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(x := args[0], torch.Tensor):
            if func in (GET_DATA, torch.Tensor.detach) and x.requires_grad:
                self._detached.add(x.untyped_storage())
            elif is_in_place(func) and self._is_unseen(x, func):
                raise BadFormatError(
                    f"its forward changes a tensor that has a gradient through .data or under no_grad. {_PLAINLY}"
                )
        return func(*args, **(kwargs or {}))

    def _is_unseen(self, x: torch.Tensor, func: Any) -> bool:
        if x.requires_grad:
            return func.__name__ == "__set__" or not torch.is_grad_enabled()
        return x.untyped_storage() in self._detached


def _refuse_stated_gradients(module: torch.nn.Module, results: object) -> None:
    """An exported graph has a Function's forward alone, whose own gradient would be another."""
    for step in _backward_steps(results):
        if isinstance(step, BackwardCFunction):
            name = type(step).__name__.removesuffix("Backward")
            raise BadFormatError(f"it uses {name}, an autograd Function, whose backward would be lost. {_PLAINLY}")
    for name, weights in module.named_parameters():
        if weights._backward_hooks:  # noqa: SLF001
            raise BadFormatError(f"the hook on the gradient of its {name} would never run. Remove it.")


def _backward_steps(results: object) -> Iterator[object]:
    waiting = [y.grad_fn for y in pytree.tree_leaves(results) if isinstance(y, torch.Tensor)]
    seen = set()
    while waiting:
        if (step := waiting.pop()) is not None and step not in seen:
            seen.add(step)
            waiting += (earlier for earlier, _ in step.next_functions)
            yield step


def _refuse_python_state(module: torch.nn.Module, run: Callable[[], object]) -> None:
    numbers, generators = _numbers(module), _generators()
    run()
    if changed := [name for name, number in _numbers(module).items() if numbers.get(name) != number]:
        raise BadFormatError(
            f"its forward changes {changed[0]} at each call, but Python's part of it would run only once. "
            "Keep that number in a buffer."
        )
    if _generators() != generators:
        raise BadFormatError("its forward would draw Python's or numpy's random numbers only once. Use torch.rand.")


def _numbers(module: torch.nn.Module) -> dict[str, str]:
    return {
        f"{path}.{name}".lstrip("."): repr(item)
        for path, part in module.named_modules()
        for name, item in vars(part).items()
        if isinstance(item, int | float)
    }


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])
