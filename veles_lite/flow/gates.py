"""Live boolean expressions, for gates."""

from __future__ import annotations

from veles_lite.errors import GraphError
from veles_lite.transforms.guards import Watched


class Bool(Watched):
    """A flag that can be set. `~`, `&` and `|` make expressions that follow their flags.

    Examples:
        >>> done = Bool()
        >>> waiting = ~done
        >>> done.set(True)
        >>> bool(waiting)
        False
    """

    def __init__(self, value: object = False) -> None:
        self.value = bool(value)

    def set(self, value: object) -> None:
        self.value = bool(value)

    def __bool__(self) -> bool:
        return self.value

    def __invert__(self) -> Bool:
        return _Not(self)

    def __and__(self, other: Bool) -> Bool:
        return _And(self, other)

    def __or__(self, other: Bool) -> Bool:
        return _Or(self, other)

    def flags(self) -> list[Bool]:
        """Those that it follows, or else itself."""
        return [self]

    def is_plain(self) -> bool:
        """Whether it changes only when a flag is set."""
        return type(self).__bool__ is Bool.__bool__

    def __repr__(self) -> str:
        return f"Bool({bool(self)})"


class _Expression(Bool):
    def __init__(self, *operands: object) -> None:
        self._operands = operands

    def flags(self) -> list[Bool]:
        return [flag for operand in self._operands if isinstance(operand, Bool) for flag in operand.flags()]

    def is_plain(self) -> bool:
        return all(isinstance(operand, Bool) and operand.is_plain() for operand in self._operands)

    def set(self, value: object) -> None:
        raise GraphError("An expression made with ~, & or | can't be set. Set one of the flags it is made of.")


class _Not(_Expression):
    def __bool__(self) -> bool:
        return not self._operands[0]


class _And(_Expression):
    def __bool__(self) -> bool:
        return all(self._operands)


class _Or(_Expression):
    def __bool__(self) -> bool:
        return any(self._operands)


ALWAYS = Bool(True)
