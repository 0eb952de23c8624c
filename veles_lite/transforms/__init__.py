"""Turning Python functions into compiled ones: tracing, guards, the cache of shapes, jit and grad."""
