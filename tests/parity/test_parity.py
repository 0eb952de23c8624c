"""Every unit on every backend, against float64 numpy."""

import math

import numpy as np
import pytest

import veles_lite.units
from tests import cuda_glue
from tests.backends import FORCED, open_backend
from veles_lite import AcceleratedUnit, ops, testing
from veles_lite.flow.registry import unit_types
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.parity.cases import CASES
from veles_lite.testing import check_gradients
from veles_lite.testing.inputs import draw, ready
from veles_lite.testing.units import public_arrays
from veles_lite.torch.modules.layer import TorchModule
from veles_lite.units import Activation, Backward, Layer, Loss, Optimizer
from veles_lite.units.networks.composite import Composite

BUILT_IN = {
    kind
    for kind in unit_types().values()
    if issubclass(kind, AcceleratedUnit) and kind.__module__.startswith("veles_lite.")
} - {
    Backward,
    OnnxGraph,
    TorchModule,
}  # Backward runs in every layer's cases. The others need extras, and have own tests.
FIRST_CASES = [*{case.unit: case for case in reversed(CASES)}.values()]


def test_every_registered_unit_has_cases():
    made = [case.make() for case in CASES]
    assert BUILT_IN - {type(unit) for whole in made for unit in [whole, *getattr(whole, "layers", ())]} == set()


def test_every_exported_unit_is_registered():
    exported = [getattr(veles_lite.units, name) for name in veles_lite.units.__all__]
    concrete = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, AcceleratedUnit)}
    assert concrete - BUILT_IN == {Backward, Layer, Activation, Loss, Optimizer}


def matrix():
    """Every case runs on these backends, and under Oclgrind for OpenCL. The other shapes take turns, or are sweeps."""
    whole = ["numpy", "cpu", "cuda"]
    # PoCL takes longest to compile, so some turns stay empty.
    turns = [*FORCED, "cpu-width16", "cpu-width4", "opencl-gpu", "opencl-gpu"] + [None] * 7
    for label in dict.fromkeys([*whole, *FORCED]):
        for number, case in enumerate(CASES):
            taken = label in whole or label == turns[number % len(turns)]
            mark = pytest.mark.sweep if not taken else pytest.mark.slow if "width" in label else ()
            yield pytest.param(label, case, id=f"{label}-{case}", marks=mark)


@pytest.mark.parametrize(("label", "case"), list(matrix()))
def test_parity(label, case, monkeypatch):
    monkeypatch.setattr(cuda_glue, "ARCHITECTURES", (75,))
    assert case.check(open_backend(label)) <= 1e-4


def in_doubles():
    """A third of the cases take turns on the backends. The rest are sweeps.

    Two that are in doubles already cancel most of their digits on purpose, and `test_parity` has them.
    """
    turns = ["cpu", "cuda", "cpu", "cpu-width4", "cpu", "opencl-gpu", "cpu", "cpu-width8"]
    for number, case in enumerate(CASES):
        if not case.title.startswith(("tf32", "bfloat16", "int8")) and case.title not in (
            "float64",
            "float64 products",
        ):
            for label in dict.fromkeys(turns):
                taken = label == turns[number % len(turns)] and number % 3 == 0
                mark = pytest.mark.slow if taken else pytest.mark.sweep
                yield pytest.param(label, case, id=f"{label}-{case}", marks=mark)


@pytest.mark.parametrize(("label", "case"), list(in_doubles()))
def test_parity_in_doubles(label, case, monkeypatch):
    monkeypatch.setattr(cuda_glue, "ARCHITECTURES", (75,))
    monkeypatch.setattr(device := open_backend(label), "dtype", np.dtype(np.float64))
    assert case.check(device) <= 1e-11


@pytest.mark.quick
@pytest.mark.parametrize("case", FIRST_CASES, ids=str)
@pytest.mark.parametrize("label", ["opencl", "cuda"])
def test_every_unit_fires_on_every_driver(label, case):
    values = draw(case.inputs, np.random.default_rng(0))
    tested, reference = (ready(case.make, open_backend(on), values) for on in (label, "numpy:float64"))
    tested.run()
    reference.run()
    actual, expected = public_arrays(tested), public_arrays(reference)
    assert expected.keys() - values.keys()
    for name, array in expected.items():
        testing.assert_close(actual[name].read(), array.read(), name)


def is_smooth_and_small(case):
    """Given values hold ties or NaN, where there is no derivative."""
    shape = case.inputs.get("input")
    unit = case.make()
    # A frozen twin leaves out its share of the gradient on purpose.
    whole = isinstance(unit, Layer | Composite) and not any(layer.frozen for layer in getattr(unit, "layers", ()))
    smooth = getattr(unit, "precision", "float32") == "float32"
    return whole and smooth and isinstance(shape, tuple) and math.prod(shape) < 2000


@pytest.mark.parametrize("case", list(filter(is_smooth_and_small, CASES)), ids=str)
def test_numpy_gradients_match_finite_differences(case):
    assert check_gradients(case.make, **case.inputs) <= 1e-6


def test_one_wrong_element_in_a_large_gradient_is_noticed():
    class Skewed(Layer):
        def forward(self, x):
            return x + 0.01 * ops.stop_gradient(x) * (np.arange(5000) == 1234)

    with pytest.raises(testing.MismatchError, match="the gradient of its input"):
        check_gradients(Skewed, input=(1, 5000))
