"""`jit`: a Python function, compiled for each form of its arguments."""

from __future__ import annotations

import functools
import inspect
import zlib
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from types import MethodType
from typing import Any, overload
from weakref import WeakKeyDictionary

import numpy as np

from veles_lite import settings
from veles_lite.array import TRACE, Array
from veles_lite.compiler.memory import Arena
from veles_lite.compiler.options import Options
from veles_lite.compiler.precision import Precision, TrainingPrecision, default_float, require_precision
from veles_lite.devices.cpu.calls import Shortcut
from veles_lite.devices.device import Device
from veles_lite.errors import BadFormatError
from veles_lite.kernels.program import Program
from veles_lite.locks import Lock
from veles_lite.selection import shared_device, with_fallback
from veles_lite.transforms.arguments import Input, as_output, flatten, has_doubles, is_run_time
from veles_lite.transforms.cache import Cache, Compiled
from veles_lite.transforms.calls import Caller
from veles_lite.transforms.results import Result
from veles_lite.transforms.tracing import Reader, Trace, current_trace, key_drawer
from veles_lite.trees import leaves_of, map_leaves

_KEYWORDS = object()
_DRAWS = WeakKeyDictionary[object, Array]()
ON_CALL: ContextVar[Callable[[Function, Any], None] | None] = ContextVar("on call", default=None)
"""For checks: it gets each function that is called, with its arguments and keywords."""


class Function:
    """What `jit` gives. Threads take turns at it."""

    _shortcuts: tuple[Shortcut, ...] = ()

    def __init__(
        self,
        function: Callable[..., Any],
        device: Device | str = "auto",
        precision: Precision = "float32",
        seed: int = 0,
        *,
        fuse: bool = True,
        shares_memory: bool = True,
        gives_numpy: bool = False,
        name: object = None,
    ) -> None:
        """Without `shares_memory`, what it computes stays, for the positions of its trace after the first.

        With `gives_numpy`, its results are numpy arrays that the caller may change.
        """
        functools.update_wrapper(self, function, updated=())
        self.function, self.device, self.precision, self.fuse = function, device, precision, fuse
        self.name = name or getattr(function, "__name__", "A jit function")
        self.lock, self.programs = Lock(), Cache[Caller](self.name)
        self._gives_numpy = gives_numpy
        self._modes = WeakKeyDictionary[object, bool]()
        self._seed, self.draws, self._shares_memory = seed, Array.zeros([1], np.int32), shares_memory and fuse

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        if TRACE.get() is not None:
            return self._inline(arguments, keywords)
        return self.call(arguments, keywords)

    __call__ = _call
    """From the first shortcut on, this is devices/cpu/shortcuts.c. It leaves to `_call` what no shortcut serves."""

    def call(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Outside any trace."""
        if (note := ON_CALL.get()) is not None:
            note(self, (arguments, keywords))
        key: list[Any] = []
        leaves: list[Any] = []
        flatten(arguments, key, leaves)
        if keywords:
            key.append(_KEYWORDS)
            flatten((keywords,), key, leaves)
        with self.lock:
            program = self.programs.find(key) or self._compile(key, leaves, (arguments, keywords))
            return program.recorded.run(program, leaves)

    def run_later_position(self, position: int) -> None:
        """Continue the last call, as a backward pass does."""
        with self.lock:
            program = next(iter(self.programs))
            program.recorded.publish()
            for step in program.executable.steps(position):
                step.run()

    def __get__(self, instance: object, owner: type) -> Any:
        """As a method."""
        return self if instance is None else MethodType(self, instance)

    def __getstate__(self) -> dict[str, Any]:
        """A copy compiles anew."""
        return vars(self) | {"programs": Cache[Caller](self.name), "_modes": {**self._modes}, "_shortcuts": ()}

    def __repr__(self) -> str:
        return f"<jit of {self.name}>"

    def _inline(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        trace = current_trace()
        assert trace is not None
        trace.guards.follow(self.function)
        return self.function(*arguments, **keywords)

    def _compile(self, key: object, leaves: list[Any], given: Any) -> Compiled[Caller]:
        for leaf in leaves_of(given):
            if not is_run_time(leaf) and not isinstance(leaf, Hashable):
                raise BadFormatError(
                    f"{self.name}: an argument is a {type(leaf).__name__}, which is neither an array nor hashable. "
                    "Pass its parts in a tuple or a dict."
                )

        def compile_on(device: Device) -> None:
            options = Options(device, self.fuse, default_float(self.precision, device), precision=self.precision)
            program = self.programs.compile(key, options, functools.partial(self._record, leaves, given))
            arguments = {feed.array for feed in program.recorded.inputs}
            for step in program.executable.steps(0):
                if isinstance(step, Program):
                    step.keep_packed_weights(lambda array: not (array in arguments or array.is_temporary))
            program.executable.bind([[0]], Arena() if self._shares_memory else None)
            program.recorded.prepare(program)
            self.programs.keep(program)
            self._update_shortcuts(program, *given)
            self.device = device

        for program in reversed([*self.programs]):
            if program.recorded.was_used_natively():
                self.programs.note_use(program)
        with_fallback(shared_device(self.device), compile_on)
        return next(iter(self.programs))

    def _update_shortcuts(self, new: Compiled[Caller], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """A trace may have changed what the other programs' guards expect."""
        native = None if keywords or ON_CALL.get() else new.recorded.open_shortcut(arguments)
        if native and inspect.isfunction(Function.__call__):
            Function.__call__ = native.call_operator_for(Function)  # type: ignore[method-assign]
            Result.__array__ = native.array_method_for(Result)
        self._shortcuts = tuple(filter(None, (program.recorded.shortcut(program) for program in self.programs)))

    def _record(self, leaves: list[Any], given: Any, trace: Trace) -> Caller:
        trace.guards.follow(self.function)
        trace.guards.watch_flags()
        trace.modes = self._modes
        trace.has_doubles |= has_doubles(leaves)  # which saves tracing it again
        trace.reader = Reader(trace, key_drawer(trace, self._generator, lambda: self.draws))
        with trace.at():
            inputs = [Input(trace, leaf) for leaf in leaves]
            values = (feed.value for feed in inputs)

            def traced(leaf: object) -> object:
                if is_run_time(leaf):
                    return next(values)
                trace.guards.follow(leaf)
                return leaf

            arguments, keywords = map_leaves(traced, given)
            results = self.function(*arguments, **keywords)
            results = map_leaves(lambda leaf: as_output(trace, leaf, self._gives_numpy), results)
        return Caller(inputs, results, gives_numpy=self._gives_numpy)

    def _generator(self, *counters: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, zlib.crc32(str(self.name).encode()), len(counters), *counters])


def transformed(wrapper: Callable[..., Any]) -> Function:
    """For what `grad` or `vmap` makes of a function. Written inside a loop, `grad(f)(x)` must still draw anew."""
    compiled, inner = Function(wrapper), inspect.unwrap(wrapper)
    inner = getattr(inner, "func", inner)
    compiled.draws = _DRAWS.setdefault(getattr(inner, "__code__", type(inner)), compiled.draws)
    return compiled


@overload
def jit(
    function: Callable[..., Any],
    *,
    device: Device | str = ...,
    precision: TrainingPrecision = ...,
    seed: int = ...,
    debug_nans: bool = ...,
) -> Function: ...
@overload
def jit(
    *, device: Device | str = ..., precision: TrainingPrecision = ..., seed: int = ..., debug_nans: bool = ...
) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    device: Device | str = "auto",
    precision: TrainingPrecision = "float32",
    seed: int = 0,
    debug_nans: bool = False,
) -> Any:
    """Compile a function that is written in `veles_lite.ops`, for each form of its arguments.

    Arguments and results are arrays, or tuples, lists and dicts of them. Results are `Array`s that stay on the device.
    A float is a run-time argument. Ints, bools, text, None and layers choose a program. Layers, optimizers and `Array`s
    that it reaches are read at each call, and updated in place. Its own random draws follow from its name and `seed`.
    With `debug_nans`, a call that makes NaN or an infinity raises an error that names the operation and its line.

    Examples:
        >>> @jit
        ... def scaled_sum(x, factor):
        ...     return factor * x.sum()
        >>> float(scaled_sum(np.ones(3, np.float32), 0.5))
        1.5
    """
    require_precision(precision, training=True)
    kind = Function
    if debug_nans:
        from veles_lite.transforms.nans.checked import CheckedFunction  # which imports this module

        kind = CheckedFunction
    compiled = functools.partial(kind, device=device, precision=precision, seed=settings.integer("seed", seed, 0))
    if function is not None and not callable(function):
        raise BadFormatError(f"jit takes a function, not {function!r}. Name a device as jit(device=...).")
    return compiled if function is None else compiled(function)
