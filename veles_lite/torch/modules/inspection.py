"""Running a module in PyTorch, to find what it does that no graph would hold."""

from __future__ import annotations

import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from veles_lite.errors import BadFormatError
from veles_lite.torch.modules.calls import Call, numbered
from veles_lite.torch.modules.detaching import GET_DATA, is_in_place
from veles_lite.torch.modules.state import assigning_in_place, attributes, keeping_attributes, keeping_values

_REQUIRES_GRAD: Any = torch.Tensor.requires_grad
_SWITCHES = torch.Tensor.requires_grad_, _REQUIRES_GRAD.__set__
_PLAINLY = (
    "Write it in plain operators, as x + (y - x).detach() for y with the gradient of x, or use "
    'torch.compile(module, backend="veles").'
)


def require_a_graph_to_suffice(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """In its present mode. The module and PyTorch's random numbers stay as they are."""
    module = call.module
    with keeping_attributes(module):
        if module.training:
            _refuse_stated_gradients(module, _run(call, inputs, _UnseenWrites()))
        else:
            _run(call, inputs)
        _refuse_python_state(call, inputs)  # after a first run, which may fill caches
    _refuse_a_special_first_call(call, inputs)


def _run(call: Call, inputs: Sequence[torch.Tensor], watcher: TorchFunctionMode | None = None) -> list[torch.Tensor]:
    """Copies of its results. Of what it changes, only Python's part lasts."""
    results: list[torch.Tensor] = []
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), keeping_values(call.module):
        arguments, keywords = call.arguments([x.clone().requires_grad_(x.is_floating_point()) for x in inputs])
        with assigning_in_place(call.module), watcher or nullcontext():
            numbered(call.module(*arguments, **keywords), results)
        return [y.clone() for y in results]


class _UnseenWrites(TorchFunctionMode):
    """Refuses to change a tensor behind autograd's back. A graph would differentiate the change."""

    def __init__(self) -> None:
        super().__init__()
        self._detached: set[torch.UntypedStorage] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            raise BadFormatError(f"its forward puts a hook on a gradient, which would never run. {_PLAINLY}")
        if func is torch.autograd.grad:
            raise BadFormatError(
                "its forward takes a gradient. Leave that out, and put veles_lite.grad around the layer."
            )
        if func is torch.Tensor.detach_ and args[0].requires_grad:
            raise BadFormatError("its forward calls x.detach_(), which a graph would lose. Write x = x.detach().")
        if func in _SWITCHES and isinstance(args[0], torch.nn.Parameter):
            raise BadFormatError("its forward sets a parameter's requires_grad. Set it beforehand, or use detach().")
        out = (kwargs or {}).get("out")
        x = args[0] if args and out is None else out
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            if func in (GET_DATA, torch.Tensor.detach) and x.requires_grad:
                self._detached.add(x.untyped_storage())
            elif (x is out or is_in_place(func, kwargs)) and self._is_unseen(x, func):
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
    for name, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:  # noqa: SLF001
            raise BadFormatError(f"the backward hook of {name or 'the module'} would never run. Remove it.")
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


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: set[torch.Tensor] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.tensors.update(_tensors(pytree.tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _refuse_python_state(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """A tensor that is only kept to be looked at, such as attention's weights, is no state."""
    before, generators = attributes(call.module), _generators()
    results = _run(call, inputs, reads := _Reads())
    for name, new in attributes(call.module).items():
        old = before.get(name, [])
        is_carried = _tensors(old) != _tensors(new) and not reads.tensors.isdisjoint(_tensors(old))
        if is_carried or _numbers(old) != _numbers(new):
            raise BadFormatError(
                f"its forward changes {name} at each call, but Python's part of it would run only once. "
                "Keep that in a buffer of a fixed shape, with register_buffer."
            )
    if _generators() != generators:
        raise BadFormatError("its forward would draw Python's or numpy's random numbers only once. Use torch.rand.")
    if not _are_alike(results, _run(call, inputs)):
        raise BadFormatError(
            "its results change from call to call through some Python object, which a graph would read only once. "
            "Keep that state in a buffer, with register_buffer."
        )


def _refuse_a_special_first_call(call: Call, inputs: Sequence[torch.Tensor]) -> None:
    """A graph repeats the first call. That is right for a cache, but not for a start from the first batch."""
    noise = torch.Generator().manual_seed(0)
    others = [(x + torch.rand(x.shape, generator=noise)) / 2 if x.is_floating_point() else x for x in inputs]
    with keeping_attributes(call.module):
        before = attributes(call.module)
        _run(call, inputs)
        changed = [
            name
            for name, new in attributes(call.module).items()
            if _tensors(new) != _tensors(old := before.get(name, [])) or _numbers(new) != _numbers(old)
        ]
        if not changed:
            return
        second = _run(call, others)
    with keeping_attributes(call.module):
        first = _run(call, others)
    if not _are_alike(first, second):
        raise BadFormatError(
            f"its first call sets {changed[0]}, and so differs from later ones. Call it once on real data first."
        )


def _are_alike(first: Sequence[torch.Tensor], second: Sequence[torch.Tensor]) -> bool:
    if [y.shape for y in first] != [y.shape for y in second]:
        return False
    return all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in zip(first, second, strict=True))


def _tensors(items: Sequence[Any]) -> set[torch.Tensor]:
    return {item for item in items if isinstance(item, torch.Tensor)}


def _numbers(items: Sequence[Any]) -> list[str]:
    return [repr(item) for item in items if isinstance(item, int | float | np.number)]


def _generators() -> bytes:
    return pickle.dumps([random.getstate(), np.random.get_state()])
