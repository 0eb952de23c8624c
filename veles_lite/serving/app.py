"""The routes."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import prometheus_client
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

import veles_lite
from veles_lite.array import Values
from veles_lite.data.noting import noting_warnings
from veles_lite.devices.cores import usable_cores
from veles_lite.errors import suggest
from veles_lite.serving import limits, plain, protocol
from veles_lite.serving.batching import Batcher, Job
from veles_lite.serving.limits import RequestError
from veles_lite.serving.middleware import Middleware, ServerMetrics, refusal
from veles_lite.serving.openapi import describe
from veles_lite.serving.served import Served

Result = TypeVar("Result")
# Smaller tensors are read and written in less time than a hand-over to a thread takes.
_QUICK_BYTES, _QUICK_VALUES = 2**15, 2**12
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:"


def application(models: Sequence[Served], token: str | None = None) -> ASGIApp:
    routes, one = _Routes(models), ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
    posts = {f"{path}/infer": routes.infer for path in one} | {"/predict": routes.predict}
    gets = {
        **dict.fromkeys(one, routes.metadata),
        **{f"{path}/ready": routes.ready for path in ("/v2/health", *one)},
        "/v2/health/live": routes.live,
        "/v2": routes.server,
        "/models": routes.listing,
        "/metrics": routes.prometheus,
        "/openapi.json": routes.openapi,
        "/": routes.page,
    }
    table = [Route(path, _Endpoint(answer), methods=["POST"]) for path, answer in posts.items()]
    table += [Route(path, _Endpoint(answer), methods=["GET"]) for path, answer in gets.items()]
    return Middleware(Router(table, redirect_slashes=False), token, routes.metrics)


@dataclass(frozen=True)
class _Endpoint:
    """Starlette's own wrappers for errors take longer than a small model does, and `Middleware` does their work."""

    answer: Callable[[Request], Awaitable[Response]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.answer(Request(scope))
        await response(scope, receive, send)


class _Routes:
    def __init__(self, models: Sequence[Served]) -> None:
        self._models, self.metrics = {served.name: served for served in models}, ServerMetrics()
        self._batchers = {m: Batcher(m.model.batch_size, self.metrics.rows.labels(m.name).observe) for m in models}
        self._threads = ThreadPoolExecutor(min(4, usable_cores()), "veles-lite-requests")

    async def infer(self, request: Request) -> Response:
        served, body = self._ready(request), request.scope["body"]

        def read() -> tuple[protocol.Inference, Job]:
            asked = protocol.read_inference(body, request.headers.get(protocol.HEADER_LENGTH), served.outputs)
            return asked, served.from_tensors(asked.inputs)

        quick = len(body) <= _QUICK_BYTES and served.takes in ("images", "inputs") and b"BYTES" not in body
        (asked, job), warnings = await self._call(quick, _noting, read)
        outputs = served.tensors_of(await self._batchers[served].submit(job))
        content, length = await self._call(_few(outputs), protocol.write_answer, served.name, asked, outputs, warnings)
        if length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {protocol.HEADER_LENGTH: str(length)}, "application/octet-stream")

    async def predict(self, request: Request) -> Response:
        served, body = self._ready(request), request.scope["body"]
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        uploads = await _uploads(request) if kind == "multipart/form-data" else []
        question, warnings = await self._call(False, _noting, lambda: plain.read_question(served, kind, body, uploads))
        outputs = await self._batchers[served].submit(question.job)
        content = await self._call(_few(outputs), plain.write_predictions, served, question, outputs, warnings)
        return Response(content, media_type="application/json")

    async def metadata(self, request: Request) -> Response:
        served = self._ready(request)
        ports = {"inputs": [*map(asdict, served.inputs)], "outputs": [*map(asdict, served.outputs)]}
        return JSONResponse({"name": served.name, "versions": ["1"], "platform": "veles_lite", **ports})

    async def ready(self, request: Request) -> Response:
        """The protocol says no with a 4xx."""
        asked = [self._served(request)] if request.path_params else self._models.values()
        ready = all(served.ready for served in asked)
        return JSONResponse({"ready": True}) if ready else refusal("Its kernels are still being compiled.", 400)

    async def live(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def server(self, request: Request) -> Response:
        return JSONResponse(
            {"name": "veles-lite", "version": veles_lite.__version__, "extensions": ["binary_tensor_data"]}
        )

    async def listing(self, request: Request) -> Response:
        return JSONResponse([_listed(served) for served in self._models.values()])

    async def prometheus(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def openapi(self, request: Request) -> Response:
        return JSONResponse(describe([*self._models.values()]))

    async def page(self, request: Request) -> Response:
        return HTMLResponse(
            Path(__file__).with_name("page.html").read_bytes(), 200, {"Content-Security-Policy": _POLICY}
        )

    def _served(self, request: Request) -> Served:
        name, names = request.path_params.get("name") or request.query_params.get("model"), ", ".join(self._models)
        if name is None and len(self._models) > 1:
            raise RequestError(f"Name a model, as in /predict?model=NAME. There are {names}.")
        if (served := self._models.get(next(iter(self._models)) if name is None else name)) is None:
            raise RequestError(
                f"There is no model {name!r:.80}.{suggest(str(name)[:80], self._models)} There are {names}.", 404
            )
        if request.path_params.get("version", "1") != "1":
            raise RequestError(f"{served.name} has only the version 1.", 404)
        request.scope["model"] = served.name
        return served

    def _ready(self, request: Request) -> Served:
        if not (served := self._served(request)).ready:
            raise RequestError(f"The kernels of {served.name} are still being compiled.", 503)
        return served

    async def _call(self, quick: bool, function: Callable[..., Result], *arguments: Any) -> Result:
        if quick:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def _noting(read: Callable[[], Result]) -> tuple[Result, list[str]]:
    """Warnings about a request go to its caller, and not to the log."""
    with noting_warnings(known=None) as warnings:
        return read(), warnings


def _few(outputs: dict[str, Values]) -> bool:
    return sum(values.size for values in outputs.values()) <= _QUICK_VALUES


def _listed(served: Served) -> dict[str, object]:
    return {
        "name": served.name,
        "ready": served.ready,
        "takes": served.takes,
        "forecasts": served.model.preprocessing.series is not None,
        "inputs": [*map(asdict, served.inputs)],
        "classes": served.model.classes,
    }


async def _uploads(request: Request) -> list[bytes]:
    async def stream() -> AsyncGenerator[bytes]:
        yield request.scope["body"]

    parser = MultiPartParser(request.headers, stream(), max_files=limits.ROWS)
    parser.spool_max_size = limits.BODY_BYTES  # so that nothing goes to the disk
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise RequestError(f"The form can't be read: {error}", 413 if "Too many" in str(error) else 400) from None
    try:
        return [await part.read() for _, part in form.multi_items() if isinstance(part, UploadFile)]
    finally:
        await form.close()
