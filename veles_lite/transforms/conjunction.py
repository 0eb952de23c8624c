"""Many checks as one Python function, in which each takes a few nanoseconds. A loop over them takes ten times that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any, Literal, NamedTuple


class Check(NamedTuple):
    reader: Callable[[], Any]
    relation: Literal["is", "=="]
    expected: Any


def conjunction(checks: Iterable[Check]) -> Callable[[], bool]:
    """A function that tells whether all readers give what is expected. It raises if an attribute is missing."""
    clauses, variables, attributes = [], dict[str, object](), dict[str, str]()
    for number, (reader, relation, expected) in enumerate(checks):
        variables[f"expected{number}"] = expected
        if attribute := _attribute_read_by(reader, expected):
            variables[f"holder{number}"], attributes[f"name{number}"] = attribute
            clauses.append(f"holder{number}.name{number} {relation} expected{number}")
        else:
            variables[f"reader{number}"] = reader
            clauses.append(f"reader{number}() {relation} expected{number}")
    # The names may come from a file, so they are put into the bytecode, and never into the text.
    code = _compiled(" and ".join(clauses) or "True")
    return FunctionType(code.replace(co_names=tuple(attributes.get(name, name) for name in code.co_names)), variables)


def _attribute_read_by(reader: Callable[[], Any], expected: object) -> tuple[object, str] | None:
    """The holder and the name, if the reader is a `getattr` that isn't expected to give its default."""
    if not isinstance(reader, functools.partial) or reader.func is not getattr:
        return None
    holder, name, *default = reader.args
    return None if default and default[0] is expected else (holder, str(name))


@functools.lru_cache(64)
def _compiled(expression: str) -> CodeType:
    code: CodeType = eval(f"lambda: {expression}").__code__
    return code
