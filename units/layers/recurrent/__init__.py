"""Layers that carry a memory through time."""
