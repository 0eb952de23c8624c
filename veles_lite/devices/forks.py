"""OpenCL and CUDA drivers leave their threads behind in a fork, so a child that called them would hang."""

import os
from collections.abc import Callable

from veles_lite.devices.device import Candidate
from veles_lite.errors import DeviceError


class ForkGuard:
    """Knows in which process a driver has started, which it does when it first lists its devices."""

    def __init__(self, title: str) -> None:
        self._title, self._process = title, 0
        self._listed: list[Candidate] = []

    @property
    def inherited(self) -> bool:
        return self._process not in (0, os.getpid())

    def listing(self, find: Callable[[], list[Candidate]]) -> list[Candidate]:
        """A child gets its parent's list, so that it can say which devices it has to pass over."""
        if not self.inherited:
            self._listed, self._process = find(), os.getpid()
        return self._listed

    def check(self) -> None:
        if self.inherited:
            raise DeviceError(
                f"{self._title} was started before this process was forked, and can't work in it. Start processes "
                "with multiprocessing.get_context('spawn'), or use the device cpu."
            )
