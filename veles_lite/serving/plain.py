"""POST /predict: from images, rows or texts to classes and probabilities."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from typing import Any, cast

import orjson
from python_multipart.multipart import File, FormParser, parse_options_header

from veles_lite.array import Values
from veles_lite.data.parts import from_parts
from veles_lite.data.tables.sheet import column_key
from veles_lite.models.answers import answer_of
from veles_lite.models.spans import classifies_tokens, spans_of
from veles_lite.serving import limits
from veles_lite.serving.batching import Job
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.protocol import numbers_in, parsed, require_finite
from veles_lite.serving.served import Served

_KEYS = ("images", "rows", "texts", "inputs")


@dataclass(frozen=True)
class Question:
    job: Job
    times: Sequence[str] = ()
    """Those that a forecast is for."""
    texts: Sequence[Any] = ()


def read_question(served: Served, type_header: bytes, body: bytes) -> Question:
    kind, options = parse_options_header(type_header)
    content_type = kind.decode("latin-1").lower()
    if content_type == "multipart/form-data":
        return Question(served.from_images(_uploads(body, options.get(b"boundary"))))
    if content_type.startswith("image/") or content_type == "application/octet-stream":
        return Question(served.from_images([body]))
    if content_type == "text/plain":
        try:
            texts = [body.decode("utf-8-sig")]
        except UnicodeError:
            raise RequestError("The body is not text in UTF-8.") from None
        return Question(served.from_texts(texts), texts=texts)
    if content_type != "application/json":
        raise RequestError("Content-Type must be application/json, multipart/form-data, text/plain or an image's.", 415)
    fields = parsed(body)
    if len(fields) != 1 or (key := next(iter(fields))) not in _KEYS:
        raise RequestError(f'The body must have one key, such as "{served.takes}". The keys are {", ".join(_KEYS)}.')
    if key == "inputs":
        given = fields[key] if isinstance(fields[key], dict) and fields[key] else {"": fields[key]}
        parts = {name: numbers_in(values, f"The input {name or key!r:.80}") for name, values in given.items()}
        return Question(served.from_arrays(from_parts(parts)))
    if not isinstance(items := fields[key], list):
        raise RequestError(f'"{key}" must be a list.')
    if key == "rows":
        columns = _columns(served, items)
        job = served.from_table(columns)
        return Question(job, served.future_of(columns) if served.model.preprocessing.series else ())
    if key == "texts":
        return Question(served.from_texts(items), texts=items)
    return Question(served.from_images([*map(_from_base64, items)]))


def write_predictions(served: Served, question: Question, outputs: dict[str, Values], warnings: Sequence[str]) -> bytes:
    for values in outputs.values():
        require_finite(values, "The prediction")
    if question.times:
        steps = zip(question.times, outputs[""][0], strict=True)
        answers = [{"time": time, **answer_of(served.model, value[None])} for time, value in steps]
    else:
        samples = (from_parts(dict(zip(outputs, row, strict=True))) for row in zip(*outputs.values(), strict=True))
        answers = [answer_of(served.model, sample) for sample in samples]
    model, texts = served.model, question.texts
    if (
        {*map(type, texts)} == {str}
        and "" in outputs
        and classifies_tokens(model.signature, model.loss, outputs[""][0])
    ):
        for answer, spans in zip(answers, spans_of(texts, outputs[""], model.signature), strict=True):
            answer["spans"] = [span._asdict() for span in spans]
    return orjson.dumps({"model": served.name, "predictions": answers, "warnings": [*dict.fromkeys(warnings)]})


def _columns(served: Served, rows: list[Any]) -> dict[str, list[Any]]:
    """Those that the model uses. A row may lack one that others have, which is then a gap."""
    if served.takes != "rows" or not rows:
        return {}
    require_at_most(len(rows), 8 * limits.ROWS, "rows")
    wanted = {column_key(column.name): column.name for column in served.columns}
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(rows))
    for place, row in enumerate(rows):
        if not isinstance(row, dict):
            raise RequestError(f"Row {place} must be an object, with the columns as its keys.")
        for key, cell in row.items():
            if name := wanted.get(column_key(key)):
                cells = columns[name]
                if isinstance(cell, list | dict) or cells[place] is not None:
                    raise RequestError(f"Row {place} must have one number or string for the column {name!r}.")
                cells[place] = cell
    if absent := [name for name in wanted.values() if name not in columns]:
        raise RequestError(f"No row has the column {absent[0]!r}. Where its value is unknown, give null.")
    return dict(columns)


def _uploads(body: bytes, boundary: bytes | None) -> list[bytes]:
    files: list[File] = []

    def take(file: File) -> None:
        files.append(file)
        require_at_most(len(files), limits.ROWS, "files or more")

    in_memory = {"MAX_MEMORY_FILE_SIZE": limits.BODY_BYTES}
    try:
        parser = FormParser("multipart/form-data", None, take, boundary=boundary, config=in_memory)
        parser.write(body)
        parser.finalize()
    except ValueError as error:
        raise RequestError(f"The form can't be read: {error}") from None
    if not body.rstrip().endswith(b"--%b--" % (boundary or b"")):  # the parser would drop the last file in silence
        raise RequestError("The form is cut short.")
    return [cast("BytesIO", file.file_object).getvalue() for file in files]


def _from_base64(text: object) -> bytes:
    try:
        return base64.b64decode(text, validate=True)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise RequestError("Each image must be its file's bytes, in Base64.") from None
