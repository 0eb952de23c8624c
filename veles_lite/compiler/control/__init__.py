"""Compiling loops and branches."""
