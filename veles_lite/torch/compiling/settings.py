"""What all parts of one compiled graph share: the user's options, and the account of what is left to PyTorch."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import fx

from veles_lite.compiler.precision import Precision
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError

_LOG = logging.getLogger("veles_lite.run")
_MOST_REASONS = 5


def example_of(node: fx.Node) -> object:
    """What Dynamo expects the node to give."""
    return node.meta.get("example_value")


def operations(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Those that work on tensors, and don't only compute sizes or take a tuple apart."""

    def has_tensors(node: fx.Node) -> bool:
        return isinstance(example_of(node), torch.Tensor)

    calls = (node for node in nodes if node.op.startswith("call"))
    return [node for node in calls if any(map(has_tensors, node.all_input_nodes or [node]))]


class Report:
    """If it `is_strict`, as with `fullgraph=True`, leaving anything to PyTorch raises."""

    def __init__(self, module: fx.GraphModule, *, is_strict: bool) -> None:
        graphs = (part.graph for part in module.modules() if isinstance(part, fx.GraphModule))
        self._total = sum(len(operations(graph.nodes)) for graph in graphs)
        self._reasons: dict[object, str] = {}
        self.is_strict, self.is_due = is_strict, False

    def leave(self, nodes: Iterable[fx.Node], reason: str) -> None:
        for node in nodes:
            if self.is_strict:
                raise BadFormatError(
                    f"the veles backend can't take {reason}. Without fullgraph=True, PyTorch runs that."
                )
            if (original := node.meta.get("original", node)) not in self._reasons:
                self._reasons[original], self.is_due = reason, True

    def log(self) -> None:
        self.is_due, counts = False, Counter(self._reasons.values())
        listed = [f"{reason} ({count})" for reason, count in counts.most_common(_MOST_REASONS)]
        if len(counts) > _MOST_REASONS:
            listed.append("and others")
        left = counts.total()
        _LOG.warning("PyTorch runs %d of a graph's %d operations: %s.", left, max(left, self._total), ", ".join(listed))


@dataclass(frozen=True)
class Settings:
    device: Device
    precision: Precision
    report: Report
