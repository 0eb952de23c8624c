"""What products multiply in."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from veles_lite.errors import BadFormatError

if TYPE_CHECKING:
    from veles_lite.devices.device import Device

TrainingPrecision = Literal["float32", "tf32", "bfloat16"]
Precision = Literal["float32", "tf32", "bfloat16", "int8"]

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
    settings.choice("precision", precision, ["float32", "tf32", "bfloat16", *["int8"] * (not training)])


def warn_if_no_faster(precision: Precision, device: Device) -> None:
    from veles_lite.devices.device import KernelDevice

    dots = device.target.dot_types if isinstance(device, KernelDevice) else frozenset()
    if precision != "float32" and dots.isdisjoint(_INSTRUCTIONS[precision]):
        _LOG.warning("%s has no fast instruction for %s here, so %s.", device, precision, _ALL_THE_SAME[precision])
