"""HTTP/1.1 connections, on the parser httptools, with limits on all that a client can make them hold.

An ASGI server takes longer for a request than a small model does, and sets no limit on headers or on slow clients.
"""

from __future__ import annotations

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from email.utils import formatdate
from http import HTTPStatus
from typing import Protocol, cast

import httptools

from veles_lite.serving import limits
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.messages import DROPPED, Answer, Headers, refusal

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
# Closing a socket with unread bytes resets it, which would lose a refusal that is on its way.
_LINGERING_SECONDS = 5
_SMALL_ANSWER = 2**16


class Request:
    __slots__ = (
        "answer",
        "body",
        "connection",
        "headers",
        "is_last",
        "method",
        "model",
        "number",
        "route",
        "size",
        "start",
        "url",
    )

    def __init__(self, connection: Connection) -> None:
        self.connection, self.start = connection, time.monotonic()
        self.method = self.url = b""
        self.headers: Headers = {}
        self.body = bytearray()
        self.answer: Answer | None = None
        self.is_last = False
        """Whether the connection ends with its answer."""
        self.route = self.model = ""
        self.number = self.size = 0
        """In its model's queue: its key, and the bytes that it counts for."""


class Application(Protocol):
    """Each method may refuse by raising a `RequestError`."""

    def begin(self, request: Request) -> None:
        """The headers have come."""

    def grow(self, request: Request, count: int) -> None:
        """So many more bytes of the body have come."""

    def handle(self, request: Request) -> None:
        """All has come. Now or later, the request's connection must be given its answer."""

    def end(self, request: Request) -> None:
        """It has its answer, or its client has left."""


class Connections:
    """All that are open."""

    def __init__(self, application: Application) -> None:
        self.application, self.open = application, set[Connection]()
        self.is_closing = False
        self.sweep()

    def sweep(self) -> None:
        """Call it every second. A timer for each request would cost as much as parsing it."""
        self.date = f"Date: {formatdate(usegmt=True)}\r\n".encode()
        now = time.monotonic()
        for connection in [*self.open]:
            connection.check_time(now)

    def add(self, new: Connection) -> None:
        """The one that has been quiet for longest makes room, so a health check always gets in."""
        if len(self.open) >= limits.CONNECTIONS:
            min(self.open, key=lambda connection: (connection.awaits_a_model, connection.since)).abort()
        self.open.add(new)

    def close(self) -> None:
        """Each ends after the requests that it has begun."""
        self.is_closing = True
        for connection in [*self.open]:
            connection.check_time(time.monotonic())

    @property
    def unsent_bytes(self) -> int:
        return sum(connection.unsent_bytes for connection in self.open)


class Connection(asyncio.Protocol):
    def __init__(self, connections: Connections) -> None:
        self._all, self._application = connections, connections.application
        self._parser = httptools.HttpRequestParser(self)
        self._requests = deque[Request]()
        """Those whose answers aren't yet written, in order."""
        self._arriving: Request | None = None
        self._header_bytes = self._bytes_since_progress = self._last_unsent = 0
        self._is_parsing = self._is_deaf = self._has_ended = self._is_backed_up = False
        self.since = time.monotonic()
        """When it last got on with writing."""

    @property
    def awaits_a_model(self) -> bool:
        return any(request.number and request.answer is None for request in self._requests)

    @property
    def unsent_bytes(self) -> int:
        held = sum(len(request.answer[2]) for request in self._requests if request.answer)
        return held + self._transport.get_write_buffer_size()

    def answer(self, request: Request, answer: Answer) -> None:
        if request.answer is not None:
            return
        if len(answer[2]) > _SMALL_ANSWER and self._all.unsent_bytes > limits.OPEN_BYTES:
            answer = refusal("Too many answers are still unread. Try again in a moment.", 503)
        request.answer = answer
        self._application.end(request)
        request.body.clear()
        if not self._is_parsing:
            self._write()

    def check_time(self, now: float) -> None:
        unsent, quiet = self._transport.get_write_buffer_size(), now - self.since
        if unsent != self._last_unsent:
            self._last_unsent, self.since = unsent, now
        elif unsent:
            if quiet > limits.TRANSFER_SECONDS:
                self.abort()
        elif self._has_ended:
            if quiet > _LINGERING_SECONDS:
                self.abort()
        elif self._arriving:
            if now - self._arriving.start > limits.TRANSFER_SECONDS:
                self._fail(f"The request took more than {limits.TRANSFER_SECONDS} seconds to arrive.", 408)
        elif not self._requests and (quiet > limits.IDLE_SECONDS or self._all.is_closing):
            self._transport.close()

    def abort(self) -> None:
        self._all.open.discard(self)
        self._transport.abort()

    # asyncio calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._all.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.open.discard(self)
        self._drop_requests()

    def pause_writing(self) -> None:
        self._is_backed_up = True

    def resume_writing(self) -> None:
        self._is_backed_up = False
        self._write()

    def data_received(self, data: bytes) -> None:
        if self._is_deaf:
            return
        self._is_parsing = True
        self._bytes_since_progress += len(data)
        try:
            self._parse(data)
            # The parser gathers a header's line before it tells of it.
            self._require_short_headers(self._bytes_since_progress)
        except RequestError as error:
            self._fail(str(error), error.status)
        finally:
            self._is_parsing = False
        self._write()

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                raise error.__context__ or error from None
            except httptools.HttpParserError as error:
                raise RequestError(f"The request isn't HTTP/1.1: {error}.") from None

    def _without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with every request. The parser then skips the body, so it gets the head anew."""
        request = self._requests.pop()
        self._parser = httptools.HttpRequestParser(self)
        lines = (b"%b: %b\r\n" % header for header in request.headers.items() if header[0] != b"upgrade")
        return b"%b %b HTTP/1.1\r\n%b\r\n" % (request.method, request.url, b"".join(lines))

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._arriving = self._request = Request(self)
        self._requests.append(self._request)
        self._header_bytes = 0
        if len(self._requests) > limits.PIPELINED_REQUESTS:
            raise RequestError(f"A connection may have {limits.PIPELINED_REQUESTS} requests without answers.", 429)

    def on_url(self, part: bytes) -> None:
        self._request.url += part
        self._header_bytes += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._request.headers[name.lower()] = value.rstrip()
        self._header_bytes += len(name) + len(value) + len(b": \r\n")
        if self._header_bytes > limits.HEADER_BYTES:
            self._require_short_headers(self._header_bytes)

    def on_headers_complete(self) -> None:
        request, parser = self._request, self._parser
        self._require_short_headers(self._header_bytes)
        request.method = parser.get_method()
        if request.method == b"CONNECT":
            raise RequestError("This is no proxy.")
        if parser.should_upgrade():
            return
        request.is_last = not parser.should_keep_alive() or parser.get_http_version() != "1.1"
        require_at_most(int(request.headers.get(b"content-length", 0)), limits.BODY_BYTES, "bytes")
        try:
            self._application.begin(request)
        except RequestError as error:
            self.answer(request, refusal(str(error), error.status))
        if b"expect" in request.headers:
            if request.answer is not None:  # so the body may never come
                request.is_last = True
            elif len(self._requests) == 1 and not self._transport.is_closing():
                self._transport.write(_STATUS_LINES[100] + b"\r\n")

    def on_body(self, part: bytes) -> None:
        request, self._bytes_since_progress = self._request, 0
        if request.answer is None:
            request.body += part
            require_at_most(len(request.body), limits.BODY_BYTES, "bytes or more")
            self._application.grow(request, len(part))

    def on_message_complete(self) -> None:
        request, self._arriving, self._bytes_since_progress = self._request, None, 0
        if request.answer is None and not self._parser.should_upgrade():
            try:
                self._application.handle(request)
            except RequestError as error:
                self.answer(request, refusal(str(error), error.status))

    def _require_short_headers(self, count: int) -> None:
        if count > limits.HEADER_BYTES:
            raise RequestError(f"The request's headers have more than {limits.HEADER_BYTES:,} bytes.", 431)

    def _fail(self, message: str, status: int) -> None:
        """Refuses the request that is arriving, and hears no more. Earlier ones still get their answers."""
        request, self._arriving, self._is_deaf = self._arriving, None, True
        if request is None:
            self._requests.append(request := Request(self))
        request.is_last = True
        if request in self._requests:
            self.answer(request, refusal(message, status))
        else:  # it was refused by its headers
            self._end()

    def _write(self) -> None:
        requests, every = self._requests, self._all
        while requests and requests[0].answer and not self._is_backed_up and not self._transport.is_closing():
            status, headers, body = requests[0].answer
            request, self.since = requests.popleft(), time.monotonic()
            is_last = request.is_last or (every.is_closing and not requests)
            headers += b"Connection: close\r\n" if is_last else b""
            head = b"%b%b%bContent-Length: %d\r\n\r\n" % (_STATUS_LINES[status], every.date, headers, len(body))
            self._transport.write(head if request.method == b"HEAD" else head + body)
            if is_last:
                self._end()

    def _end(self) -> None:
        self._is_deaf, self._has_ended, self.since = True, True, time.monotonic()
        self._drop_requests()
        with suppress(OSError):  # the client has just left
            self._transport.write_eof()

    def _drop_requests(self) -> None:
        for request in self._requests:
            if request.answer is None:
                self._application.end(request)
                request.answer = DROPPED  # so that a late answer doesn't end it again
        self._requests.clear()
