"""Spelling `no_grad` and `.data` as `detach`, which is the one of the three that an exported graph keeps."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from veles_lite.torch.modules.state import require_the_same_form

_DATA: Any = torch.Tensor.data
GET_DATA, _SET_DATA = _DATA.__get__, _DATA.__set__
_ASSIGNMENTS = {f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")}


def is_in_place(function: Any, keywords: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_marked = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_marked or name in _ASSIGNMENTS or function == _SET_DATA or bool(keywords and keywords.get("inplace"))


class Detaching(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[torch.Tensor, torch.Tensor] = {}
        """What stands for a tensor after `x.data = y`. Earlier views of it keep the old values."""

    def write_assignments(self) -> None:
        """Once it is left."""
        for tensor, values in [(tensor, values.clone()) for tensor, values in self._assigned.items()]:
            tensor.detach().copy_(values)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SET_DATA:
            require_the_same_form(args[0], args[1], "a tensor's .data")
            self._assigned[args[0]] = self._assigned.get(args[1], args[1]).detach()
            return None
        if self._assigned:
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: self._assigned.get(x, x), (args, kwargs))
        if func == GET_DATA:
            return args[0].detach()
        if not torch.is_grad_enabled():
            kept = int(is_in_place(func, kwargs))
            others, kwargs = pytree.tree_map_only(torch.Tensor, _detached, (args[kept:], kwargs))
            args = (*args[:kept], *others)
        return func(*args, **(kwargs or {}))


def _detached(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.is_floating_point() else x
