"""Products on tensor cores, in the tilings that large layers get and with every kind of operand."""

import numpy as np
import pytest

from tests import cuda_glue, cuda_stand_in
from tests.backends import open_backend
from veles_lite import jit, ops
from veles_lite import units as u
from veles_lite.compiler import rounding
from veles_lite.compiler.products.gpu import products
from veles_lite.compiler.products.gpu.tensor_tiling import TensorTiling, tensor_tilings
from veles_lite.compiler.products.gpu.tiling import Product, Side
from veles_lite.parity.precisions import pooled_case, rounded_case
from veles_lite.testing import assert_close

pytestmark = pytest.mark.slow

LAYERS = {
    "conv": ((2, 8, 7, 8), lambda: [u.Conv(72, 2, padding=1)]),
    "dilated groups": ((2, 7, 8, 16), lambda: [u.Conv(16, padding=2, dilation=2, groups=2)]),
    "deconv": ((2, 5, 4, 8), lambda: [u.Deconv(8, 3, 2)]),
    "odd deconv": ((2, 5, 4, 7), lambda: [u.Deconv(5, 3, 2)]),
    "pool of 3": ((2, 9, 10, 8), lambda: [u.Conv(12, padding=1, bias=False), u.MaxPooling(3, ceil_mode=True)]),
    "pool with leftovers": ((2, 7, 5, 4), lambda: [u.Conv(8, padding=1, bias=False), u.MaxPooling(2)]),
    "dense": ((140, 72), lambda: [u.FullyConnected(136)]),
}
# Warps down and across, a warp's rows and columns, a slice's words, the stages, and the words of a split.
SHAPES = [(2, 2, 64, 64, 32, 3, 2**20), (2, 1, 32, 32, 16, 4, 32), (1, 4, 16, 16, 16, 3, 64)]


@pytest.fixture
def force(monkeypatch):
    def force(down, across, tall, wide, words, stages, split):
        seen = []

        def tilings(product, pack, *limits):
            seen.append(product)
            return [
                TensorTiling(product, pack, down, across, tall, wide, words * pack, stages, split * pack, stages == 4)
            ]

        monkeypatch.setattr(products, "tensor_tilings", tilings)
        return seen

    return force


@pytest.fixture(params=["tf32", "bfloat16 from floats", "bfloat16"])
def precision(request, monkeypatch):
    if request.param == "bfloat16":  # as for large products
        monkeypatch.setattr(rounding, "_SMALL_PRODUCT", 0)
    return request.param.split()[0]


def forced_cases():
    for number, layer in enumerate(LAYERS):
        for place, shape in enumerate(SHAPES):
            yield pytest.param(layer, shape, marks=[] if place == number % len(SHAPES) else [pytest.mark.sweep])


@pytest.mark.parametrize(("layer", "shape"), [*forced_cases()], ids=str)
def test_forced_tiles(layer, shape, precision, force):
    seen = force(*shape)
    case = (pooled_case if "pool" in layer else rounded_case)(precision, layer, *LAYERS[layer])
    assert case.check(open_backend("cuda")) <= 1e-4
    assert any(product.left.pooled or product.right.pooled for product in seen) == ("pool" in layer)


def test_sequences_leave_their_padding_out(precision, force):
    force(*SHAPES[1])
    rng, results = np.random.default_rng(0), []
    x, dy = u.Sequences(rng.standard_normal((4, 37, 24), np.float32), [37, 1, 20, 9]), rng.random((4, 37, 16))
    for device in (open_backend("cuda"), "numpy"):
        layer = u.Sequential(u.FullyConnected(16))
        layer.precision = precision
        results.append([layer(x, device), layer.backward(dy), *(p.gradient.read() for p in layer.parameters())])
    for actual, expected in zip(*results, strict=True):
        assert_close(np.asarray(actual), np.asarray(expected))


def test_stacks_of_views_round_to_the_nearest_and_keep_what_is_not_finite(precision):
    def product(a, b):
        return ops.matmul(a[:, 8:], b.swapaxes(1, 2))

    a, b = np.random.default_rng(0).standard_normal((2, 3, 40, 32), np.float32)
    a[0, 8:13, 0] = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800000, 0x7F7FFFFF, 0x3F801000], np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        actual, expected = (jit(product, device=d, precision=precision)(a, b) for d in (open_backend("cuda"), "numpy"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert np.isnan(np.asarray(actual)[0, :2]).all()


@pytest.mark.parametrize("shape", [*SHAPES[:2], (2, 2, 16, 16, 16, 3, 64)], ids=str)
def test_shared_memory_has_no_bank_conflicts(shape, precision, force):
    device = open_backend("cuda")
    if cuda_glue.has_real_driver():
        pytest.skip("this looks inside the stand-in, and a real driver is installed")
    force(*shape)
    layer = u.Sequential(u.FullyConnected(64, bias=False))
    layer.precision = precision
    layer.backward(layer(np.ones((64, 64)), device))
    with cuda_stand_in.counted_traffic() as launches:
        layer.backward(layer(np.ones((64, 64)), device))
    assert cuda_stand_in.bank_conflicts(launches) == []


def test_the_tiling_changes_no_bit(precision, force):
    rng, results = np.random.default_rng(0), set()
    a, b = rng.standard_normal((40, 136), np.float32), rng.standard_normal((136, 24), np.float32)
    for *shape, _ in SHAPES:
        force(*shape, 32)
        product = jit(lambda a, b: a @ b, device=open_backend("cuda"), precision=precision)
        results.add(np.asarray(product(a, b)).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize("local_memory", [99 * 1024, 227 * 1024])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 16), (1, 10**6, 512, 4608), (64, 9, 1, 10**6), (1, 1, 4096, 4096)])
@pytest.mark.parametrize("pack", [1, 2])
def test_rivals_keep_within_the_devices_limits_and_cut_k_alike(sizes, local_memory, pack):
    rivals = tensor_tilings(Product(*sizes, Side(True, 8, 18), Side(False, 1, 4)), pack, 1024, local_memory)
    assert len({tiling.split_k for tiling in rivals}) == 1
    assert all(tiling.local_bytes <= local_memory and tiling.split_k % tiling.slice == 0 for tiling in rivals)
