"""Layers put together: chains and branches."""
