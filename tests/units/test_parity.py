"""Every unit on every backend, against float64 numpy."""

import math

import pytest
from backends import FORCED, MAIN, open_backend

import veles_lite.units
from veles_lite import AcceleratedUnit
from veles_lite.flow.registry import unit_types
from veles_lite.onnx.layer import OnnxGraph
from veles_lite.parity.cases import CASES
from veles_lite.testing import check_gradients
from veles_lite.units import Backward, Layer
from veles_lite.units.networks.composite import Composite

BUILT_IN = {
    kind
    for kind in unit_types().values()
    if issubclass(kind, AcceleratedUnit) and kind.__module__.startswith("veles_lite.")
} - {Backward, OnnxGraph}  # the one runs in every layer's cases, and the other, which needs an extra, in onnx_files/
IN_TURNS = "opencl-gpu", "cuda", "cpu-width8"


@pytest.mark.parametrize("kind", sorted(BUILT_IN, key=str))
def test_every_registered_unit_has_cases(kind):
    made = [case.make() for case in CASES]
    assert kind in {type(unit) for whole in made for unit in [whole, *getattr(whole, "layers", ())]}


def test_every_exported_unit_is_registered():
    exported = [getattr(veles_lite.units, name) for name in veles_lite.units.__all__]
    concrete = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, AcceleratedUnit)}
    assert concrete - BUILT_IN == {Backward, Layer, veles_lite.units.Activation, veles_lite.units.Loss}


def matrix():
    """The other shapes take turns at the cases; the rest are sweeps. In `make test`, those of IN_TURNS do too."""
    others = [label for label in FORCED if label not in MAIN]
    for label in ["numpy", *FORCED, "cuda"]:
        for number, case in enumerate(CASES):
            sweep = label in others and label != others[number % len(others)]
            marks = [pytest.mark.sweep] * sweep
            if label in IN_TURNS:
                marks.append(pytest.mark.quick if label == IN_TURNS[number % len(IN_TURNS)] else pytest.mark.slow)
            yield pytest.param(label, case, id=f"{label}-{case}", marks=marks)


@pytest.mark.parametrize(("label", "case"), list(matrix()))
def test_parity(label, case):
    assert case.check(open_backend(label)) <= 1e-4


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
