"""Kernels on seeded random shapes. Each example costs a few compiles, so the long runs are sweeps."""

import numpy as np
import pytest
from hypothesis import Phase, assume, given, seed, settings
from hypothesis import strategies as st

from tests.backends import FORCED, open_backend, random_runs
from tests.units.layers import naive
from tests.units.layers.geometries import convolutions, poolings
from veles_lite.parity.cases import hazards
from veles_lite.testing import check_parity
from veles_lite.units import AvgPooling, Conv, Deconv, FullyConnected, MaxPooling, MinPooling

LAYERS = {
    "conv": st.tuples(st.just(Conv), convolutions(most_channels=37)),
    "deconv": st.tuples(st.just(Deconv), convolutions(transposed=True, most_channels=37)),
    "pooling": st.tuples(st.sampled_from([MaxPooling, MinPooling, AvgPooling]), poolings(most_channels=37)),
    "dense": st.tuples(
        st.just(FullyConnected),
        st.tuples(
            st.tuples(st.integers(1, 300), st.integers(1, 700)),
            st.fixed_dictionaries({"outputs": st.integers(1, 300)}),
        ),
    ),
}


@pytest.mark.parametrize("family", LAYERS)
@pytest.mark.parametrize(("label", "examples"), random_runs(quick=3, long=12))
def test_random_layers(label, family, examples):
    device = open_backend(label)

    @seed(f"{label} {family} {examples}")
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(LAYERS[family])
    def check(drawn):
        kind, (shape, options) = drawn
        assume(family != "pooling" or naive.pool(np.zeros((1, *shape[1:3], 1)), max, **options) is not None)
        batch = hazards(shape) if kind in (MaxPooling, MinPooling) else shape
        assert check_parity(lambda: kind(**options), device, input=batch) <= 1e-4

    check()


@pytest.mark.sweep
@pytest.mark.parametrize("label", FORCED)
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Conv(64, 7, 2, 3), (2, 224, 224, 3)),
        (lambda: Conv(260, 3, padding=1), (3, 7, 7, 300)),
        (lambda: Conv(8, (1, 9), padding="same"), (2, 1, 5000, 4)),
        (lambda: Conv(4, 3, dilation=24, padding=24), (1, 40, 40, 40)),
        (lambda: Conv(3, 28), (300, 28, 28, 2)),
        (lambda: Deconv(3, 8, 8), (2, 9, 9, 21)),
        (lambda: FullyConnected(1000), (1, 9000)),
        (lambda: FullyConnected(3), (5000, 2)),
        (lambda: MaxPooling(30), (2, 30, 60, 3)),
    ],
)
def test_large_and_lopsided_layers(label, make, shape):
    assert check_parity(make, open_backend(label), input=shape) <= 1e-4
