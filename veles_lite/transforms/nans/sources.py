"""Where each node of a trace comes from. Walking the stack is slow, so only traces that look for a NaN do it."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType

from veles_lite import ops
from veles_lite.compiler.lowering.site import Opaque
from veles_lite.ops import differentiation
from veles_lite.ops.graph import ON_NEW_NODE, Node
from veles_lite.transforms.places import is_a_library, is_ours
from veles_lite.transforms.tracing import Trace, untraced


@dataclass(frozen=True)
class Source:
    operation: str
    """The function of `ops` that was called."""
    layer: str = ""
    """The innermost layer, or else the unit."""
    line: tuple[str, int] | None = None
    """The file and line of the innermost code of the user's."""
    is_gradient: bool = False

    @property
    def code(self) -> str:
        return linecache.getline(*self.line).strip() if self.line else ""


@contextmanager
def noting_sources(trace: Trace, outermost: FrameType | None) -> Iterator[dict[Node, Source]]:
    """Of the nodes that are made meanwhile. The callers of the `outermost` frame don't count as their source."""
    sources: dict[Node, Source] = {}

    def note(node: Node) -> None:
        frames = [*_stack(outermost)][2:]  # from Node.__init__ on
        sources[node] = _inherited(frames, sources) or Source(
            _operation(node, frames), _layer(node, trace), _line(frames)
        )

    token = ON_NEW_NODE.set(note)
    try:
        yield sources
    finally:
        ON_NEW_NODE.reset(token)


def _stack(outermost: FrameType | None) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and frame is not outermost:
        yield frame
        frame = frame.f_back


def _inherited(frames: list[FrameType], sources: dict[Node, Source]) -> Source | None:
    """Whatever copies, batches or differentiates a node calls it `node`. What it makes has that node's source."""
    original, is_gradient = None, False
    for frame in frames:
        if _is_users(frame):
            break
        node = frame.f_locals.get("node") if "node" in frame.f_code.co_varnames else None
        if isinstance(node, Node) and node in sources:
            if original not in (None, node):
                break
            original, is_gradient = node, is_gradient or _module(frame) == differentiation.__name__
    if original is None:
        return None
    return replace(sources[original], is_gradient=True) if is_gradient else sources[original]


def _operation(node: Node, frames: list[FrameType]) -> str:
    """The outermost public function, so that `std` isn't reported as its `sqrt`."""
    name = getattr(node.op, "name", type(node.op).__name__)
    if isinstance(node.op, Opaque) or name == "opaque":
        return "its own backend"
    for frame in frames:
        if not _module(frame).startswith(f"{ops.__name__}."):
            break
        if frame.f_code.co_name in ops.__all__:
            name = frame.f_code.co_name
    return str(name)


def _layer(node: Node, trace: Trace) -> str:
    owner = trace.reader.callers[-1] if trace.reader.callers else node.scope.owner
    with untraced():
        return "" if owner is None else str(owner)


def _line(frames: list[FrameType]) -> tuple[str, int] | None:
    """A user's code may be installed, as a library is."""
    foreign = [frame for frame in frames if _is_users(frame)]
    frame = next((frame for frame in foreign if not is_a_library(_module(frame))), foreign[0] if foreign else None)
    return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def _is_users(frame: FrameType) -> bool:
    module = _module(frame)
    return not is_ours(module) and module.partition(".")[0] not in sys.stdlib_module_names


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
