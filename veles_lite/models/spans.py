"""Where in its text each of a token classifier's answers belongs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from veles_lite.array import Values
from veles_lite.data.files.texts import encodings_of
from veles_lite.data.signature import Signature
from veles_lite.units.losses.loss import Loss


class Span(NamedTuple):
    """One token, which is `text[start:end]`, and its likeliest class."""

    start: int
    end: int
    token: str
    prediction: str
    probability: float


def classifies_tokens(signature: Signature, loss: Loss, prediction: Values) -> bool:
    """By its prediction for one text. A language model has no classes, but the next token's chances."""
    form = signature.preprocessing.text
    return form is not None and form.end is None and loss.HAS_ACCURACY and prediction.ndim == 2


def spans_of(texts: Sequence[str], chances: Iterable[Values], signature: Signature) -> Iterator[list[Span]]:
    """`chances` are each text's (steps, classes). The tokens that the tokenizer puts around a text are left out."""
    form = signature.preprocessing.text
    assert form is not None
    for text, (encoding, _), own in zip(texts, encodings_of(texts, form, with_offsets=True), chances, strict=True):
        names = signature.class_names(own.shape[-1])
        places = [(max(0, start - len(form.prompt)), end - len(form.prompt)) for start, end in encoding.offsets]
        yield [
            Span(start, end, text[start:end], names[row.argmax()], round(float(row.max()), 7))
            for (start, end), is_added, row in zip(places, encoding.special_tokens_mask, own, strict=False)
            if not is_added and end > 0
        ]
