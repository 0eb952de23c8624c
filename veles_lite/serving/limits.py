"""What a server takes, and how it refuses the rest."""

HEADER_BYTES = 32 * 2**10
BODY_BYTES = 16 * 2**20
ROWS = 1024
PIXELS = 50_000_000
"""Of all the images in one request."""
TEXT_CHARACTERS, CHARACTERS = 100_000, 2**22
"""Of one text, and of all in one request."""
STEPS = 8192
"""Of a sequence, by default."""
ANSWER_VALUES = 2**24

OPEN_REQUESTS, OPEN_BYTES = 512, 256 * 2**20
"""Of the requests that are arriving, waiting or running. Answers that aren't yet read may take as many bytes again."""
RESERVED_REQUESTS = 16
"""A model takes so many, within the bytes of one body, however many the others hold."""
PIPELINED_REQUESTS = 64
CONNECTIONS = 900
"""Most systems let a process have 1,024 open files."""

TRANSFER_SECONDS = 30
"""For a request to arrive, and for a client to read more of an answer."""
IDLE_SECONDS = 75
"""Longer than the minute for which most proxies keep a connection."""
WAIT_SECONDS = 60
"""For a model to get on with a request, by default."""


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"The request has {count:,} {what}, and the limit is {limit:,}.", 413)
