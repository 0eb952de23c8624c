"""ONNX's operators in terms of ours. Importing a file registers its operators."""

from veles_lite.onnx.running.operators import (  # noqa: F401
    algebra,
    attention,
    control,
    elementwise,
    indexing,
    ml,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    sampling,
    sequences,
    shapes,
    windows,
)
