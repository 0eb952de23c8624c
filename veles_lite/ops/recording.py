"""Watching the calls that a `forward` makes. A snapshot holds those, so that it needs no code of the user's.

They are calls of the public operations, which stay in every version. The graph under them may change.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

from veles_lite.trees import map_leaves

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])


class Watcher(Protocol):
    def saw(self, name: str, arguments: Sequence[object], options: dict[str, object], result: object) -> None: ...

    def looks_into(self, layer: object) -> bool:
        """Whether it is to see the calls that the layer makes, or only that of the layer."""

    def following(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What a loop or a transform is to call in place of this function. `saw` then gets that as the argument."""


class Noting(Protocol):
    def __call__(self, result: Result, /) -> Result: ...


WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher | None) -> Iterator[None]:
    token = WATCHER.set(watcher)
    try:
        yield
    finally:
        WATCHER.reset(token)


@contextmanager
def step(name: str, /, *arguments: object, **options: object) -> Iterator[Noting]:
    """What happens inside is one step. It gives a function to pass the step's result through."""
    watcher, results = WATCHER.get(), list[object]()

    def note(result: Result, /) -> Result:
        results.append(result)
        return result

    with watching(None):
        yield note
    if watcher is not None:
        watcher.saw(name, arguments, options, results[0] if results else None)


def call(layer: object, arguments: Sequence[object], keywords: dict[str, object]) -> AbstractContextManager[Noting]:
    watcher = WATCHER.get()
    if watcher is None or watcher.looks_into(layer):
        return nullcontext(lambda y: y)
    return step("call", layer, *arguments, **keywords)


def watched(name: str, function: Function) -> Function:
    @functools.wraps(function)
    def apply(*arguments: Any, **options: Any) -> Any:
        if (watcher := WATCHER.get()) is None:
            return function(*arguments, **options)
        arguments = tuple(_followed(watcher, item) for item in arguments)
        options = {key: _followed(watcher, item) for key, item in options.items()}
        with step(name, *arguments, **options) as note:
            return note(function(*arguments, **options))

    return cast(Function, apply)


def watch_all(module: ModuleType, prefix: str = "", unless: Sequence[str] = ()) -> dict[str, Callable[..., Any]]:
    """Puts watched functions in the place of a module's public ones, and gives them by their recorded names."""
    public = {name: getattr(module, name) for name in module.__all__ if name not in unless}
    functions = {name: watched(prefix + name, item) for name, item in public.items() if inspect.isfunction(item)}
    vars(module).update(functions)
    return {prefix + name: function for name, function in functions.items()}


def watched_as(
    transform: Callable[..., Any], function: Callable[..., Any], **settings: object
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator for what `transform(function, **settings)` gives, which makes each call of that one step."""

    def decorate(transformed: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(transformed)
        def apply(*arguments: Any, **keywords: Any) -> Any:
            if (watcher := WATCHER.get()) is None:
                return transformed(*arguments, **keywords)
            followed = watcher.following(function)
            with step(transform.__name__, followed, *without_functions((arguments, keywords)), **settings) as note:
                return note(transform(followed, **settings)(*arguments, **keywords))

        return apply

    return decorate


def without_functions(arguments: Any) -> Any:
    """Those that a followed function is given. What it does with a function or a layer is among its own steps."""
    return map_leaves(lambda leaf: None if callable(leaf) else leaf, arguments)


def _followed(watcher: Watcher, argument: object) -> object:
    return watcher.following(argument) if callable(argument) and not isinstance(argument, type) else argument
