"""Listening, starting the models meanwhile, and ending well."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Callable, Mapping

from veles_lite.addresses import is_loopback, listening_on, url_of
from veles_lite.errors import VelesError
from veles_lite.serving.connection import Connection, Connections
from veles_lite.serving.model_process import ModelProcess, Work
from veles_lite.serving.routes import Routes

try:
    from uvloop import run
except ImportError:  # it has no build for Windows
    from asyncio import run  # type: ignore[assignment]

_SECONDS_TO_FINISH, _BACKLOG = 60, 2048


def serve(works: Mapping[str, Work], host: str, port: int, token: str | None, wait_seconds: float) -> None:
    """Until SIGINT or SIGTERM, after which open requests are still answered."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with listening_on(host, port):
        listener = socket.create_server((host, port), family=family)
    url = url_of(host, listener.getsockname()[1])
    if not (token or is_loopback(host)):
        logging.getLogger("veles_lite.run").warning("Anyone who reaches %s can use it. Set VELES_LITE_TOKEN.", url)
    server = _Server(works, wait_seconds)
    handlers = {number: signal.signal(number, server.on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        with listener:
            run(server.run(listener, url, token))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    for model in server.models:
        if model.has_failed:
            raise VelesError(f"{model.name} can't be served: its process ended with the status {model.exit_status}.")
    signal.raise_signal(server.signals[0])


class _Server:
    def __init__(self, works: Mapping[str, Work], wait_seconds: float) -> None:
        self._changed, self.signals = asyncio.Event(), list[int]()
        self.models = [ModelProcess(name, work, wait_seconds, self._changed.set) for name, work in works.items()]
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connections: Connections | None = None

    def on_signal(self, number: int, _: object) -> None:
        self.signals.append(number)
        if self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._changed.set)

    async def run(self, listener: socket.socket, url: str, token: str | None) -> None:
        self._loop = asyncio.get_running_loop()
        for model in self.models:
            await model.start()
        try:
            if await self._until(lambda: all(model.offer for model in self.models)):
                await self._listen(listener, url, token)
        finally:
            await asyncio.gather(*(model.stop() for model in self.models))

    async def _listen(self, listener: socket.socket, url: str, token: str | None) -> None:
        self._connections = connections = Connections(Routes(self.models, token))
        loop = asyncio.get_running_loop()
        accepting = await loop.create_server(lambda: Connection(connections), sock=listener, backlog=_BACKLOG)
        print(f"Listening on {url}, and compiling kernels", flush=True)
        if await self._until(lambda: all(model.is_ready for model in self.models)):
            print(f"Ready: {', '.join(model.name for model in self.models)} on {url}", flush=True)
            await self._until(lambda: False)
        accepting.close()
        connections.close()
        deadline = time.monotonic() + _SECONDS_TO_FINISH
        while connections.open and time.monotonic() < deadline and len(self.signals) < 2:
            await asyncio.sleep(0.05)
            self._check_times()
        for connection in [*connections.open]:
            connection.abort()

    async def _until(self, holds: Callable[[], bool]) -> bool:
        """Keeps the time limits meanwhile. False if the server must end first."""
        while not (self.signals or any(model.has_failed for model in self.models)):
            if holds():
                return True
            timer = asyncio.get_running_loop().call_later(1, self._changed.set)
            await self._changed.wait()
            self._changed.clear()
            timer.cancel()
            self._check_times()
        return False

    def _check_times(self) -> None:
        if self._connections is not None:
            self._connections.sweep()
        for model in self.models:
            model.check_time(time.monotonic())
