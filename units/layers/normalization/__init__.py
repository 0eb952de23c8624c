"""Layers that rescale their values by statistics."""
