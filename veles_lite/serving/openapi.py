"""The OpenAPI description of a server with these models."""

import math
from collections.abc import Sequence
from typing import Any

import veles_lite
from veles_lite.serving import limits
from veles_lite.serving.messages import Offer
from veles_lite.serving.protocol import DATATYPES

Schema = dict[str, Any]
_TEXT, _NUMBER, _ANY = {"type": "string"}, {"type": "number"}, {"type": "object"}
_FILE = {"type": "string", "format": "binary"}
_LARGEST_EXAMPLE = 1024
_REFUSALS = {
    "400": "The message names the cause.",
    "401": "The token is missing or wrong.",
    "404": "There is no such model.",
    "408": "The request came too slowly.",
    "413": "Past a limit on bytes, rows, steps, characters or pixels.",
    "415": "An unknown Content-Type or Content-Encoding.",
    "422": "The prediction is NaN or infinite.",
    "431": "The headers are too long.",
    "503": "The queue is full or too slow, or the kernels are still being compiled.",
}


def describe(models: Sequence[Offer]) -> Schema:
    names = {"type": "string", "enum": [offer.name for offer in models]}
    shape = _list({"type": "integer"})
    port = _object(name=_TEXT, datatype={"type": "string", "enum": [*DATATYPES]}, shape=shape)
    tensor = port | {"properties": port["properties"] | {"data": _list({}), "parameters": _ANY}}
    asked = _object({"id": _TEXT, "outputs": _list(_object({"parameters": _ANY}, name=_TEXT))}, inputs=_list(tensor))
    answer = _object({"id": _TEXT}, model_name=_TEXT, model_version=_TEXT, outputs=_list(tensor))
    prediction = _object(
        {"probabilities": _ANY | {"additionalProperties": _NUMBER}, "time": _TEXT, "spans": _list(_ANY)}, prediction={}
    )
    predictions = _object(model=_TEXT, predictions=_list(prediction), warnings=_list(_TEXT))
    questions = _json({"anyOf": [_question(offer) for offer in models]})
    if any(offer.takes == "images" for offer in models):
        questions |= {"multipart/form-data": {"schema": _object(image=_list(_FILE))}, "image/*": {"schema": _FILE}}
    if any(offer.takes == "texts" for offer in models):
        questions["text/plain"] = {"schema": _TEXT}
    binary = {"application/octet-stream": {"schema": _FILE}}
    ready, in_path = _json(_object(ready={"type": "boolean"})), _parameter("name", "path", names, True)
    chosen = _parameter("model", "query", names, len(models) > 1)
    paths = {
        "/predict": _route("Classes or numbers for images, rows or texts", _json(predictions), [chosen], questions),
        "/models": _route("The models, and what each takes", _json(_list(_object(name=_TEXT, takes=_TEXT)))),
        "/metrics": _route("Prometheus metrics", {"text/plain": {"schema": _TEXT}}),
        "/v2": _route("The server", _json(_object(name=_TEXT, version=_TEXT, extensions=_list(_TEXT)))),
        "/v2/health/live": _route("Whether it runs", _json(_object(live={"type": "boolean"})), is_open=True),
        "/v2/health/ready": _route("Whether all kernels are compiled", ready, is_open=True),
    }
    version = _parameter("version", "path", {"type": "string", "enum": ["1"]}, True)
    for path, own in (("/v2/models/{name}", [in_path]), ("/v2/models/{name}/versions/{version}", [in_path, version])):
        metadata = _object(name=_TEXT, platform=_TEXT, inputs=_list(port), outputs=_list(port))
        paths[path] = _route("A model's inputs and outputs", _json(metadata), own)
        paths[f"{path}/ready"] = _route("Whether its kernels are compiled", ready, own)
        paths[f"{path}/infer"] = _route(
            "The Open Inference Protocol", _json(answer) | binary, own, _json(asked) | binary
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "veles-lite", "version": veles_lite.__version__},
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}, {}],
    }


def _question(offer: Offer) -> Schema:
    items: Schema = _TEXT | {"contentEncoding": "base64"} if offer.takes == "images" else _TEXT
    if offer.takes == "rows":
        items = _object({column: {"type": ["number", "string", "null"]} for column in offer.columns})
    if offer.takes != "inputs":
        return _object(**{offer.takes: _list(items) | {"minItems": 1, "maxItems": limits.ROWS}})
    arrays = {port.name: _array(port.shape) for port in offer.inputs}
    return _object(inputs=_object(None, **arrays) if offer.names_its_inputs else next(iter(arrays.values())))


def _array(shape: Sequence[int]) -> Schema:
    """Tools make examples, so the sizes of large ones are only described."""
    if not shape:
        return _NUMBER
    exact = shape[0] > 0 and abs(math.prod(shape)) <= _LARGEST_EXAMPLE
    sizes = {"minItems": shape[0], "maxItems": shape[0]} if exact else {"minItems": 1}
    return _list(_array(shape[1:])) | sizes | {"description": f"Of the shape {[*shape]}, where -1 is free."}


def _route(
    summary: str, answer: Schema, parameters: Sequence[Schema] = (), body: Schema | None = None, is_open: bool = False
) -> Schema:
    error = _json(_object(error=_TEXT))
    refusals = {status: {"description": text, "content": error} for status, text in _REFUSALS.items()}
    route: Schema = {"summary": summary, "parameters": parameters, **({"security": []} if is_open else {})}
    route["responses"] = {"200": {"description": summary, "content": answer}, **refusals}
    return {"post": route | {"requestBody": {"required": True, "content": body}}} if body else {"get": route}


def _parameter(name: str, place: str, schema: Schema, required: bool) -> Schema:
    return {"name": name, "in": place, "schema": schema, "required": required}


def _json(schema: Schema) -> Schema:
    return {"application/json": {"schema": schema}}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _object(optional: Schema | None = None, /, **required: Schema) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}
