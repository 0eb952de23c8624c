"""From PyTorch code that runs on fake tensors to a functional graph of ATen's operators.

Autograd is switched off meanwhile, so `linear`, `lstm` and the like arrive whole. Writes become new values, and
`no_grad` becomes `detach`. PyTorch's own functionalization would take those operators apart, and lose where it held.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from veles_lite.torch.aliases import RESHAPES, FunctionalGraph, Held, View, aten, functional_form, memory_of
from veles_lite.torch.operators.table import UnsupportedError
from veles_lite.trees import leaves_of, map_leaves

without_autograd = torch._C._AutoDispatchBelowADInplaceOrView
_BATCH_NORMS = aten.batch_norm.default, aten.native_batch_norm.default


class Outcome(NamedTuple):
    result: Any
    is_a_view: bool
    """Whether it shares memory with an argument."""


def outcome_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
    result = function(*args, **kwargs)
    memories = {*map(memory_of, tensors_in((args, kwargs)))}
    return Outcome(result, not memories.isdisjoint(map(memory_of, tensors_in(result))))


class Recorder(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Its owner tells it of the inputs with `hold`. It raises an `UnsupportedError` for what it can't follow."""

    def __init__(self, functional: FunctionalGraph) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.functional, self.constants = functional, torch.nn.Module()
        self.held: dict[int, Held] = {}
        """By the id of each fake tensor."""
        self.just_made: set[Held] = set()
        """What the present call from Python has computed. The owner clears it."""
        self._aliases: list[torch.Tensor] = []
        """Keeps their ids taken."""

    def hold(self, tensor: Held) -> Held:
        self.held[id(tensor.example)] = tensor
        return tensor

    def find(self, tensor: torch.Tensor) -> Held:
        if id(tensor) not in self.held:
            raise UnsupportedError("a tensor that was made out of sight")
        return self.held[id(tensor)]

    def refuse_a_hidden_write(self, name: str) -> None:
        """An operator changes a tensor that has a gradient, and autograd wouldn't notice."""
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return func(*args, **kwargs or {}) if func.namespace == "prim" else self._recorded(func, args, kwargs or {})

    def _recorded(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if func is aten.lift_fresh.default:
            known: Any = args[0].constant if isinstance(args[0], FakeTensor) else args[0]
            return self._constant(known)
        if func in _BATCH_NORMS and args[5] and args[3] is not None:
            return self._batch_norm(func, args)
        if func is aten.instance_norm.default and args[5] and args[3] is not None:
            return self._in_parts(func, args, kwargs)
        if func._schema.is_mutable:
            return self._mutation(func, args, kwargs)
        result, is_a_view = self._outcome(func, args, kwargs)
        if any(result is source for source in tensors_in((args, kwargs))):
            return result
        if not is_a_view:
            return self._computed(func, args, kwargs, result)
        if func._can_decompose() and func.overloadpacket not in RESHAPES:
            return self._in_parts(func, args, kwargs)
        return self._viewed(func, args, kwargs, result)

    def _outcome(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        return outcome_of(func, args, kwargs)

    def _in_parts(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with self:
            return func.decompose(*args, **kwargs)

    def _constant(self, values: torch.Tensor) -> torch.Tensor:
        name = f"constant_{len(self.held)}"
        self.constants.register_buffer(name, values)
        node = self.functional.graph.get_attr(name)
        node.meta["val"] = example = self._example_of_a_constant(values)
        self.just_made.add(self.hold(Held(example, node)))
        return example

    def _example_of_a_constant(self, values: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _computed(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        functional, has_gradient = self.functional, self._has_a_gradient(func, (args, kwargs))
        nodes, keywords = map_leaves(self._node_of, (args, kwargs))
        whole = functional.emit(func, nodes, keywords, result)
        for place, part in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(part, torch.Tensor):
                tensor = self.hold(Held(part, whole if part is result else functional.part(whole, place)))
                self.just_made.add(tensor)
                if has_gradient and (part.is_floating_point() or part.is_complex()):
                    tensor.is_differentiable = torch.is_grad_enabled()
                    if not tensor.is_differentiable:
                        tensor.node = functional.emit(aten.detach.default, [tensor.node], {}, part)
        return result

    def _has_a_gradient(self, func: OpOverload, arguments: Any) -> bool:
        name = func.overloadpacket.__name__
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        return not takes_only_a_shape and any(self.find(source).has_gradient for source in tensors_in(arguments))

    def _node_of(self, argument: Any) -> Any:
        return self.functional.read(self.find(argument)) if isinstance(argument, torch.Tensor) else argument

    def _viewed(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        functional, parent = self.functional, self.find(args[0])
        if len(tensors_in((args, kwargs))) > 1:
            raise UnsupportedError(func.overloadpacket.__name__)
        if func is aten.detach.default and self._is_new(parent):
            self.held[id(result)] = parent  # PyTorch's factories detach what a dispatch mode still holds
            self._aliases.append(result)
            return result
        if parent.has_gradient and not torch.is_grad_enabled():
            node = functional.emit(aten.detach.default, [functional.read(parent)], {}, parent.example)
            parent = Held(parent.example, node, View(parent, aten.detach.default, (), {}), writes=parent.base.writes)
        whole = functional.emit(func, (functional.read(parent), *args[1:]), kwargs, result)
        for place, part in [(None, result)] if isinstance(result, torch.Tensor) else enumerate(result):
            node = whole if place is None else functional.part(whole, place)
            self.hold(Held(part, node, View(parent, func, args[1:], kwargs, place), writes=parent.base.writes))
        return result

    def _is_new(self, tensor: Held) -> bool:
        return tensor in self.just_made and not tensor.writes and not tensor.is_differentiable

    def _mutation(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name, pure = func.overloadpacket.__name__, functional_form(func)
        target = kwargs.get("out", args[0] if args else None)
        if func is aten.detach_.default and self._is_new(self.find(args[0])):
            return target
        if pure is None or not isinstance(target, torch.Tensor) or len(pure._schema.returns) != 1:
            raise UnsupportedError(name)
        with self:
            result = pure(*args, **{key: value for key, value in kwargs.items() if key != "out"})
            if result.shape != target.shape:
                raise UnsupportedError(name)
            result = result.to(target.dtype)
        self._write(self.find(target), self.find(result), name)
        return target

    def _write(self, tensor: Held, new: Held, name: str) -> None:
        if tensor.hides_a_gradient or (tensor.has_gradient and not torch.is_grad_enabled()):
            self.refuse_a_hidden_write(name)
        elif new.has_gradient:
            tensor.root.is_differentiable = True
        self.functional.write(tensor, self.functional.read(new))

    def _batch_norm(self, func: OpOverload, args: Sequence[Any]) -> Any:
        """Its schema doesn't say that it writes the running statistics."""
        pure = aten._native_batch_norm_legit_functional.default
        with self:
            *results, mean, variance = pure(*args[:8])
            mean, variance = mean.detach(), variance.detach()
        for running, new in zip(args[3:5], (mean, variance), strict=True):
            self._write(self.find(running), self.find(new), "batch_norm")
        return results[0] if func is aten.batch_norm.default else tuple(results)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, torch.Tensor)]
