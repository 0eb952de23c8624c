"""A signature's scalings as operations, for the two ends of a prediction."""

import math

import numpy as np

from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.ops.elementwise import as_float
from veles_lite.ops.graph import Value


def scaled(x: Value, signature: Signature) -> Value:
    """An input, as the network takes it. `signature` is that input's."""
    scaling = signature.preprocessing.inputs
    return (x - np.array(scaling.mean)) / np.array(scaling.deviation) if scaling else x


def unscaled(y: Value, key: str, signature: Signature) -> Value:
    """The prediction of this key, in the data's own units. A reconstruction gets its input's shape."""
    scaling, like = signature.scaling_of(key), signature.parts.get(key)
    if signature.reconstructs and like and (scaling or not key) and y.padded_size == len(y) * math.prod(like.sample):
        is_an_image = y.ndim - 1 == len(like.sample) > 2 and y.padded_shape[-1] == like.sample[-1]  # of its own size
        y = y if is_an_image or y.padded_shape[1:] == like.sample else y.reshape(y.shape[0], *like.sample)
    if not scaling:
        return y
    if len(scaling.mean) not in (1, y.padded_shape[-1]):
        raise BadFormatError(f"The {y.shape[-1]} outputs don't fit the scaling of the {len(scaling.mean)} targets.")
    return as_float(y) * np.array(scaling.deviation) + np.array(scaling.mean)
