"""What a module's forward may change in the module, and putting it back."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from veles_lite.errors import BadFormatError


def attributes(module: torch.nn.Module) -> dict[str, list[Any]]:
    """Each attribute of it and of its parts, followed by all that it holds."""
    return {
        f"{path}.{name}".lstrip("."): [*_with_contents(item, set())]
        for path, part in module.named_modules()
        for name, item in (vars(part) | part._buffers | part._parameters).items()
        if name not in ("_buffers", "_parameters")
    }


def _with_contents(item: Any, seen: set[int]) -> Iterator[Any]:
    yield item
    if isinstance(item, dict | list | tuple | deque) and id(item) not in seen:
        seen.add(id(item))
        for part in item.values() if isinstance(item, dict) else item:
            yield from _with_contents(part, seen)


@contextmanager
def keeping_attributes(module: torch.nn.Module) -> Iterator[None]:
    held = (item for part in module.modules() for item in _with_contents(vars(part), set()))
    kept: list[Any] = [
        (item, {**item} if isinstance(item, dict) else [*item])
        for item in held
        if type(item) in (dict, OrderedDict, defaultdict, list, deque)
    ]
    try:
        yield
    finally:
        for container, contents in kept:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)


def value_restorer(module: torch.nn.Module) -> Callable[[], None]:
    """A function that gives its tensors their present values again."""
    tensors = {item for held in attributes(module).values() for item in held if isinstance(item, torch.Tensor)}
    kept = [(x, x.data, x.data.clone()) for x in tensors if x.layout == torch.strided and not x.is_meta]

    def restore() -> None:
        for tensor, memory, values in kept:
            tensor.data = memory
            if not torch.equal(memory, values):
                memory.copy_(values)

    return restore


def require_the_same_form(old: torch.Tensor, new: torch.Tensor | None, name: str) -> None:
    if new is None or new.shape != old.shape or new.dtype != old.dtype:
        raise BadFormatError(
            f"its forward gives {name} another shape or type, which a layer's arrays can't take. "
            "If that happens only once, call the module once first."
        )


@contextmanager
def assigning_in_place(module: torch.nn.Module) -> Iterator[None]:
    """Turns `self.buffer = new` into a write to the buffer at the end."""
    places: list[Any] = [
        (f"{path}.{name}".lstrip("."), table, name, old)
        for path, part in module.named_modules()
        for table in (part._buffers, part._parameters)
        for name, old in table.items()
        if old is not None
    ]
    yield
    writes = []
    for path, table, name, old in places:
        if (new := table.get(name)) is old:
            continue
        require_the_same_form(old, new, path)
        writes.append((old, new.detach().clone()))  # it may be another's old value
        table[name] = old
    for old, new in writes:
        old.detach().copy_(new)
