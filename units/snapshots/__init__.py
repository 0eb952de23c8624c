"""Snapshot files. docs/snapshots.md describes the format."""
