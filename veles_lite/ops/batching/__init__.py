"""Batching: one member's graph, replayed for many members at once. Each file has the rules of some operations."""

from veles_lite.ops.batching import control, lookups, primitives, printing, products, recurrence, rows, windows
from veles_lite.ops.batching.replay import batched

__all__ = ["batched", "control", "lookups", "primitives", "printing", "products", "recurrence", "rows", "windows"]
