"""What the server and a model's process tell each other, and how that crosses their socket."""

import pickle
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import orjson

Takes = Literal["images", "rows", "texts", "inputs"]
Headers = dict[bytes, bytes]
"""By their names in lower case."""

# These cross with every request, and plain tuples are pickled five times as fast as named ones.
Question = tuple[str, Headers, bytes]
"""The route ("infer" or "predict"), the headers and the body."""
Answer = tuple[int, bytes, bytes]
"""The status, the lines of its headers, and the body."""

JSON = b"Content-Type: application/json\r\n"
DROPPED: Answer = (499, b"", b"")
"""For a request whose client has left. It is never sent."""
_ADVICE = {401: b"WWW-Authenticate: Bearer\r\n", 503: b"Retry-After: 1\r\n"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Port:
    """An input or an output, as the metadata lists it. A free size is -1."""

    name: str
    datatype: str
    shape: Sequence[int]


@dataclass(frozen=True)
class Offer:
    """What the server's own routes tell about a model."""

    name: str
    ready: bool
    takes: Takes
    forecasts: bool
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    classes: Sequence[str] | None
    columns: Sequence[str]
    names_its_inputs: bool


def json_answer(content: object, status: int = 200) -> Answer:
    return status, JSON + _ADVICE.get(status, b""), orjson.dumps(content)


def refusal(message: str, status: int) -> Answer:
    return json_answer({"error": message.encode(errors="replace").decode()}, status)


def packed(message: object) -> bytes:
    content = pickle.dumps(message)
    return _LENGTH.pack(len(content)) + content


class Unpacker:
    """Both ends are our own processes. A client's bytes only ever lie inside a message, as bytes."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that are now whole."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(memoryview(buffer)[_LENGTH.size : end]))
            del buffer[:end]
        return messages
