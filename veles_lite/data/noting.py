"""Collecting the warnings about data, for a report or for a server's answer."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_NOTES: ContextVar[tuple[tuple[list[str], Sequence[str] | None], ...]] = ContextVar("notes", default=())


@contextmanager
def noting_warnings(known: Sequence[str] | None = ()) -> Iterator[list[str]]:
    """Those that this thread logs meanwhile. The `known` ones aren't shown again, and with None, none is shown."""
    warnings: list[str] = []
    token = _NOTES.set((*_NOTES.get(), (warnings, known)))
    try:
        yield warnings
    finally:
        _NOTES.reset(token)


def _note(record: logging.LogRecord) -> bool:
    for warnings, _ in _NOTES.get():
        warnings.append(record.getMessage())
    return all(known is not None and record.getMessage() not in known for _, known in _NOTES.get())


logging.getLogger("veles_lite.data").addFilter(_note)
