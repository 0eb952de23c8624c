"""The errors that users are meant to read."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SIGNS_OF_DAMAGE = LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, StopIteration


class VelesError(Exception):
    """A mistake that the user can fix. The message starts with the unit it happened in."""

    where: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return f"{self.where}: {message}" if self.where else message


class BadFormatError(VelesError):
    """A wrong shape, type or value."""


class NoGradientError(BadFormatError):
    """A gradient is asked for through an operation that has none."""


class GraphError(VelesError):
    """Units that are linked in a way that can't run."""


class DeviceError(VelesError):
    """A device that is missing, too small, or can't build a kernel."""


class DivergenceError(VelesError):
    """A loss or a result that is no longer a finite number."""


class MismatchError(VelesError, AssertionError):
    """A check has failed: two results differ by more than rounding, or a kernel did what it may not."""

    def __init__(self, message: str, error: float = float("inf")) -> None:
        super().__init__(message)
        self.error = error


@contextmanager
def blame(unit: object) -> Iterator[None]:
    """Put the unit's name on errors that don't carry one yet."""
    try:
        yield
    except VelesError as error:
        error.where = error.where or (None if unit is None else str(unit))
        raise


@contextmanager
def distrusting(complaint: str) -> Iterator[None]:
    """Goes around code that takes what a file holds to be as it was written. Python's own errors get this message."""
    try:
        yield
    except _SIGNS_OF_DAMAGE as error:
        raise BadFormatError(f"{complaint} ({error!r}).") from None


ON_THE_COMMAND_LINE = ContextVar("on the command line", default=False)


def spelt(in_python: str, as_a_flag: str) -> str:
    """A setting as the reader of a message has to type it."""
    return as_a_flag if ON_THE_COMMAND_LINE.get() else in_python


def extra(module: str, name: str) -> Any:
    """Import what only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise VelesError(
            f"this needs {module.partition('.')[0]}. Install it with: pip install '.[{name}]', in a checkout."
        ) from None


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing if none is near."""
    import difflib

    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
