"""PyTorch's models, as functions of `ops`. PyTorch is an extra, and importing this package doesn't import it."""
