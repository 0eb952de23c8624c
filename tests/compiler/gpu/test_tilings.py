"""The selftest's small shapes get small tiles. Here they run in the tiles that large layers get."""

import numpy as np
import pytest

from tests import cuda_glue, cuda_stand_in
from tests.backends import open_backend
from veles_lite.compiler.products.gpu import products, tiling
from veles_lite.compiler.products.gpu.tiling import Product, Side, Tiling, best_tiling
from veles_lite.testing import check_parity
from veles_lite.units import Conv, Deconv, FullyConnected, Sequential

pytestmark = pytest.mark.slow

LAYERS = {
    "conv": (lambda: Conv(132, 2, padding=1), (2, 8, 7, 8)),
    "deconv": (lambda: Deconv(5, 3, 2), (3, 5, 4, 7)),
    "dense": (lambda: FullyConnected(136), (140, 44)),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("shape", [(16, 16, 8, 8, 8, 2**20), (32, 4, 4, 8, 16, 32), (2, 32, 8, 2, 12, 24)], ids=str)
@pytest.mark.parametrize("label", ["cuda", pytest.param("opencl-gpu", marks=pytest.mark.sweep)])
def test_forced_tiles(label, shape, layer, monkeypatch):
    monkeypatch.setattr(products, "best_tiling", lambda product, *limits: Tiling(product, *shape))
    make, batch = LAYERS[layer]
    assert check_parity(make, open_backend(label), input=batch) <= 1e-4


@pytest.mark.parametrize("shape", [(16, 16, 8, 8, 8, 64), (8, 16, 4, 4, 32, 64)], ids=str)
@pytest.mark.parametrize("inputs", [64, 63], ids=["in fours", "one by one"])
def test_local_memory_has_no_bank_conflicts(shape, inputs, monkeypatch):
    device = open_backend("cuda")
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    monkeypatch.setattr(products, "best_tiling", lambda product, *limits: Tiling(product, *shape))
    layer = Sequential(FullyConnected(64))
    layer.backward(layer(np.ones((64, inputs)), device))
    with cuda_stand_in.counted_traffic() as launches:
        layer.backward(layer(np.ones((64, inputs)), device))
    assert cuda_stand_in.bank_conflicts(launches) == []


@pytest.mark.parametrize("group_limit", [1, 8, 64, 96, 1024])
@pytest.mark.parametrize("local_memory", [1024, 16384, 49152])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (1, 10**6, 512, 4608), (64, 9, 1, 10**6)])
def test_a_tiling_keeps_within_the_devices_limits(sizes, local_memory, group_limit):
    chosen = best_tiling(Product(*sizes, Side(True, 4, 18), Side(False, 1, 4)), group_limit, local_memory)
    assert chosen.group_size <= group_limit
    assert chosen.local_bytes <= local_memory
    assert chosen.split_k % chosen.slice == 0
    assert chosen.splits == 1 or chosen.splits * sizes[0] * sizes[1] * sizes[2] <= tiling._MOST_PART_FLOATS
