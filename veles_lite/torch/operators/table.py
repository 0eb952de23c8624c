"""The table of operators, and how its functions are called.

A function takes the arguments of ATen's schema: by position all that may be positional, and the others as keywords
where they differ from their defaults. So a keyword that it lacks makes the node unsupported. What only places a result
(`dtype`, `device`, `memory_format` and the like) is left out. Instead, a function with the keyword `dtype` gets the
type of its first result. Results are converted to PyTorch's types afterwards. Of several results, one that the
function doesn't have is None, and then the graph mustn't use it.

To add an operator, write its function in the file of its family. One whose decomposition is right and fast needs none.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from veles_lite import ops
from veles_lite.errors import BadFormatError
from veles_lite.ops.graph import DType, Value
from veles_lite.ops.pending import under_transpose

Compute = Callable[..., Any]
Function = TypeVar("Function", bound=Compute)

OPERATORS: dict[str, Compute] = {}
"""By a name for all overloads, such as "add", or for one, such as "max.dim"."""


class UnsupportedError(BadFormatError):
    """An operator, or an argument of one, that the table doesn't take. Its text follows the operator's name."""


def computes(names: str) -> Callable[[Function], Function]:
    def register(compute: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names.split(), compute))
        return compute

    return register


def refuse(condition: object, what: str) -> None:
    if condition:
        raise UnsupportedError(what)


def has_operator(name: str) -> bool:
    return not name.endswith(".python") and (name in OPERATORS or name.partition(".")[0] in OPERATORS)


def computed(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], dtypes: Any) -> Any:
    refuse(not has_operator(name), name)
    compute = OPERATORS.get(name) or OPERATORS[name.partition(".")[0]]
    if _takes_its_type(compute):
        kwargs = {**kwargs, "dtype": dtypes[0] if isinstance(dtypes, list) else dtypes}
    return _typed(compute(*args, **kwargs), dtypes)


def converted(x: Any, dtype: DType) -> Value:
    """A tensor or a number in this type."""
    if not isinstance(x, Value):
        return ops.astype(x, dtype)
    y: Value = x if x.dtype == dtype and not x.weak else under_transpose(lambda x: ops.astype(x, dtype), [x])
    return y


@functools.cache
def _takes_its_type(compute: Compute) -> bool:
    parameter = inspect.signature(compute).parameters.get("dtype")
    return parameter is not None and parameter.kind == parameter.KEYWORD_ONLY


def _typed(result: Any, dtypes: Any) -> Any:
    if isinstance(dtypes, list):
        return [_typed(part, dtype) for part, dtype in zip(result, dtypes, strict=True)]
    return result if dtypes is None or result is None else converted(result, dtypes)
