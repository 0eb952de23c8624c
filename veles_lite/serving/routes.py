"""The routes. All that they do here takes microseconds: work on a body is left to the model's process."""

import hmac
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import parse_qs, unquote

import httptools

import veles_lite
from veles_lite.errors import suggest
from veles_lite.serving import limits
from veles_lite.serving.connection import Request
from veles_lite.serving.limits import RequestError
from veles_lite.serving.messages import JSON, Answer, Offer, json_answer, refusal
from veles_lite.serving.metrics import Metrics
from veles_lite.serving.model_process import ModelProcess
from veles_lite.serving.openapi import describe

_ROUTES = {
    "/": "page",
    "/predict": "predict",
    "/models": "listing",
    "/metrics": "prometheus",
    "/openapi.json": "openapi",
    "/v2": "server",
    "/v2/health/live": "live",
    "/v2/health/ready": "all_ready",
}
_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready))?")
_POSTED, _OPEN = ("infer", "predict"), ("page", "live", "all_ready")
_PAGE_HEADERS = (
    b"Content-Type: text/html; charset=utf-8\r\nContent-Security-Policy: default-src 'none'; "
    b"style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:\r\n"
)


class Routes:
    """An `Application` of connection.py, for models that are loaded."""

    def __init__(self, models: Sequence[ModelProcess], token: str | None) -> None:
        self._models, self._token = {model.name: model for model in models}, token and token.encode()
        self._requests, self._bytes = Counter[str](), Counter[str]()
        """Of the open POSTs, by their models."""
        self._open_requests = self._open_bytes = 0
        self._metrics = Metrics(lambda: self._open_requests, lambda: [model.process_id for model in models])
        for model in models:
            model.on_batch = self._metrics.rows(model.name).observe
        self._resolved = lru_cache(256)(self._resolve)
        self._page = Path(__file__).with_name("page.html").read_bytes()

    def begin(self, request: Request) -> None:
        try:
            route, name = self._resolved(request.url)
        except RequestError:
            self._require_token(request)  # the message names the models
            raise
        if self._token and route not in _OPEN:
            self._require_token(request)
        request.model, allowed = name, (b"POST",) if route in _POSTED else (b"GET", b"HEAD")
        if request.method not in allowed:
            status, headers, body = refusal("Method Not Allowed. /openapi.json lists the routes.", 405)
            request.connection.answer(request, (status, headers + b"Allow: %b\r\n" % b", ".join(allowed), body))
        elif route in _POSTED:
            self._require_ready(name)
            request.route = route
            self._requests[name] += 1
            self._open_requests += 1
            self._require_room(name)
        else:
            answer: Callable[[str], Answer] = getattr(self, f"_get_{route}")
            request.connection.answer(request, answer(name))

    def grow(self, request: Request, count: int) -> None:
        request.size += count
        self._bytes[request.model] += count
        self._open_bytes += count
        self._require_room(request.model)

    def handle(self, request: Request) -> None:
        self._require_ready(request.model)
        body = bytes(request.body)
        request.body.clear()
        self._models[request.model].ask(request, (request.route, request.headers, body))

    def end(self, request: Request) -> None:
        name = request.model
        if request.answer:
            self._metrics.requests(name, request.answer[0]).inc()
        if not request.route:
            return
        self._requests[name] -= 1
        self._bytes[name] -= request.size
        self._open_requests -= 1
        self._open_bytes -= request.size
        self._models[name].drop(request)
        if request.answer:
            self._metrics.seconds(name).observe(time.monotonic() - request.start)

    def _resolve(self, url: bytes) -> tuple[str, str]:
        """The route, and the name of the model if it has one."""
        try:
            parts = httptools.parse_url(url)
        except httptools.HttpParserInvalidURLError:
            raise RequestError("The URL can't be read.") from None
        path = unquote(parts.path or b"/")
        if found := _MODEL_PATH.fullmatch(path):
            name = self._known(found[1])
            if found[2] not in (None, "1"):
                raise RequestError(f"{name} has only the version 1.", 404)
            return found[3] or "metadata", name
        if path not in _ROUTES:
            raise RequestError("Not Found. /openapi.json lists the routes.", 404)
        if path != "/predict":
            return _ROUTES[path], ""
        names = parse_qs((parts.query or b"").decode("latin-1")).get("model") or [*self._models]
        if len(names) > 1:
            raise RequestError(f"Name a model, as in /predict?model=NAME. There are {', '.join(self._models)}.")
        return "predict", self._known(names[0])

    def _known(self, name: str) -> str:
        if name not in self._models:
            others = f"{suggest(name[:80], self._models)} There are {', '.join(self._models)}."
            raise RequestError(f"There is no model {name!r:.80}.{others}", 404)
        return name

    def _require_token(self, request: Request) -> None:
        scheme, _, token = request.headers.get(b"authorization", b"").partition(b" ")
        if self._token and (scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token)):
            raise RequestError("This server needs the header Authorization: Bearer TOKEN, with its token.", 401)

    def _require_ready(self, name: str) -> None:
        if not self._models[name].is_ready:
            raise RequestError(f"The kernels of {name} are still being compiled.", 503)

    def _require_room(self, name: str) -> None:
        dropped = self._models[name].dropped_bytes
        if self._open_requests <= limits.OPEN_REQUESTS and self._open_bytes + dropped <= limits.OPEN_BYTES:
            return
        if self._requests[name] > limits.RESERVED_REQUESTS or self._bytes[name] + dropped > limits.BODY_BYTES:
            raise RequestError("The server's queue is full. Try again in a moment.", 503)

    @property
    def _offers(self) -> dict[str, Offer]:
        return {name: model.offer for name, model in self._models.items() if model.offer}

    @cached_property
    def _description(self) -> Answer:
        return json_answer(describe([*self._offers.values()]))

    def _get_metadata(self, name: str) -> Answer:
        self._require_ready(name)
        ports = {"inputs": self._offers[name].inputs, "outputs": self._offers[name].outputs}
        return json_answer({"name": name, "versions": ["1"], "platform": "veles_lite", **ports})

    def _get_ready(self, name: str) -> Answer:
        return _readiness(self._models[name].is_ready)

    def _get_all_ready(self, _: str) -> Answer:
        return _readiness(all(model.is_ready for model in self._models.values()))

    def _get_live(self, _: str) -> Answer:
        return json_answer({"live": True})

    def _get_server(self, _: str) -> Answer:
        return json_answer(
            {"name": "veles-lite", "version": veles_lite.__version__, "extensions": ["binary_tensor_data"]}
        )

    def _get_listing(self, _: str) -> Answer:
        return json_answer([_listed(offer, self._models[name].is_ready) for name, offer in self._offers.items()])

    def _get_prometheus(self, _: str) -> Answer:
        return 200, b"Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n", self._metrics.text()

    def _get_openapi(self, _: str) -> Answer:
        return self._description

    def _get_page(self, _: str) -> Answer:
        return 200, _PAGE_HEADERS, self._page


def _readiness(is_ready: bool) -> Answer:
    """The protocol says no with a 4xx."""
    return (200, JSON, b'{"ready":true}') if is_ready else refusal("Its kernels are still being compiled.", 400)


def _listed(offer: Offer, is_ready: bool) -> dict[str, object]:
    return {
        "name": offer.name,
        "ready": is_ready,
        "takes": offer.takes,
        "forecasts": offer.forecasts,
        "inputs": offer.inputs,
        "classes": offer.classes,
    }
