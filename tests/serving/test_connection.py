"""HTTP over real sockets, before an application that echoes. The tests move the clock."""

import asyncio
import http.client
import importlib
import socket
import struct
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from tests.serving.servers import until
from veles_lite.serving import limits
from veles_lite.serving.connection import Connection, Connections
from veles_lite.serving.limits import RequestError

GET = b"GET / HTTP/1.1\r\n\r\n"


class Echo:
    def __init__(self):
        self.held, self.left, self.ended = [], [], []

    def begin(self, request):
        if request.url == b"/forbidden":
            raise RequestError("no", 401)

    def grow(self, request, count):
        pass

    def handle(self, request):
        if request.url == b"/held":
            request.number = 1
            self.held.append(request)
        else:
            request.connection.answer(request, (200, b"", bytes(2**25 if request.url == b"/large" else request.body)))

    def end(self, request):
        self.ended.append(request)
        if request.answer is None:
            self.left.append(request.url)


@pytest.fixture(params=["asyncio", *["uvloop"] * (sys.platform != "win32")])
def site(request):
    loop, connections, clients = (
        importlib.import_module(request.param).new_event_loop(),
        Connections(echo := Echo()),
        [],
    )
    server = loop.run_until_complete(loop.create_server(lambda: Connection(connections), "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever)).start()

    def call(function):
        async def called():
            return function()

        return asyncio.run_coroutine_threadsafe(called(), loop).result()

    def connect(data=b""):
        clients.append(client := socket.create_connection(server.sockets[0].getsockname(), 30))
        client.sendall(data)
        return client

    def after(seconds):
        call(lambda: [connection.check_time(time.monotonic() + seconds) for connection in [*connections.open]])

    yield SimpleNamespace(connect=connect, after=after, call=call, echo=echo, all=connections)
    for client in clients:
        client.close()
    until(lambda: not connections.open)
    call(server.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def answer_on(client, method="GET"):
    """It reads no further than the answer goes."""
    unbuffered = SimpleNamespace(makefile=lambda mode: client.makefile(mode, 0))
    (response := http.client.HTTPResponse(unbuffered, method=method)).begin()
    return response.status, b"".join(iter(lambda: response.read(2**20), b""))


def post(body, path=b"/", more=b""):
    return b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (path, more, len(body), body)


def test_a_request_may_come_in_any_pieces(site):
    chunked = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n1\r\nc\r\n0\r\n\r\n"
    client = site.connect()
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for byte in post(b"one") + chunked:
        client.send(bytes([byte]))
        site.call(lambda: None)
    assert [answer_on(client), answer_on(client)] == [(200, b"one"), (200, b"abc")]


def test_answers_keep_the_order_of_their_requests(site):
    head = b"HEAD /forbidden HTTP/1.1\r\n\r\n"
    client = site.connect(post(b"", b"/held") + post(b"unread", b"/forbidden") + head + post(b"last"))
    until(lambda: site.echo.held)
    site.call(lambda: site.echo.held[0].connection.answer(site.echo.held[0], (200, b"", b"first")))
    answers = [answer_on(client, method) for method in ("POST", "POST", "HEAD", "POST")]
    assert answers == [(200, b"first"), (401, b'{"error":"no"}'), (401, b""), (200, b"last")]


def test_an_offer_of_another_protocol_is_passed_over(site):
    client = site.connect(post(b"body", more=b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n") + post(b"2"))
    assert [answer_on(client), answer_on(client)] == [(200, b"body"), (200, b"2")]


def test_a_client_that_asks_first_is_told_whether_to_send(site):
    client = site.connect(post(b"ab", more=b"Expect: 100-continue\r\n")[:-2])
    assert client.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
    client.sendall(b"ab")
    assert answer_on(client) == (200, b"ab")
    client.sendall(post(b"ab", b"/forbidden", b"Expect: 100-continue\r\n")[:-2])
    assert (answer_on(client)[0], client.recv(1)) == (401, b"")


CHUNKED = b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST = {
    "HTTP/1.0": (b"GET / HTTP/1.0\r\n\r\n", 200),
    "close": (b"GET / HTTP/1.1\r\nConnection: close\r\n\r\n" + GET, 200),
    "no HTTP": (b"\x16\x03\x01 hello", 400),
    "two lengths": (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
    "a tunnel": (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
    "an endless header": (b"GET / HTTP/1.1\r\nNote: " + b"a" * 2**22, 431),
    "many headers": (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 2**13 + b"\r\n", 431),
    "a long URL": (b"GET /" + b"a" * limits.HEADER_BYTES + b" HTTP/1.1\r\n\r\n", 431),
    "an endless trailer": (CHUNKED + b"0\r\nNote: " + b"a" * 2**22, 431),
    "a long body": (post(bytes(limits.BODY_BYTES + 1)), 413),
    "many chunks": (CHUNKED + b"100000\r\n%b\r\n" % bytes(2**20) * 17, 413),
}


@pytest.mark.parametrize("name", LAST)
def test_the_last_answer_arrives_before_the_connection_ends(site, name):
    data, status = LAST[name]
    client = site.connect(data)
    assert (answer_on(client)[0], client.recv(1)) == (status, b"")
    site.after(10)
    until(lambda: not site.all.open)


def test_a_request_ends_once_though_it_is_answered_after_its_connection(site):
    site.connect(b"GET /held HTTP/1.0\r\nConnection: keep-alive\r\n\r\n" * 2)
    until(lambda: len(site.echo.held) == 2)
    site.call(lambda: [request.connection.answer(request, (503, b"", b"")) for request in site.echo.held])
    assert site.echo.ended == site.echo.held


@pytest.mark.parametrize("size", [1, 2**20])
@pytest.mark.parametrize("resets", [False, True])
def test_a_client_may_leave_just_before_its_last_answer(site, resets, size):
    """An error would reach the model's connection, and with it every other client's request."""
    client = site.connect(post(b"", b"/held", b"Connection: close\r\n"))
    until(lambda: site.echo.held)
    (request,) = site.echo.held
    client.setsockopt(
        socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH" if sys.platform == "win32" else "ii", resets, 0)
    )

    def leave_and_answer():
        client.close()
        request.connection.answer(request, (200, b"", bytes(size)))

    site.call(leave_and_answer)
    until(lambda: not site.all.open)
    assert site.echo.ended == [request]


def test_a_flood_of_requests_is_cut_off(site):
    client = site.connect(post(b"", b"/held") + GET * 1000)
    until(lambda: site.echo.held)
    site.call(lambda: site.echo.held[0].connection.answer(site.echo.held[0], (200, b"", b"")))
    statuses = [answer_on(client)[0] for _ in range(limits.PIPELINED_REQUESTS + 1)]
    assert (statuses, client.recv(1)) == ([200] * limits.PIPELINED_REQUESTS + [429], b"")


def test_slow_and_idle_clients_are_let_go_but_not_those_that_wait(site):
    silent, idle, waiting = site.connect(), site.connect(GET), site.connect(post(b"", b"/held"))
    slow = [site.connect(data) for data in (b"GET / HT", post(b"abc")[:-1])]
    assert answer_on(idle)[0] == answer_on(site.connect(GET))[0] == 200
    site.after(limits.TRANSFER_SECONDS - 5)
    assert len(site.all.open) == 6
    site.after(limits.TRANSFER_SECONDS + 1)
    assert [answer_on(client)[0] for client in slow] == [408, 408]
    site.after(limits.IDLE_SECONDS + 1)
    assert silent.recv(1) == idle.recv(1) == b""
    until(lambda: len(site.all.open) == 1)
    waiting.close()
    until(lambda: site.echo.left == [b"/held"])


def test_unread_answers_take_bounded_memory_and_time(site, monkeypatch):
    monkeypatch.setattr(limits, "OPEN_BYTES", 2**20)
    site.connect(post(b"", b"/large"))
    until(lambda: site.call(lambda: site.all.unsent_bytes))
    reader = site.connect(post(b"", b"/large") + post(b"small"))
    assert [answer_on(reader)[0], answer_on(reader)] == [503, (200, b"small")]

    def is_let_go(waits=iter(range(0, 10**6, limits.TRANSFER_SECONDS + 1))):  # noqa: B008
        site.after(next(waits))
        return not site.call(lambda: site.all.unsent_bytes)

    until(is_let_go)
    assert answer_on(site.connect(post(b"", b"/large"))) == (200, bytes(2**25))


def test_the_quietest_connection_makes_room(site, monkeypatch):
    monkeypatch.setattr(limits, "CONNECTIONS", 2)
    site.connect(post(b"", b"/held"))
    until(lambda: site.echo.held)
    assert answer_on(idle := site.connect(GET))[0] == answer_on(site.connect(GET))[0] == 200
    assert (idle.recv(1), site.echo.left) == (b"", [])
