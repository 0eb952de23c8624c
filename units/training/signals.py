"""Holding SIGINT and SIGTERM back until a step has ended and is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class HeldSignals:
    """`number` is that of a signal that waits, or 0. A second one acts at once."""

    def __init__(self) -> None:
        self.number = 0
        self._handlers: dict[int, Any] = {}

    @contextmanager
    def holding(self) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._handlers[number] = signal.signal(number, self._hold)
        try:
            yield
        finally:
            self.release()

    def release(self) -> None:
        """The one that waits acts now."""
        while self._handlers:
            signal.signal(*self._handlers.popitem())
        number, self.number = self.number, 0
        if number:
            signal.raise_signal(number)

    def _hold(self, number: int, frame: object) -> None:
        again, self.number = self.number, number
        if again:
            self.release()
