"""The Open Inference Protocol's tensors, in JSON and in its binary extension."""

import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from veles_lite.array import Values
from veles_lite.serving import limits
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.messages import JSON, Answer, Port

HEADER_LENGTH = b"inference-header-content-length"
DATATYPES = {
    "BOOL": np.dtype(bool),
    **{
        f"{sign}INT{bits}": np.dtype(f"<{kind}{bits // 8}")
        for sign, kind in ("Uu", ("", "i"))
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
_NAMES = {dtype: name for name, dtype in DATATYPES.items()}
_BINARY = b"Content-Type: application/octet-stream\r\nInference-Header-Content-Length: %d\r\n"
_MOST_AXES, _LONGEST_KEPT_HEADER = 16, 1024


@dataclass(slots=True)
class Inference:
    inputs: dict[str, Values]
    outputs: dict[str, bool]
    """Those that are wanted, and whether in binary."""
    id: str | None


@dataclass(slots=True)
class _Declared:
    """An input as the JSON gives it: with its `data`, or with the `span` of its bytes after the JSON."""

    name: str
    dtype: np.dtype[Any]
    shape: list[int]
    data: object
    span: slice | None


def datatype_of(dtype: np.dtype[Any] | None) -> str:
    return _NAMES.get(np.dtype(np.float32) if dtype is None else dtype, "BYTES")


def parsed(text: bytes) -> dict[str, Any]:
    try:
        fields = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise RequestError(f"The body is not JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    return fields


def read_inference(
    body: bytes, header_length: bytes | None, inputs: Sequence[Port], outputs: Sequence[Port]
) -> Inference:
    """With a `header_length`, raw tensors follow so many bytes of JSON."""
    names = (*[port.name for port in outputs],)
    if header_length is None:
        end, read = len(body), _read_header
    elif not header_length.isdigit() or (end := int(header_length[:20])) > len(body):
        raise RequestError("Inference-Header-Content-Length must count the bytes of JSON at the start of the body.")
    elif not end:
        return Inference(_read_raw(body, inputs), dict.fromkeys(names, True), None)
    else:
        read = _read_known_header if end <= _LONGEST_KEPT_HEADER and end < len(body) else _read_header
    declared, wanted, label = read(body[:end], len(body) - end, names)
    raw = memoryview(body)[end:]
    return Inference({tensor.name: _read_tensor(tensor, raw) for tensor in declared}, wanted, label)


def _read_raw(body: bytes, inputs: Sequence[Port]) -> dict[str, Values]:
    """A body with no JSON is the one input: a string, or values that show its one free size."""
    port = inputs[0]
    if len(inputs) == 1 and port.datatype == "BYTES":
        return {port.name: np.array([body], object)}
    shape, dtype = [*port.shape], DATATYPES[port.datatype]
    if shape.count(-1) > 1 and shape[0] == -1:
        shape[0] = 1
    if len(inputs) > 1 or shape.count(-1) > 1:
        raise RequestError("A request without JSON needs a model of one input, with at most one free size in a sample.")
    if -1 in shape:
        shape[shape.index(-1)] = len(body) // (dtype.itemsize * -math.prod(shape))
    tensor = _declared({"name": port.name, "datatype": port.datatype, "shape": shape}, slice(None))
    return {port.name: _read_tensor(tensor, memoryview(body))}


def _read_header(text: bytes, raw_bytes: int, names: Sequence[str]) -> tuple[list[_Declared], dict[str, bool], Any]:
    request, declared, used = parsed(text), [], 0
    for tensor in _named(request, "inputs"):
        name, size = tensor["name"], _parameters(tensor, "binary_data_size").get("binary_data_size")
        if size is not None and not (type(size) is int and 0 <= size <= raw_bytes - used):
            left = raw_bytes - used
            raise RequestError(f"The binary_data_size of {name!r} doesn't fit the {left:,} bytes that are left.")
        declared.append(_declared(tensor, None if size is None else slice(used, used + size)))
        used += size or 0
    if used < raw_bytes:
        raise RequestError(f"The body ends in {raw_bytes - used:,} bytes that belong to no input.")
    binary = bool(_parameters(request).get("binary_data_output"))
    wanted = {
        output["name"]: bool(_parameters(output, "binary_data").get("binary_data", binary))
        for output in (_named(request, "outputs") if request.get("outputs") else ())
    }
    if wanted and (unknown := wanted.keys() - names):
        raise RequestError(f"The model has no output {min(unknown)!r:.80}. It has {', '.join(names)}.")
    if (label := request.get("id")) is not None and not isinstance(label, str):
        raise RequestError("The id must be a string.")
    return declared, wanted or dict.fromkeys(names, binary), label


# A client of binary tensors sends the same header again and again.
_read_known_header = lru_cache(256)(_read_header)


def write_answer(model: str, asked: Inference, outputs: Mapping[str, Values], warnings: Sequence[str]) -> Answer:
    tensors, raw = [], list[bytes]()
    for name, binary in asked.outputs.items():
        values = np.ascontiguousarray(outputs[name]).ravel()
        tensor: dict[str, Any] = {"name": name, "datatype": datatype_of(values.dtype), "shape": outputs[name].shape}
        texts = [*map(str, values)] if tensor["datatype"] == "BYTES" else None
        if binary:
            raw.append(values.tobytes() if texts is None else b"".join(_with_length(text.encode()) for text in texts))
            tensor["parameters"] = {"binary_data_size": len(raw[-1])}
        else:
            require_finite(values, f"The output {name!r}")
            tensor["data"] = values if texts is None else texts
        tensors.append(tensor)
    answer: dict[str, Any] = {"model_name": model, "model_version": "1", "outputs": tensors}
    if asked.id is not None:
        answer["id"] = asked.id
    if warnings:
        answer["parameters"] = {"warnings": " ".join(warnings)}
    header = orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)
    return (200, _BINARY % len(header), b"".join([header, *raw])) if raw else (200, JSON, header)


def is_finite(values: Values) -> bool:
    """For a few values, `all` would take longer than the test."""
    return 0 not in np.isfinite(values).tobytes()


def require_finite(values: Values, what: str) -> None:
    if values.dtype.kind == "f" and not is_finite(values):
        raise RequestError(f"{what} is NaN or infinite. Is a value far beyond those of training?", 422)


def _named(request: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = request.get(key)
    if not isinstance(items, list) or not all(isinstance(i, dict) and isinstance(i.get("name"), str) for i in items):
        raise RequestError(f'"{key}" must be a list of objects, each with a "name".')
    if len({item["name"] for item in items}) < len(items):
        raise RequestError(f"Two of the {key} have the same name.")
    return items


def _parameters(owner: dict[str, Any], only: str | None = None) -> dict[str, Any]:
    """Passing over one such as `classification` would give something else than what was asked for."""
    if (given := owner.get("parameters")) is None:
        return {}
    if not isinstance(given, dict):
        raise RequestError('"parameters" must be an object.')
    if only and (unknown := given.keys() - {only, "content_type"}):
        raise RequestError(f"The parameter {min(unknown)!r:.80} of {owner['name']!r:.80} isn't supported.")
    return given


def _declared(tensor: dict[str, Any], span: slice | None) -> _Declared:
    name, shape, datatype = tensor["name"], tensor.get("shape"), tensor.get("datatype")
    if not isinstance(datatype, str) or datatype not in DATATYPES:
        raise _bad_input(name, f"needs a datatype, one of {', '.join(DATATYPES)}.")
    is_a_shape = isinstance(shape, list) and len(shape) <= _MOST_AXES and {*map(type, shape)} <= {int}
    if not isinstance(shape, list) or not is_a_shape or min(shape, default=0) < 0:
        raise _bad_input(name, "needs a shape: a list of sizes from 0 up.")
    require_at_most(shape[0] if shape else 1, limits.ROWS, "rows")
    if 0 in shape:  # then the body's size says nothing about the others
        require_at_most(math.prod(filter(None, shape)), limits.BODY_BYTES, "values in a shape, but for its zeros")
    return _Declared(name, DATATYPES[datatype], shape, tensor.get("data"), span)


def _bad_input(name: str, complaint: str) -> RequestError:
    return RequestError(f"The input {name!r:.80} {complaint}")


def _read_tensor(tensor: _Declared, after_json: memoryview) -> Values:
    name, dtype, count = tensor.name, tensor.dtype, math.prod(tensor.shape)
    raw = None if tensor.span is None else after_json[tensor.span]
    if raw is None:
        values = _from_json(tensor.data, dtype, name)
    elif dtype.kind == "O":
        values = _strings(raw, name)
    elif len(raw) % dtype.itemsize:
        raise _bad_input(name, f"has {len(raw):,} bytes, which are no whole number of {_NAMES[dtype]}.")
    else:
        values = np.frombuffer(raw, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(raw, dtype)
    if values.size != count:
        raise _bad_input(name, f"has {values.size:,} values, but its shape {tensor.shape} takes {count:,}.")
    return values.reshape(tensor.shape)


def _from_json(data: object, dtype: np.dtype[Any], name: str) -> Values:
    if data == []:
        return np.zeros(0, dtype)
    if dtype.kind == "O":
        strings = np.array(data, object)
        if not isinstance(data, list) or not all(isinstance(item, str) for item in strings.ravel()):
            raise _bad_input(name, 'needs "data", a list of strings.')
        return strings
    if dtype.kind == "f" and isinstance(data, list):
        # The usual case, which struct checks and converts several times as fast as numpy.
        try:
            return np.frombuffer(struct.pack(f"<{len(data)}{dtype.char}", *data), dtype)
        except (struct.error, OverflowError):
            pass
    given = numbers_in(data, f'The "data" of the input {name!r:.80}')
    with np.errstate(all="ignore"):
        values = given.astype(dtype)
    if not (is_finite(values) if dtype.kind == "f" else np.array_equal(values, given)):
        raise _bad_input(name, f"has values that {_NAMES[dtype]} can't hold.")
    return values


def numbers_in(data: object, what: str) -> Values:
    """Of nested lists. A string among them would make every item as long as that, so those are looked for first."""
    level: list[Any] = data if isinstance(data, list) else []
    while (kinds := {*map(type, level)}) == {list}:
        level = [*itertools.chain.from_iterable(level)]
    if kinds and kinds <= {int, float, bool}:
        with suppress(ValueError):  # rows of unequal length
            return np.array(data, float if float in kinds else None)
    raise RequestError(f"{what} must be a list of numbers, or of equally long lists of them.")


def _strings(raw: memoryview, name: str) -> Values:
    found: list[bytes] = []
    while len(raw):
        size = int.from_bytes(raw[:4], "little")
        if 4 + size > len(raw) or len(found) >= 2 * limits.ROWS:
            raise _bad_input(name, "must hold a few strings, each after its length in four bytes.")
        found.append(bytes(raw[4 : 4 + size]))
        raw = raw[4 + size :]
    return np.array(found, object)


def _with_length(content: bytes) -> bytes:
    return struct.pack("<I", len(content)) + content
