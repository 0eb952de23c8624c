"""A short way for requests of one small sample that differ from an earlier one only in their values.

Checking a request and wording its answer take longer than a small model does. Both are the same for all such requests.
"""

import struct
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from veles_lite.array import Values
from veles_lite.serving.batching import Job
from veles_lite.serving.messages import JSON, Answer, Question
from veles_lite.serving.protocol import HEADER_LENGTH, is_finite

_LONGEST_BODY, _MOST_FORMS = 2**16, 16
_BEFORE_DATA, _AFTER_DATA = b'"data":', b"}]}"


@dataclass(frozen=True, eq=False)
class _Form:
    job: Job
    values: struct.Struct
    headers: bytes
    start: bytes
    """Of the answer, up to its values."""

    def answers(self, raw: list[bytes]) -> list[Answer] | None:
        """None if anything is amiss. The usual way then finds the request at fault."""
        ((name, like),) = self.job.inputs.items()
        x = np.frombuffer(b"".join(raw), like.dtype).reshape(len(raw), *like.shape[1:])
        if not is_finite(x):
            return None
        try:
            (y,) = self.job.run({name: x}).values()
        except Exception:
            return None
        if not is_finite(y):
            return None
        rows, start = np.ascontiguousarray(y).reshape(len(raw), -1), self.start
        if self.headers != JSON:
            return [(200, self.headers, start + row.tobytes()) for row in rows]
        return [(200, JSON, start + orjson.dumps(row, None, orjson.OPT_SERIALIZE_NUMPY) + _AFTER_DATA) for row in rows]


class Repeats:
    def __init__(self) -> None:
        self._forms: dict[Hashable, _Form] = {}
        self._taken: dict[_Form, dict[int, bytes]] = {}
        self.is_full = False
        """Whether a batch has gathered."""

    def learn(self, question: Question, job: Job, outputs: dict[str, Values], answer: Answer) -> None:
        """From a request without an id, whose job `is_as_sent`."""
        arrays = [*job.inputs.values(), *outputs.values()]
        if job.rows != 1 or job.kind is None or [array.dtype for array in arrays] != [np.float32] * 2:
            return
        (x, y), (_, headers, body) = arrays, answer
        key, _ = _split(question)
        if key is None or not y.size:
            return
        if len(self._forms) >= _MOST_FORMS:
            self._forms.clear()
        end = body.rindex(_BEFORE_DATA) + len(_BEFORE_DATA) if headers == JSON else len(body) - y.nbytes
        self._forms[key] = _Form(job, struct.Struct(f"<{x.size}f"), headers, body[:end])

    def take(self, number: int, question: Question) -> bool:
        if not self._forms:
            return False
        key, data = _split(question)
        if (form := self._forms.get(key)) is None:
            return False
        try:
            raw = data if isinstance(data, bytes) else form.values.pack(*data)
        except (struct.error, OverflowError, TypeError):
            return False
        if len(raw) != form.values.size:
            return False
        taken = self._taken.setdefault(form, {})
        taken[number] = raw
        self.is_full = len(taken) >= form.job.most_rows
        return True

    def run(self) -> list[tuple[list[int], list[Answer] | None]]:
        """For each batch that was taken, its requests' numbers and their answers."""
        taken, self._taken, self.is_full = self._taken, {}, False
        return [([*raw], form.answers([*raw.values()])) for form, raw in taken.items()]


def _split(question: Question) -> tuple[Hashable | None, Any]:
    """All of a request but its values, and those."""
    route, headers, body = question
    if route != "infer" or len(body) > _LONGEST_BODY or b"content-encoding" in headers:
        return None, None
    try:
        if (length := headers.get(HEADER_LENGTH)) is not None and (end := int(length)) != len(body):
            return (length, body[:end]), body[end:]
        request = orjson.loads(body)
        data = request["inputs"][0].pop("data")
        return (length if length is None else length.isdigit(), orjson.dumps(request)), data
    except (ValueError, LookupError, TypeError, AttributeError):
        return None, None
