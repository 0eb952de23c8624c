"""A model's process, as the server sees it. See worker.py for the other end."""

from __future__ import annotations

import asyncio
import itertools
import logging
import multiprocessing
import socket
import time
from collections.abc import Callable
from typing import cast

from veles_lite.serving.connection import Request
from veles_lite.serving.lingering import LINGERING_SECONDS, yield_core
from veles_lite.serving.messages import Answer, Offer, Question, Unpacker, packed, refusal

Work = Callable[[socket.socket], None]
"""Loads a model and answers on this socket. It is pickled for the new process."""
_LOG = logging.getLogger("veles_lite.run")
_SECONDS_TO_END = 2


class ModelProcess(asyncio.Protocol):
    """Each model has its own, so neither its work nor a crash can hold up the server or another model."""

    def __init__(self, name: str, work: Work, wait_seconds: float, on_change: Callable[[], None]) -> None:
        self.name, self._work, self._wait_seconds, self._on_change = name, work, wait_seconds, on_change
        self.offer: Offer | None = None
        """None until the model has first been loaded."""
        self.is_ready = self.has_failed = self._is_stopped = False
        self.on_batch: Callable[[int], None] = lambda rows: None
        self._asked: dict[int, Request] = {}
        """Until the process replies, even if the client has left."""
        self._deadlines: dict[int, float] = {}
        self._outbox: list[tuple[int, Question | None]] = []
        self._numbers, self._last_heard = itertools.count(1), 0.0
        self.dropped_bytes = 0
        """Of the requests that have ended, but which the process may still hold."""

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        self._unpacker, self._loop = Unpacker(), asyncio.get_running_loop()
        with theirs:
            self._process = multiprocessing.get_context("spawn").Process(target=self._work, args=[theirs])
            self._process.start()
        await self._loop.create_connection(lambda: self, sock=ours)

    async def stop(self) -> None:
        self._is_stopped = True
        self._transport.abort()
        await asyncio.to_thread(self._process.join, _SECONDS_TO_END if self.is_ready or self.has_failed else 0)
        self._process.kill()
        self._process.join()

    @property
    def process_id(self) -> int:
        return self._process.pid or 0

    @property
    def exit_status(self) -> int | None:
        return self._process.exitcode

    def ask(self, request: Request, question: Question) -> None:
        now, request.number = time.monotonic(), next(self._numbers)
        if not self._asked:
            self._last_heard = now
        self._asked[request.number], self._deadlines[request.number] = request, now + self._wait_seconds
        self._send(request.number, question)

    def drop(self, request: Request) -> None:
        """Nobody wants its answer any more."""
        if self._deadlines.pop(request.number, None) is not None:
            self.dropped_bytes += request.size
            self._send(request.number, None)

    def check_time(self, now: float) -> None:
        is_stuck = self._asked and now - self._last_heard > self._wait_seconds
        late = [self._asked[number] for number, deadline in self._deadlines.items() if now > deadline]
        for request in late:
            cause = f"{self.name} got no further with the request in {self._wait_seconds:g} seconds."
            request.connection.answer(request, refusal(cause, 503))
        if is_stuck and self.is_ready:
            _LOG.warning("%s has been silent for %g seconds, the limit of --timeout.", self.name, self._wait_seconds)
            self._process.kill()

    def _send(self, number: int, question: Question | None) -> None:
        """All that arrives in one turn of the event loop goes over together."""
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append((number, question))

    def _flush(self) -> None:
        if self._outbox and not self._transport.is_closing():
            self._transport.write(packed(self._outbox))
        self._outbox.clear()
        if len(self._asked) == 1:
            self._linger(time.monotonic() + LINGERING_SECONDS)

    def _linger(self, end: float) -> None:
        if len(self._asked) == 1 and time.monotonic() < end:
            yield_core()
            self._loop.call_soon(self._linger, end)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        if self._is_stopped:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for message in self._unpacker.feed(data):
            if isinstance(message, Offer):
                self.offer, self.is_ready = message, message.ready
                self._on_change()
                continue
            batches, replies = message
            for rows in batches:
                self.on_batch(rows)
            for number, answer in replies:
                self._reply(number, answer)

    def _reply(self, number: int, answer: Answer | None) -> None:
        """No answer means that a part of the work is done."""
        if answer is None:
            if number in self._deadlines:
                self._deadlines[number] = self._last_heard + self._wait_seconds
        elif self._deadlines.pop(number, None) is None:
            self.dropped_bytes -= self._asked.pop(number).size
        else:
            request = self._asked.pop(number)
            request.connection.answer(request, answer)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._is_stopped:
            return
        was_ready, self.is_ready = self.is_ready, False
        self._outbox.clear()
        ended = refusal(f"The process of {self.name} has ended, and is starting again.", 503)
        for number in [*self._asked]:
            self._reply(number, ended)
        if was_ready:
            _LOG.warning("The process of %s has ended, so the model is loaded again.", self.name)
            self._process.kill()
            self._restarting = self._loop.create_task(self.start())
        else:
            self.has_failed = True
        self._on_change()
