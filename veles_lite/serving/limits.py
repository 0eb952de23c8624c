"""What a server takes, and how it refuses the rest."""

BODY_BYTES = 16 * 2**20
ROWS = 1024
PIXELS = 50_000_000
"""Of all the images in one request."""
ANSWER_VALUES = 2**24
OPEN_REQUESTS, OPEN_BYTES = 512, 256 * 2**20
"""Of the requests that are arriving, waiting or running."""
BODY_SECONDS = 30


class RequestError(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RequestError(f"The request has {count:,} {what}, and the limit is {limit:,}.", 413)
