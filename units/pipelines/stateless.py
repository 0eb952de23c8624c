"""Noticing that a `write` keeps a total of its own, which a resumed run would begin anew."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from veles_lite.errors import BadFormatError
from veles_lite.flow.variables import Variables
from veles_lite.units.training.settings_survey import SettingsSurvey

_WATCHED_CALLS = 16


class Stateless:
    """Calls the function, and raises from the time on that it changes a number. It may still collect results."""

    def __init__(self, write: Callable[[Any, Any], object]) -> None:
        self._write, self._variables = write, Variables([write])
        self._first, self._calls = self._numbers(), 0
        self._changed: str | None = None

    def __call__(self, item: Any, values: Any) -> object:
        returned = None if self._changed else self._write(item, values)
        self._calls += 1
        if self._changed is None and self._calls <= _WATCHED_CALLS:
            now = self._numbers()
            self._changed = next(
                (name for name, text in now.items() if self._first.setdefault(name, text) != text), None
            )
        if self._changed:
            raise BadFormatError(
                f"its write changes {self._changed} from item to item, which a resumed run would begin anew. "
                "Keep that in an OnHost stage, and start in another folder."
            )
        return returned

    def _numbers(self) -> dict[str, str]:
        entries: dict[str, str] = {}
        for name, value in self._variables.values().items():
            entries.update(SettingsSurvey(is_an_end=not isinstance(value, np.ndarray)).entries(name, value))
        return entries
