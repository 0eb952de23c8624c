"""Loops and branches: operations that hold subgraphs."""

from veles_lite.ops.control import scan_gradient  # noqa: F401 (it completes Scan)
