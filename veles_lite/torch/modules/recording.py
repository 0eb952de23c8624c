"""Recording a module's forward on fake tensors whose sizes are free."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._export.utils import _compiling_state_context
from torch._ops import OpOverload
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.fx.experimental import _config as shape_settings
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from veles_lite.errors import BadFormatError
from veles_lite.torch.aliases import Held, aten
from veles_lite.torch.graphs import hint_of
from veles_lite.torch.modules.examples import Examples
from veles_lite.torch.modules.free_sizes import SizedGraph
from veles_lite.torch.recorder import Outcome, Recorder

PLAINLY = (
    "Write it in plain operators, as x + (y - x).detach() for y with the gradient of x, or use "
    'torch.compile(module, backend="veles").'
)
_MOST_WRITTEN_OUT = 256
"""Entries of a constant that the graph holds as text."""


@contextmanager
def with_free_sizes() -> Iterator[FakeTensorMode]:
    # Otherwise PyTorch assumes that no free size is 1, and notes no such condition.
    with shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        with mode, enable_python_dispatcher(), _ignore_backend_decomps():  # which would go by the batch's size
            yield mode


@contextmanager
def as_in_an_export() -> Iterator[None]:
    """Libraries then skip their shortcuts that go by a tensor's values, and indexing keeps sizes free."""
    with _compiling_state_context(), _NonStrictTorchFunctionHandler(), mock.patch("builtins.len", _length):
        yield


def _length(item: Any, plain: Callable[[Any], int] = len) -> int:
    """Python's own would turn a free size into an int, as in `x.view(len(x), -1)`."""
    return item.shape[0] if isinstance(item, torch.Tensor) and item.ndim else plain(item)


class ModuleRecorder(Recorder):  # type: ignore[no-untyped-call]
    """The graph takes the inputs, and then the `state`."""

    functional: SizedGraph

    def __init__(self, mode: FakeTensorMode) -> None:
        super().__init__(SizedGraph(mode))
        self._mode, self._examples = mode, Examples(mode)
        self.state: dict[torch.Tensor, Held] = {}
        """The real tensors that the forward has reached."""
        self.placeholders: dict[torch.Tensor, fx.Node] = {}

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Operators only make examples meanwhile."""
        with torch._C.DisableTorchFunction(), _disable_current_modes(), self._mode:
            yield

    def input(self, name: str, example: torch.Tensor, free_axes: Sequence[int]) -> torch.Tensor:
        node = self.functional.input(name, example, free_axes)
        return self.hold(Held(node.meta["val"], node, is_differentiable=example.is_floating_point())).example

    def fake_of(self, real: torch.Tensor) -> torch.Tensor:
        """It is contiguous, as the layer's array will be."""
        if real not in self.state:
            with self.paused():
                node = self.placeholders[real] = self.functional.input(f"state_{len(self.state)}", real, ())
                self.state[real] = self.hold(Held(node.meta["val"], node, is_differentiable=is_trained(real)))
        return self.state[real].example

    def is_contiguous(self, x: torch.Tensor) -> bool:
        """At the example's sizes. It notes no condition."""
        shape, strides = ([*map(hint_of, sizes)] for sizes in (x.shape, x.stride()))
        return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))

    def refuse_a_hidden_write(self, name: str) -> None:
        raise BadFormatError(
            f"its forward changes a tensor that has a gradient through .data or under no_grad, with {name}. {PLAINLY}"
        )

    def _outcome(self, func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Outcome:
        return self._examples.of(func, args, kwargs)

    def _constant(self, values: torch.Tensor) -> torch.Tensor:
        if values.numel() <= _MOST_WRITTEN_OUT:
            return super()._constant(values)
        with self:
            return self.fake_of(values).clone()

    def _example_of_a_constant(self, values: torch.Tensor) -> torch.Tensor:
        """Python may ask a single number for its value."""
        example: torch.Tensor = aten.lift_fresh.default(values)
        return example

    def _write(self, tensor: Held, new: Held, name: str) -> None:
        if (known := getattr(tensor.base.example, "constant", None)) is not None:
            self._mode.fake_tensor_converter.invalidate_constant_aliases(known)
        super()._write(tensor, new, name)


def is_trained(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
