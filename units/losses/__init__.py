"""Losses: each scores a batch, and starts the backward pass by writing its input's gradient."""
