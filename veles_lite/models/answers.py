"""One sample's prediction, as JSON has it."""

from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.models.ensemble import Ensemble
from veles_lite.models.model import Model
from veles_lite.units.losses.elementwise import BinaryCrossEntropy


def answer_of(model: Model | Ensemble, values: Values | dict[str, Values]) -> dict[str, Any]:
    """A class with the `probabilities` of all, a number, numbers, or the number of each pixel's or step's class.

    Where several classes may hold at once, it is the list of those that do.
    """
    if isinstance(values, dict):
        return {"prediction": {key: _numbers(part) for key, part in values.items()}}
    values = values.ravel() if values.size == values.shape[-1] else values
    if not model.loss.HAS_ACCURACY:
        return {"prediction": _numbers(values[0] if values.size == 1 else values)}
    if values.ndim > 1:
        places = values.argmax(axis=-1) if values.shape[-1] > 1 else (values[..., 0] > 0.5).astype(int)
        return {"prediction": places.tolist()}
    numbers = _numbers(values)
    numbers = [round(1 - numbers[0], 7), numbers[0]] if len(numbers) == 1 else numbers
    chances = dict(zip(model.signature.class_names(len(numbers)), numbers, strict=True))
    if isinstance(model.loss, BinaryCrossEntropy) and values.size > 1:
        return {"prediction": [name for name, chance in chances.items() if chance > 0.5], "probabilities": chances}
    return {"prediction": max(chances, key=lambda name: chances[name]), "probabilities": chances}


def _numbers(values: Values) -> Any:
    """With the digits that their type has."""
    return (
        np.asarray(values, np.float64 if values.dtype == np.float64 else np.float32).astype(str).astype(float).tolist()
    )
