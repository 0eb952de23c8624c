"""What `torch.compile(model, backend="veles")` finds through its entry point."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

from veles_lite.compiler.precision import require_precision
from veles_lite.errors import BadFormatError, suggest
from veles_lite.selection import shared_device
from veles_lite.torch.compiling.segments import in_segments
from veles_lite.torch.compiling.settings import Report, Settings

_DEFAULTS: dict[str, Any] = {"device": "auto", "precision": "float32"}

_wrap_module = VariableBuilder.wrap_module


def _wrap_recurrent_layers_too(builder: VariableBuilder, module: torch.nn.Module) -> Any:
    """Dynamo leaves them out of its graphs. Its switch for that holds for all backends, and Inductor fails with it."""
    if isinstance(module, torch.nn.RNNBase) and getattr(builder.tx.output.compiler_fn, "_compiler_name", "") == "veles":
        with torch._dynamo.config.patch(allow_rnn=True):
            return _wrap_module(builder, module)
    return _wrap_module(builder, module)


VariableBuilder.wrap_module = _wrap_recurrent_layers_too  # type: ignore[assignment, method-assign]


def veles(
    module: fx.GraphModule,
    examples: Sequence[object],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, for each form of its arguments when that first comes."""
    if mode is not None:
        raise BadFormatError(f"the veles backend has no mode {mode!r}. Leave it out.")
    given = {**_DEFAULTS, **(options or {})}
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        advice = suggest(unknown[0], _DEFAULTS)
        raise BadFormatError(f"the veles backend has no option {unknown[0]!r}, only device and precision.{advice}")
    require_precision(given["precision"], training=True)
    frame = InstructionTranslator.current_tx()
    report = Report(module, is_strict=frame.one_graph)
    run = in_segments(module, Settings(shared_device(given["device"]), given["precision"], report))

    def compiled(*arguments: Any) -> Any:
        results = run(*arguments)
        if report.is_due:
            report.log()
        return results

    return compiled
