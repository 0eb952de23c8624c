"""`name=value` arguments, read by the types of a function's parameters."""

import ast
import contextlib
import inspect
import math
import re
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from veles_lite.errors import BadFormatError, suggest

_ENCLOSED = re.compile(r"\(([^()]|\([^()]*\))*\)|\[([^\[\]]|\[[^\[\]]*\])*\]")
"""A list in one pair of brackets, whose items may have their own."""
_FLAGS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
_WORDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    type(None): "none",
}


def settings_of(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def parse_settings(function: Callable[..., object], arguments: Sequence[str]) -> dict[str, object]:
    return {name: converted(function, name, text) for name, text in named_texts(function, arguments)}


def named_texts(function: Callable[..., object], arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    known, given = settings_of(function), set()
    offer = f"The settings are: {', '.join(known)}." if known else "This workflow has no settings."
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or not name:
            raise BadFormatError(f"{argument!r} is not a setting. Write name=value, with no spaces. {offer}")
        name = name.replace("-", "_")
        if name not in known:
            option = (
                f" Did you mean --{name}?" if name in ("device", "seed", "out", "resume", "trials", "label") else ""
            )
            raise BadFormatError(f"There is no setting {name!r}.{option or suggest(name, known)} {offer}")
        if name in given:
            raise BadFormatError(f"{name} is given twice.")
        given.add(name)
        yield name, text
    for name, parameter in known.items():
        if parameter.default is parameter.empty and name not in given:
            raise BadFormatError(f"The setting {name!r} has no default. Add {name}=VALUE.")


def converted(function: Callable[..., object], name: str, text: str) -> Any:
    kind = _type_of(settings_of(function)[name], function)
    try:
        return _convert(text, kind)
    except (ValueError, KeyError):
        choices = map(str, typing.get_args(kind)) if typing.get_origin(kind) is typing.Literal else ()
        raise BadFormatError(f"{name} must be {_in_words(kind)}, not {text!r}.{suggest(text, choices)}") from None


def as_text(value: object) -> str:
    """A value as it is typed on the command line."""
    return f"[{','.join(map(as_text, value))}]" if isinstance(value, list | tuple) else str(value)


def takes_several(function: Callable[..., object], name: str) -> bool:
    kind = _type_of(settings_of(function)[name], function)
    return any((typing.get_origin(one) or one) in (tuple, list, Sequence) for one in (kind, *typing.get_args(kind)))


def _type_of(parameter: inspect.Parameter, function: Callable[..., object]) -> Any:
    if isinstance(parameter.annotation, str):
        with contextlib.suppress(NameError):  # imported for type checkers only
            return eval(parameter.annotation, inspect.unwrap(function).__globals__)
    elif parameter.annotation is not parameter.empty:
        return parameter.annotation
    default = parameter.default
    if isinstance(default, tuple | list) and default:
        return types.GenericAlias(type(default), (type(default[0]), ...))
    return Any if default is None or default is parameter.empty else type(default)


def _convert(text: str, kind: Any) -> object:
    origin, members = typing.get_origin(kind) or kind, typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        # Any text is a str, so that comes last.
        for member in sorted(members, key=lambda member: member in (str, Path)):
            try:
                return _convert(text, member)
            except (ValueError, KeyError):
                continue
        raise ValueError(text)
    if origin is typing.Literal:
        return {str(member): member for member in members}[text]
    if origin in (tuple, list, Sequence):
        listed = text.strip()
        listed = listed[1:-1] if _ENCLOSED.fullmatch(listed) else listed
        items = [item.strip() for item in listed.split(",") if item.strip()]
        fixed = origin is tuple and members and ... not in members
        kinds = members if fixed else [members[0] if members else Any] * len(items)
        return (list if origin is list else tuple)(_convert(*pair) for pair in zip(items, kinds, strict=True))
    if kind is type(None):
        return {"none": None}[text.lower()]
    if kind is bool:
        return _FLAGS[text.lower()]
    if kind is float and not math.isfinite(float(text)):
        raise ValueError(text)
    if kind in (int, float, str):
        return kind(text)
    if isinstance(kind, type) and issubclass(kind, Path):
        return Path(text).expanduser()
    if kind is not Any:
        raise BadFormatError(f"A setting of type {_in_words(kind)} can't be given on the command line.")
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _in_words(kind: Any) -> str:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_in_words, members))
    if origin is typing.Literal:
        return "one of " + ", ".join(map(str, members))
    if origin in (tuple, list, Sequence) and members:
        count = f"{len(members)} " if origin is tuple and ... not in members else ""
        return f"{count}values with commas between them, each {_in_words(members[0])}"
    return _WORDS.get(kind) or str(getattr(kind, "__name__", kind))
