"""Products in bfloat16 and of bytes, on one device with two targets."""

from collections.abc import Callable
from functools import partial

import numpy as np

from veles_lite import ops
from veles_lite.array import Shape, Values
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import MismatchError
from veles_lite.ops.graph import Value
from veles_lite.testing.closeness import assert_close
from veles_lite.transforms.function import jit
from veles_lite.units import Conv, FullyConnected, Layer, Sequential


def compare_products(device: KernelDevice, other: Target) -> None:
    """Raises MismatchError unless the other target gives what the device's own does."""
    own = device.target
    try:
        for title, (results, tolerance) in _PRODUCTS.items():
            device.target = own
            expected = results(device)
            device.target = other
            for actual, wanted in zip(results(device), expected, strict=True):
                try:
                    assert_close(actual, wanted, tolerance=tolerance)
                except MismatchError as error:
                    raise MismatchError(f"{title} differs from the plain kernel's: {error}") from None
    finally:
        device.target = own


def _in_bfloat16(make: Callable[[], Layer], shape: Shape, device: KernelDevice) -> list[Values]:
    random, network = np.random.default_rng(0), Sequential(layer := make())
    network.precision = "bfloat16"
    y = network(random.standard_normal(shape, np.float32), device)
    dx = network.backward(random.standard_normal(y.shape, np.float32))
    return [y, dx, *(tensor.gradient.read() for tensor in layer.parameters())]


def _of_bytes(
    product: Callable[[Value, Value], Value], left: Shape, right: Shape, device: KernelDevice
) -> list[Values]:
    random = np.random.default_rng(0)
    x, weights = random.integers(256, size=left, dtype=np.uint8), random.integers(-128, 128, right, np.int8)
    compiled = jit(lambda x, weights: product(x.astype(np.float32), weights.astype(np.float32)), device=device)
    return [np.asarray(compiled(x, weights))]


# Each has whole squares, and some rows, columns and words that are left over.
_PRODUCTS: dict[str, tuple[Callable[[KernelDevice], list[Values]], float]] = {
    "a dense layer in bfloat16": (partial(_in_bfloat16, partial(FullyConnected, 70), (75, 422)), 1e-5),
    "a convolution in bfloat16": (partial(_in_bfloat16, partial(Conv, 40, 3, 2, 1), (2, 13, 27, 24)), 1e-5),
    "a product of bytes": (partial(_of_bytes, ops.matmul, (75, 844), (844, 70)), 0),
    "a convolution of bytes": (partial(_of_bytes, ops.conv, (2, 9, 34, 64), (3, 3, 64, 40)), 0),
}
