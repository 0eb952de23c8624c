"""The `jit` functions that a workflow's units call, each with the arguments of one of its calls."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from veles_lite.array import Array
from veles_lite.flow.workflow import Workflow
from veles_lite.testing.functions import OpsFunction
from veles_lite.testing.subject import Run
from veles_lite.transforms.function import ON_CALL, Function
from veles_lite.trees import leaves_of, map_leaves, with_leaves

_MOST_CALLS = 100


class _Enough(BaseException):
    """Ends the run, past any handler of the user's."""


class JitCalls:
    """The workflow runs on numpy until it has made a few calls, so that optimizers are past their first step."""

    def __init__(self, flow: Workflow, firings: int) -> None:
        self._count, last_calls = 0, dict[object, tuple[Function, Any]]()

        def note(function: Function, given: Any) -> None:
            code = getattr(function.function, "__code__", function)  # a unit may call `jit` at each firing
            last_calls[code] = function, map_leaves(lambda leaf: np.array(leaf) if _is_an_array(leaf) else leaf, given)
            self._count += 1
            if self._count > _MOST_CALLS:
                raise _Enough

        flow.initialize("numpy")
        token = ON_CALL.set(note)
        try:
            with suppress(_Enough), redirect_stdout(io.StringIO()):
                flow.run()
        finally:
            ON_CALL.reset(token)
        self._subjects = [
            (OpsFunction(_of_its_arrays(function, given), firings, 0, with_gradients=False), _arrays_in(given))
            for function, given in last_calls.values()
        ]
        names = [subject.name for subject, _ in self._subjects]
        for place, (subject, _) in enumerate(self._subjects):
            if names.count(subject.name) > 1:
                subject.name += f" {place + 1}"

    def observe(self, run: Run) -> None:
        for subject, inputs in self._subjects:
            subject.observe(replace(run, inputs=inputs))


def _of_its_arrays(function: Function, given: Any) -> Callable[..., Any]:
    """With its other arguments fixed, and the arrays as keywords."""

    def call(**arrays: Any) -> Any:
        arguments, keywords = with_leaves(given, (arrays[name] for name in sorted(arrays, key=int)), _is_an_array)
        return function(*arguments, **keywords)

    call.__name__ = str(function.name)
    return Function(call, precision=function.precision)


def _arrays_in(given: Any) -> dict[str, Any]:
    return {str(place): leaf for place, leaf in enumerate(filter(_is_an_array, leaves_of(given)))}


def _is_an_array(leaf: object) -> bool:
    return isinstance(leaf, np.ndarray | Array)
