"""The precision that a unit takes from the workflows around it."""

from typing import Any

import numpy as np

from veles_lite.compiler.precision import Precision, default_float
from veles_lite.flow.unit import Unit


def precision_of(unit: Unit) -> Precision:
    """The precision that the nearest enclosing workflow sets."""
    if (flow := unit.workflow) is None:
        return "float32"
    return precision_of(flow) if flow.precision == "float32" else flow.precision


def floats_of(unit: Any) -> np.dtype[Any]:
    """The float type of a unit that has its device."""
    return default_float(precision_of(unit), unit.device)
