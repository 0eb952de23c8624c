"""PyTorch's operators in terms of ours. Importing a file registers its operators. See table.py."""

from veles_lite.torch.operators import (  # noqa: F401
    activations,
    creation,
    elementwise,
    normalization,
    products,
    random,
    reductions,
    shapes,
    windows,
)
