"""Handing PyTorch's functions a fake tensor in the place of each that a module's Python holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_batchedtensor, is_functorch_wrapped_tensor
from torch._subclasses import FakeTensor
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode, redispatch_function

from veles_lite.errors import BadFormatError
from veles_lite.torch.modules import attention
from veles_lite.torch.modules.recording import PLAINLY, ModuleRecorder, is_trained
from veles_lite.torch.modules.state import require_the_same_form
from veles_lite.trees import map_leaves

_TENSOR: Any = torch.Tensor
_SWITCHES = _TENSOR.requires_grad_, _TENSOR.requires_grad.__set__
_QUESTIONS: dict[object, Callable[[bool, bool], object]] = {
    _TENSOR.requires_grad.__get__: lambda has_gradient, is_a_weight: has_gradient,
    _TENSOR.is_leaf.__get__: lambda has_gradient, is_a_weight: is_a_weight or not has_gradient,
    _TENSOR.grad_fn.__get__: lambda has_gradient, is_a_weight: None if is_a_weight or not has_gradient else object(),
}
"""What autograd would answer."""
_TAKES_A_GRADIENT = "its forward takes a gradient. Leave that out, and put veles_lite.grad around the layer."
_VIEWS_IN_PLACE = {
    getattr(_TENSOR, f"{name}_"): getattr(_TENSOR, name)
    for name in ("detach", "squeeze", "unsqueeze", "t", "transpose")
}


class StandIns(TorchFunctionMode):
    """It also follows what reaches no operator, such as `x.data = y`."""

    def __init__(self, recorder: ModuleRecorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._assigned: dict[torch.Tensor, torch.Tensor] = {}
        """What a tensor has turned into. Earlier views of it keep the old values."""

    def of(self, item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        if item in self._assigned:
            return self._assigned[item]
        if is_functorch_wrapped_tensor(item):
            if not is_batchedtensor(item):  # vmap's reach the recorder unwrapped
                raise BadFormatError(_TAKES_A_GRADIENT)
            return item
        return item if isinstance(item, FakeTensor) else self._recorder.fake_of(item)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.just_made.clear()
        _refuse_what_needs_autograd(func, args)
        fakes, keywords = map_leaves(self.of, (args, kwargs or {}))
        if func in _QUESTIONS:
            return _QUESTIONS[func](self._recorder.find(fakes[0]).has_gradient, is_trained(args[0]))
        if func is torch._is_all_true:  # torch.distributions checks its arguments so
            torch._assert_async(fakes[0].all(), "an argument of a distribution is invalid")
            return True
        if func == _TENSOR.data.__set__:
            require_the_same_form(fakes[0], fakes[1], "a tensor's .data")
            if self._recorder.find(fakes[0]).has_gradient:
                self._recorder.refuse_a_hidden_write("an assignment")
            self._assigned[args[0]] = fakes[1].detach()
            return None
        if func in _VIEWS_IN_PLACE:
            self._assigned[args[0]] = _VIEWS_IN_PLACE[func](*fakes, **keywords)
            return args[0]
        if func is functional.batch_norm and isinstance(keywords["momentum"], _Cumulative):
            return _with_cumulative_statistics(*fakes, **keywords)
        if func is functional.multi_head_attention_forward and attention.is_usual(fakes, keywords):
            return attention.attended(fakes, keywords)
        if func is functional.multi_head_attention_forward:  # so that its own calls come here too
            with self:
                return redispatch_function(func, types, fakes, keywords)  # type: ignore[no-untyped-call]
        if func is _TENSOR.contiguous and not keywords and not self._recorder.is_contiguous(fakes[0]):
            return fakes[0].clone(memory_format=torch.contiguous_format)  # where a size is 1 too, or it needs a variant
        result = func(*fakes, **keywords)
        return args[0] if args and result is fakes[0] else result


def _refuse_what_needs_autograd(func: Any, args: Any) -> None:
    if func is _TENSOR.register_hook:
        raise BadFormatError(f"its forward puts a hook on a gradient, which would never run. {PLAINLY}")
    if func in (torch.autograd.grad, torch.autograd.backward, _TENSOR.backward, _TENSOR.grad.__get__):
        raise BadFormatError(_TAKES_A_GRADIENT)
    is_a_switch = func in _SWITCHES or (func is _TENSOR.detach_ and is_trained(args[0]))
    if is_a_switch and isinstance(args[0], torch.nn.Parameter):
        raise BadFormatError("its forward sets a parameter's requires_grad. Set it beforehand, or use detach().")


class _Cumulative(NamedTuple):
    """A batch norm's momentum of None. Python would ask the count for its value."""

    batches: torch.Tensor


def mark_cumulative_norms(module: torch.nn.Module) -> None:
    """The caller puts the attributes back."""
    for part in module.modules():
        if isinstance(part, _BatchNorm) and part.momentum is None and part.training and part.track_running_stats:
            part.momentum = _Cumulative(part.num_batches_tracked)  # type: ignore[assignment, arg-type]


def _with_cumulative_statistics(
    x: torch.Tensor, mean: torch.Tensor, variance: torch.Tensor, *, momentum: _Cumulative, **settings: Any
) -> torch.Tensor:
    own = torch.zeros_like(mean), torch.zeros_like(variance)
    y = functional.batch_norm(x, *own, momentum=1.0, **settings)
    for running, of_the_batch in zip((mean, variance), own, strict=True):
        running.add_((of_the_batch - running) / momentum.batches)
    return y
