"""What a warm call on `cpu` has to check, in the form that devices/cpu/shortcuts.c reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from veles_lite.devices.cpu.calls import Form, Guard, Way
from veles_lite.transforms.arguments import is_run_time
from veles_lite.transforms.conjunction import Check
from veles_lite.transforms.results import Result

_FIELDS = {
    (CellType, "cell_contents"): Way.CELL,
    (FunctionType, "__code__"): Way.CODE,
    (FunctionType, "__defaults__"): Way.DEFAULTS,
    (FunctionType, "__kwdefaults__"): Way.KEYWORD_DEFAULTS,
}


def forms_of(arguments: Sequence[Any]) -> tuple[Form, ...] | None:
    """None unless each is a numpy array, a result, a number or a setting."""
    forms = []
    for argument in arguments:
        kind = type(argument)
        if kind is np.ndarray or kind is Result:
            example = np.broadcast_to(np.zeros((), argument.dtype), argument.shape)
            forms.append(Form(np.ndarray, example, is_data=True))
        elif kind is float or isinstance(argument, np.number | np.bool):
            forms.append(Form(kind, None, is_data=True))
        elif is_run_time(argument) or isinstance(argument, tuple | list | dict):
            return None
        else:
            forms.append(Form(kind, argument, is_data=False))
    return tuple(forms)


def guard_for(check: Check) -> Guard:
    reader, relation, expected = check
    way, holder, key = Way.CALL, reader, None
    if isinstance(reader, functools.partial) and reader.func in (getattr, dict.get):
        own_holder, own_key, *default = reader.args
        if not (default and default[0] is expected):
            holder, key = own_holder, own_key
            way = _FIELDS.get((type(holder), key), Way.ATTRIBUTE) if reader.func is getattr else Way.ITEM
    return Guard(way, holder, key, expected, may_be_equal=relation == "==")
