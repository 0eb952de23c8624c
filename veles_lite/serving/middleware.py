"""What every request passes first: the token, the limits on bodies and on the queue, and the metrics."""

import asyncio
import hmac
import time
import zlib
from functools import cache

import orjson
import prometheus_client
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from veles_lite.errors import BadFormatError
from veles_lite.serving import limits
from veles_lite.serving.limits import RequestError, require_at_most

OPEN_PATHS = ("/", "/v2/health/live", "/v2/health/ready")
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)
        self.requests = prometheus_client.Counter(
            "veles_lite_requests", "Requests that were answered.", ["model", "status"], registry=registry
        )
        self.seconds = prometheus_client.Histogram(
            "veles_lite_request_seconds", "From a request's arrival to its answer.", ["model"], registry=registry,
            buckets=[0.001, 0.0025, *prometheus_client.Histogram.DEFAULT_BUCKETS],
        )  # fmt: skip
        self.rows = prometheus_client.Histogram(
            "veles_lite_batch_rows", "The samples in a batch.", ["model"], registry=registry,
            buckets=[2**power for power in range(11)],
        )  # fmt: skip
        self.open = prometheus_client.Gauge("veles_lite_open_requests", "POSTs not yet answered.", registry=registry)
        self._requests_of, self._seconds_of = cache(self.requests.labels), cache(self.seconds.labels)

    def answered(self, model: str, status: int, seconds: float) -> None:
        self._requests_of(model, status).inc()
        if model:
            self._seconds_of(model).observe(seconds)


def refusal(message: str, status: int, headers: dict[str, str] | None = None) -> Response:
    content = orjson.dumps({"error": message.encode(errors="replace").decode()})
    return Response(content, status, _HEADERS.get(status, {}) | (headers or {}), "application/json")


class Middleware:
    """It reads a POST's whole body, and leaves it in the scope as "body". It answers for the errors of `app`."""

    def __init__(self, app: ASGIApp, token: str | None, metrics: ServerMetrics) -> None:
        self._app, self._token, self._metrics = app, token and token.encode(), metrics
        self._requests = self._bytes = 0
        metrics.open.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, headers, posted = time.perf_counter(), dict(scope["headers"]), scope["method"] == "POST"
        scope["app"] = self  # with one, the router raises its 404 and 405
        pieces: list[bytes] = []

        async def counted(message: Message) -> None:
            if "status" in message:
                self._metrics.answered(scope.get("model", ""), message["status"], time.perf_counter() - start)
            await send(message)

        self._requests += posted
        try:
            self._require_token(scope["path"], headers)
            if posted:
                await self._read(receive, headers, pieces)
                scope["body"] = b"".join(pieces)
            await self._app(scope, receive, counted)
        except (RequestError, BadFormatError) as error:
            await refusal(str(error), getattr(error, "status", 400))(scope, receive, counted)
        except HTTPException as error:
            message = f"{error.detail}. /openapi.json lists the routes."
            await refusal(message, error.status_code, {**(error.headers or {})})(scope, receive, counted)
        except ClientDisconnect:
            pass
        finally:
            self._requests -= posted
            self._bytes -= sum(map(len, pieces))

    def _require_token(self, path: str, headers: dict[bytes, bytes]) -> None:
        if self._token and path not in OPEN_PATHS:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(token.strip(), self._token):
                raise RequestError("This server needs the header Authorization: Bearer TOKEN, with its token.", 401)

    async def _read(self, receive: Receive, headers: dict[bytes, bytes], pieces: list[bytes]) -> None:
        require_at_most(int(headers.get(b"content-length", 0)), limits.BODY_BYTES, "bytes")
        encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise RequestError("Content-Encoding may be gzip or deflate.", 415)
        self._require_room()
        unpacker, size, more = None if encoding == "identity" else zlib.decompressobj(32 + zlib.MAX_WBITS), 0, True
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while more:
                    if (message := await receive())["type"] == "http.disconnect":
                        raise ClientDisconnect
                    piece, more = message.get("body", b""), message.get("more_body", False)
                    pieces.append(unpacker.decompress(piece, limits.BODY_BYTES + 1 - size) if unpacker else piece)
                    size, self._bytes = size + len(pieces[-1]), self._bytes + len(pieces[-1])
                    require_at_most(
                        size + len(unpacker.unused_data if unpacker else ""), limits.BODY_BYTES, "bytes or more"
                    )
                    self._require_room()
        except TimeoutError:
            raise RequestError(f"The body took more than {limits.BODY_SECONDS} seconds to arrive.", 408) from None
        except zlib.error as error:
            raise RequestError(f"The body isn't {encoding}: {error}.") from None
        if unpacker and not unpacker.eof:
            raise RequestError(f"The body's {encoding} is cut short.")

    def _require_room(self) -> None:
        if self._requests > limits.OPEN_REQUESTS or self._bytes > limits.OPEN_BYTES:
            raise RequestError("The server's queue is full. Try again in a moment.", 503)
