"""PyTorch's operators in terms of ours. Importing a file registers its operators. See table.py."""

from veles_lite.torch.operators import (  # noqa: F401
    activations,
    algebra,
    creation,
    elementwise,
    encoders,
    fourier,
    indexing,
    losses,
    normalization,
    products,
    random,
    recurrent,
    reductions,
    resampling,
    shapes,
    sizes,
    sorting,
    special,
    windows,
)
