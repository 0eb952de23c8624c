"""What networks compute in, and what their products multiply in."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from veles_lite.errors import BadFormatError

if TYPE_CHECKING:
    import numpy as np

    from veles_lite.devices.device import Device

TrainingPrecision = Literal["float32", "float64", "tf32", "bfloat16"]
Precision = Literal["float32", "float64", "tf32", "bfloat16", "int8"]

_LOG = logging.getLogger("veles_lite.run")
_INSTRUCTIONS: dict[str, Sequence[str]] = {"tf32": ["tf32"], "bfloat16": ["bfloat16"], "int8": ["int8", "uint8"]}
_ALL_THE_SAME = {
    "tf32": "it won't be faster than float32",
    "bfloat16": "it won't be faster than float32",
    "int8": "it saves memory, but may be slower than float32",
}


def require_precision(precision: object, *, training: bool) -> None:
    from veles_lite import settings

    if training and precision == "int8":
        raise BadFormatError("int8 is for prediction. Train in 'float32' or 'bfloat16', and load the model in 'int8'.")
    settings.choice("precision", precision, ["float32", "float64", "tf32", "bfloat16", *["int8"] * (not training)])


def default_float(precision: Precision, device: Device) -> np.dtype[Any]:
    """What layers, losses and loaders compute in, unless their input is a float64 `Array`."""
    import numpy as np  # the command line's help imports this file

    return np.dtype({"float64": np.float64, "int8": np.float32}.get(precision, device.dtype))


def warn_if_no_faster(precision: Precision, device: Device) -> None:
    from veles_lite.devices.device import KernelDevice

    if precision == "bfloat16" and isinstance(device, KernelDevice):
        device.try_word_instructions()
    dots = device.target.dot_types if isinstance(device, KernelDevice) else frozenset()
    if precision in _INSTRUCTIONS and dots.isdisjoint(_INSTRUCTIONS[precision]):
        _LOG.warning("%s has no fast instruction for %s here, so %s.", device, precision, _ALL_THE_SAME[precision])
