"""A model's own process: it reads requests, runs them in batches, and writes their answers."""

import logging
import math
import selectors
import socket
import time
import zlib
from collections.abc import Callable
from contextlib import suppress

from veles_lite.array import Values
from veles_lite.data.noting import noting_warnings
from veles_lite.errors import BadFormatError, VelesError, blame
from veles_lite.models.model import Model
from veles_lite.serving import limits, plain, protocol
from veles_lite.serving.batching import Batcher, Job, Outcome
from veles_lite.serving.limits import RequestError, require_at_most
from veles_lite.serving.lingering import LINGERING_SECONDS, yield_core
from veles_lite.serving.messages import DROPPED, JSON, Answer, Headers, Question, Unpacker, packed, refusal
from veles_lite.serving.repeats import Repeats
from veles_lite.serving.served import Served

Writer = Callable[[dict[str, Values]], Answer]
_READ_BYTES = 2**16
# Requests are read ahead of their turn to fill batches, but decoded they may be far larger than they came.
_MOST_JOBS, _MOST_VALUES_AHEAD, _SECONDS_AHEAD = 256, 2**26, 0.02


def served_as(name: str, model: Model, most_steps: int = limits.STEPS) -> Served:
    if not hasattr(model, "session"):
        return Served(name, model, most_steps)
    from veles_lite.serving.served_onnx import ServedOnnx

    return ServedOnnx(name, model, most_steps)  # type: ignore[arg-type]


def work(served: Served, server: socket.socket) -> None:
    """Until the server closes the socket."""
    server.setblocking(True)
    with suppress(ConnectionError):
        server.sendall(packed(served.offer))
        with blame(served.name):
            served.warm_up()
        server.sendall(packed(served.offer))
        _Worker(served, server).run()


class _Worker:
    """Each request gets exactly one answer, also one that is dropped."""

    def __init__(self, served: Served, server: socket.socket) -> None:
        self._served, self._server, self._unpacker = served, server, Unpacker()
        self._batcher, self._repeats = Batcher(), Repeats()
        self._selector = selectors.DefaultSelector()
        self._selector.register(server, selectors.EVENT_READ)
        self._unread: dict[int, Question] = {}
        self._writers: dict[int, tuple[Writer, int]] = {}
        """Of the jobs, each with the count of its inputs' values."""
        self._values_ahead = 0
        self._batches: list[int] = []
        self._replies: list[tuple[int, Answer | None]] = []

    def run(self) -> None:
        while True:
            if self._batcher.jobs or self._unread:
                while self._selector.select(0):
                    self._receive()
            else:
                self._linger()
                self._receive()
            self._read_ahead()
            if self._batcher.jobs:
                self._send()
                rows, outcomes = self._batcher.step()
                self._batches.append(rows)
                self._replies += [(n, None if own is None else self._answer(n, own)) for n, own in outcomes]
            self._send()

    def _linger(self) -> None:
        end = time.perf_counter() + LINGERING_SECONDS
        while not self._selector.select(0) and time.perf_counter() < end:
            yield_core()

    def _send(self) -> None:
        if self._replies:
            self._server.sendall(packed((self._batches, self._replies)))
            self._batches, self._replies = [], []

    def _receive(self) -> None:
        if not (data := self._server.recv(_READ_BYTES)):
            raise ConnectionError
        for message in self._unpacker.feed(data):
            for number, question in message:
                if question is not None:
                    self._unread[number] = question
                elif self._unread.pop(number, None):
                    self._replies.append((number, DROPPED))
                elif self._batcher.jobs.pop(number, None):
                    self._take_writer(number)
                    self._replies.append((number, DROPPED))

    def _read_ahead(self) -> None:
        """It answers repeats at once, and makes jobs of the others."""
        end, unread, repeats = time.perf_counter() + _SECONDS_AHEAD, self._unread, self._repeats
        for number, question in [*unread.items()]:
            if repeats.is_full:
                break
            if not repeats.take(number, question):
                is_far_ahead = len(self._batcher.jobs) >= _MOST_JOBS or self._values_ahead > _MOST_VALUES_AHEAD
                if is_far_ahead or time.perf_counter() > end:
                    break
                self._read(number)
        for numbers, answers in repeats.run():
            if answers is None:
                for number in numbers:
                    self._read(number)
                continue
            self._batches.append(len(numbers))
            self._replies += zip(numbers, answers, strict=True)
            for number in numbers:
                del unread[number]

    def _read(self, number: int) -> None:
        question = self._unread.pop(number)
        try:
            with noting_warnings(known=None) as warnings:  # they go to the caller, and not to the log
                job, writer = (self._infer if question[0] == "infer" else self._predict)(question, warnings)
        except Exception as error:
            self._replies.append((number, _refusal_for(error)))
            return
        values = sum(math.prod(part.shape) for part in job.inputs.values())
        self._batcher.jobs[number], self._writers[number] = job, (writer, values)
        self._values_ahead += values

    def _infer(self, question: Question, warnings: list[str]) -> tuple[Job, Writer]:
        served, (_, headers, body) = self._served, question
        header_length = headers.get(protocol.HEADER_LENGTH)
        asked = protocol.read_inference(_inflated(headers, body), header_length, served.inputs, served.outputs)
        job = served.from_tensors(asked.inputs)

        def write(outputs: dict[str, Values]) -> Answer:
            answer = protocol.write_answer(served.name, asked, served.tensors_of(outputs), warnings)
            if job.is_as_sent and asked.id is None:
                self._repeats.learn(question, job, outputs, answer)
            return answer

        return job, write

    def _predict(self, question: Question, warnings: list[str]) -> tuple[Job, Writer]:
        served, (_, headers, body) = self._served, question
        asked = plain.read_question(served, headers.get(b"content-type", b""), _inflated(headers, body))
        return asked.job, lambda outputs: (200, JSON, plain.write_predictions(served, asked, outputs, warnings))

    def _answer(self, number: int, outcome: Outcome) -> Answer:
        writer = self._take_writer(number)
        try:
            return _refusal_for(outcome) if isinstance(outcome, Exception) else writer(outcome)
        except Exception as error:
            return _refusal_for(error)

    def _take_writer(self, number: int) -> Writer:
        writer, values = self._writers.pop(number)
        self._values_ahead -= values
        return writer


def _inflated(headers: Headers, body: bytes) -> bytes:
    encoding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    if encoding == "identity":
        return body
    if encoding not in ("gzip", "deflate"):
        raise RequestError("Content-Encoding may be gzip or deflate.", 415)
    unpacker = zlib.decompressobj(32 + zlib.MAX_WBITS)
    try:
        content = unpacker.decompress(body, limits.BODY_BYTES + 1)
    except zlib.error as error:
        raise RequestError(f"The body isn't {encoding}: {error}.") from None
    require_at_most(len(content), limits.BODY_BYTES, "bytes or more")
    if not unpacker.eof or unpacker.unused_data:
        raise RequestError(f"The body's {encoding} is cut short, or more follows it.")
    return content


def _refusal_for(error: Exception) -> Answer:
    if isinstance(error, RequestError):
        return refusal(str(error), error.status)
    if isinstance(error, BadFormatError):
        return refusal(str(error), 400)
    logging.getLogger("veles_lite.run").error("A request failed.", exc_info=error)
    return refusal(str(error) if isinstance(error, VelesError) else "The model failed. The server's log says how.", 500)
