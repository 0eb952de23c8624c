"""Locks for objects that threads share."""

import _thread
import os
from typing import Any
from weakref import WeakSet


# Methods written in Python could be interrupted while they hold the lock.
class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock. It is free in a copy of its owner, and in a forked child, where other threads are gone."""

    def __init__(self) -> None:
        _LOCKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


_LOCKS: WeakSet[Lock] = WeakSet()


def _free_all() -> None:
    for lock in _LOCKS:
        if lock.acquire(blocking=False):
            lock.release()
        else:
            lock._at_fork_reinit()  # type: ignore[attr-defined]  # noqa: SLF001


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_all)
