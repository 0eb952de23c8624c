"""From bytecode: which variables some functions only add to or index, and whether they change arrays in place."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable
from dis import Instruction
from queue import Queue
from types import CodeType

import numpy as np

from veles_lite.flow.variables import name_in_code
from veles_lite.transforms.places import instructions_of, names_in

_CONTAINERS = list, deque, set, dict, np.ndarray, Queue
_ADDING = {"append", "appendleft", "extend", "add", "put", "put_nowait"}
_SUBSCRIPTS = {"BINARY_SUBSCR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_IN_PLACE = {"at", "fill", "sort", "partition", "shuffle", "putmask", "place", "copyto", "readinto"}


class Uses:
    def __init__(self, codes: Iterable[CodeType]) -> None:
        self._assigned: set[str] = set()
        self._looked_at: set[str] = set()
        self._added_to: set[str] = set()
        self._more_than_indexed: set[str] = set()
        self._stores: list[str | None] = []
        """For each operation that may change an array in place: the variable that it is on, if that is known."""
        for code in codes:
            names = names_in(code)
            self._assigned.update(names.assigned_cells, names.assigned_globals, names.assigned_attributes)
            self._note([*instructions_of(code)])
            if _passes_out(code):
                self._stores.append(None)

    def assigns(self, variable: str) -> bool:
        return name_in_code(variable) in self._assigned

    def only_collects(self, variable: str, value: object) -> bool:
        """Whether they only add to it, as by `rows.append(row)` or `stack[item] = x`."""
        name = name_in_code(variable)
        is_only_added_to = name in self._added_to and name not in self._looked_at and name not in self._assigned
        return is_only_added_to and isinstance(value, _CONTAINERS)

    def only_indexes(self, variable: str) -> bool:
        """Whether they only take entries of it, as by `paths[item]`."""
        name = name_in_code(variable)
        return name in self._looked_at and name not in self._more_than_indexed

    def writes_to_arrays(self) -> bool:
        """Whether they may change an array that they also read."""
        return any(name is None or name in self._looked_at for name in self._stores)

    def _note(self, instructions: list[Instruction]) -> None:
        """The operations on `a[i]` begin where `a` does in the source."""
        by_start = defaultdict[object, set[str]](set)
        for one in instructions:
            by_start[_start(one)].add(one.opname)
        stored_at: dict[object, str] = {}
        for one, following in itertools.pairwise(instructions):
            if one.opname == "LOAD_GLOBAL" or one.opname.startswith(("LOAD_DEREF", "LOAD_FAST")):
                operations = by_start[_start(one)] - {one.opname, "EXTENDED_ARG", "LOAD_CONST", "RETURN_VALUE"}
                is_stored_to = bool(operations) and operations <= {"STORE_SUBSCR", "STORE_SLICE", "RETURN_CONST"}
                has_a_dot = following.opname in ("LOAD_METHOD", "LOAD_ATTR")
                # Newer Pythons load two variables at once.
                names = [one.argval] if isinstance(one.argval, str) else one.argval
                is_clear = len(names) == 1 and one.positions is not None and one.positions.col_offset is not None
                if is_clear and (is_stored_to or (has_a_dot and following.argval in _ADDING)):
                    self._added_to.add(stored_at.setdefault(_start(one), one.argval))
                else:
                    self._looked_at.update(names)
                if has_a_dot or not is_clear or operations & _SUBSCRIPTS != {"BINARY_SUBSCR"}:
                    self._more_than_indexed.update(names)
        self._stores += [stored_at.get(_start(one)) for one in instructions if _is_in_place(one)]


def _start(instruction: Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _is_in_place(instruction: Instruction) -> bool:
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")
    is_a_call = isinstance(instruction.argval, str) and instruction.argval in _IN_PLACE
    return is_a_call or instruction.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _passes_out(code: CodeType) -> bool:
    """The names of a call's keywords are a tuple among the constants."""
    return any(
        _passes_out(constant) if isinstance(constant, CodeType) else isinstance(constant, tuple) and "out" in constant
        for constant in code.co_consts
    )
