"""Pipelines: items are read, go through stages, and are written."""
