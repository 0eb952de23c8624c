"""Optimizers, which move parameters against their gradients, and the schedules of their rates."""
