"""Batching: one member's graph, replayed for many members at once. Each file has the rules of some operations."""

from veles_lite.ops.batching import lookups, primitives, products, rows, windows
from veles_lite.ops.batching.replay import batched

__all__ = ["batched", "lookups", "primitives", "products", "rows", "windows"]
