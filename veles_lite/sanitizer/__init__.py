"""Runs kernels between guard bands, and users' kernels in another process, to find what results don't show."""
