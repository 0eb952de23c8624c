"""A model's batches: the types and the padding that the network takes them in, and joining their results."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from veles_lite.array import Values
from veles_lite.data.parts import as_parts, from_parts
from veles_lite.data.samples import Inputs, is_pixels
from veles_lite.data.signature import Signature
from veles_lite.errors import BadFormatError
from veles_lite.ops.dtypes import fits
from veles_lite.sequences import Sequences, padded_sequences
from veles_lite.transforms.free_function import Form

Parts = Mapping[str, Inputs]
FEWEST_TOKENS = 16


def form_of(values: Inputs, signature: Signature, floats: np.dtype[Any]) -> Form:
    dtype, sample = _network_type(values, signature, floats), values.shape[1:]
    is_ragged = signature.ragged or isinstance(values, Sequences)
    return Form((None, *sample[1:]), dtype, True) if is_ragged else Form(sample, dtype)


def converted(batch: Inputs, signature: Signature, floats: np.dtype[Any]) -> Inputs:
    values = as_type(np.asarray(batch), _network_type(batch, signature, floats))
    if isinstance(batch, Sequences):
        longest = batch.lengths.max() if signature.preprocessing.text else None
        return padded_sequences(values[:, :longest], batch.lengths)
    return padded_sequences(values, np.full(len(values), values.shape[1], np.int32)) if signature.ragged else values


def as_type(values: Values, dtype: np.dtype[Any]) -> Values:
    """Refuses integers that would wrap."""
    if dtype.kind == "i" and values.dtype.kind in "iu" and values.dtype != dtype and not fits(values, dtype):
        raise BadFormatError(f"some of the values are out of the range of {dtype.name}.")
    return values.astype(dtype, copy=False)


def _network_type(values: Inputs, signature: Signature, floats: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.int32) if signature.integer else values.dtype if is_pixels(values) else floats


def room_for(steps: int, signature: Signature) -> int:
    usual = signature.sample[0]
    return padded_length(steps) if signature.preprocessing.text or steps > usual else usual


def padded_length(steps: int) -> int:
    """What sequences are padded to. Powers of two keep the programs few."""
    return max(FEWEST_TOKENS, 1 << (steps - 1).bit_length())


def with_steps(batch: Parts, steps: Mapping[str, int]) -> Parts:
    """The parts that `steps` names become `Sequences`, with room for so many."""
    parts = dict(batch)
    for key, room in steps.items():
        part = batch[key]
        lengths = part.lengths if isinstance(part, Sequences) else np.full(len(part), part.shape[1], np.int32)
        parts[key] = padded_sequences(with_room(np.asarray(part), room), lengths)
    return parts


def with_room(padded: Values, steps: int) -> Values:
    """Cut to so many steps, or filled up with zeros."""
    if padded.shape[1] >= steps:
        return padded[:, :steps]
    longer = np.zeros((len(padded), steps, *padded.shape[2:]), padded.dtype)
    longer[:, : padded.shape[1]] = padded
    return longer


def forms_of(batch: Parts) -> dict[str, Form]:
    return {key: Form(x.shape[1:], x.dtype, isinstance(x, Sequences)) for key, x in batch.items()}


def joined(batches: Iterable[Any]) -> Any:
    listed = [{key: np.asarray(values) for key, values in as_parts(batch).items()} for batch in batches]
    return from_parts({key: _stacked([batch.pop(key) for batch in listed]) for key in [*listed[0]]})


def _stacked(batches: list[Values]) -> Values:
    """Batches of texts are as long as their longest. Zeros fill the others up. Large images are never held twice."""
    if len(batches) == 1 and batches[0].flags.owndata and batches[0].flags.writeable:
        return batches[0]
    if len(steps := {batch.shape[1:2] for batch in batches}) > 1:
        batches = [with_room(batch, max(steps)[0]) for batch in batches]
    if len({(batch.shape[1:], batch.dtype) for batch in batches}) > 1:
        return np.concatenate(batches)
    whole = np.empty((end := sum(map(len, batches)), *batches[0].shape[1:]), batches[0].dtype)
    while batches:
        whole[end - len(batches[-1]) : end] = batches[-1]
        end -= len(batches.pop())
    return whole


def concatenated(pieces: list[Any]) -> Values | Sequences:
    values = np.concatenate([*map(np.asarray, pieces)])
    if isinstance(pieces[0], Sequences):
        return padded_sequences(values, np.concatenate([piece.lengths for piece in pieces]))
    return values
