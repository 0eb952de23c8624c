"""Generated code: the statements that compute some values at one vector of a kernel. See ocl/generated/lanes.cl.

They may use `start`, the flat index at which a line of `length` entries begins, and `at`, the vector's place in it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from veles_lite.array import Array
from veles_lite.compiler.functions import code_of, file_of, has_branches
from veles_lite.compiler.layouts import Layout, Path, path_to
from veles_lite.devices.device import Target
from veles_lite.kernels.free_sizes import size_code
from veles_lite.kernels.launch import Include
from veles_lite.kernels.number_types import BFLOAT16_BITS, mask, number_type
from veles_lite.kernels.source import literal
from veles_lite.ops.dtypes import real_type
from veles_lite.ops.elementwise import Elementwise, Foreign
from veles_lite.ops.graph import BOOL, INT, DType, Value
from veles_lite.ops.leaves import Iota, Scalar


class Expression:
    """Values that are `in_memory` are loaded from `array_of` them, and all others are computed."""

    POINTER = "array"
    """The stem of its pointers' names."""

    def __init__(self, target: Target, in_memory: Container[Value], array_of: Callable[[Value], Array], length: int):
        self._target, self._in_memory, self._array_of, self.length = target, in_memory, array_of, length
        self.length_code = size_code(length, target.free)
        """What the statements call the length of a line."""
        self.stretch = target.width
        """How many entries of a line the statements cover, from `at` on."""
        self.has_zones = False
        """Whether they loop over a stretch themselves."""
        self.moves_in_fours = True
        """Whether a GPU's compiler can merge the loads and stores of four neighbours: all aligned, and no branch."""
        self._names: dict[tuple[Value, Path], str] = {}
        self._uniform: set[str] = set()
        self.prologue: list[str] = []
        """What is the same for every vector."""
        self.statements: list[str] = []
        self._arguments: dict[Array, str] = {}
        self.types: dict[Array, DType] = {}
        self._loaded: set[Array] = set()
        self._stored: set[Array] = set()
        self.streams: dict[Array, None] = {}
        """The arrays that it reads or writes at its own index."""
        self.includes: list[str | Include] = ["generated/lanes.cl"]

    def bind(self, value: Value, name: str) -> None:
        """The kernel has this value in a variable of its own."""
        self._names[value, ()] = name

    def name(self, value: Value, path: Path = ()) -> str:
        """A variable that holds the value."""
        key = path_to(value, path, self._in_memory)
        if key not in self._names:
            self._names[key] = self._define(*key)
        return self._names[key]

    def number(self, number: float, dtype: DType) -> str:
        true = 1 if self._target.width == 1 else -1
        typed = float(number) if dtype.kind == "f" else true * bool(number) if dtype == BOOL else int(number)
        name = f"({self.vector_of(dtype)})({literal(typed, dtype)})"
        self._uniform.add(name)
        return name

    def vector_of(self, dtype: DType) -> str:
        """The name of the type's vectors, which the kernel then has."""
        if vector_type(dtype) != "ivec":
            self._include(*number_type(dtype).files)
        return vector_type(dtype)

    def zones(self) -> Iterator[None]:
        """At each turn, the caller generates its statements for one vector."""
        yield

    def only_if(self, condition: Value) -> AbstractContextManager[None]:
        """For statements that run only if the condition holds in some lane."""
        name = self.name(condition)
        return self._scope(f"if ({name})" if self._target.width == 1 else f"if (any({name}))")

    def only_within_the_line(self, name: str, other: str, dtype: DType) -> str:
        """Code for a variable, with `other` in the lanes past the line's end."""
        if self._target.width == 1 or self.length % self._target.width == 0:
            return name
        return f"({mask(f'at + LANE_NUMBERS < {self.length_code}', dtype)} ? {name} : {other})"

    def store(self, variable: str, dtype: DType, array: Array, layout: Layout) -> None:
        pointer = self.pointer(array, dtype, writes=True)
        self.moves_in_fours &= layout.lies_in_fours
        if layout.stride_within(self.length) == (self.length > 1):
            place = self._place(array, layout.address("start", self.length, self._target.free))
            self.add(f"store_row{self._suffix(array)}({place}, {variable});")
        else:
            place = layout.address("index", free=self._target.free)
            entry = f"{variable} & 1" if dtype == BOOL else variable
            self.add(f"SCATTER({_types(dtype)}, {entry}, {self.length_code}, {pointer}[{place}])")

    def store_parts(self, variables: Sequence[str], dtype: DType, array: Array, layouts: Sequence[Layout]) -> None:
        self.moves_in_fours &= len(layouts) == 1  # a compiler can't tell that the parts never overlap
        for variable, layout in zip(variables, layouts, strict=True):
            self.store(variable, dtype, array, layout)

    def pointer(self, array: Array, dtype: DType, *, writes: bool = False) -> str:
        (self._stored if writes else self._loaded).add(array)
        stored = self.types.setdefault(array, array.dtype if array.dtype == BFLOAT16_BITS else dtype)
        held = real_type(array.device_dtype)
        assert (held.itemsize, held.kind == "f") == (stored.itemsize, stored.kind == "f"), (array, dtype)
        self._include(*number_type(stored).files)
        return self._arguments.setdefault(array, f"{self.POINTER}{len(self._arguments)}")

    def add(self, statement: str) -> None:
        self.statements.append(statement)

    @property
    def reads(self) -> list[Array]:
        return [array for array in self._arguments if array not in self._stored]

    @property
    def updates(self) -> list[Array]:
        return [array for array in self._arguments if array in self._stored and array in self._loaded]

    @property
    def writes(self) -> list[Array]:
        return [array for array in self._arguments if array not in self._loaded]

    def listed(self, arrays: Iterable[Array]) -> str:
        return " ".join(f"X({number_type(self.types[array]).entry}, {self._arguments[array]})" for array in arrays)

    def _define(self, value: Value, path: Path) -> str:
        op, dtype, vector = value.node.op, value.dtype, self.vector_of(value.dtype)
        if value in self._in_memory or isinstance(op, Iota):
            name = self._load(value, Layout.of(value.size, path))
            if value.dtype == BOOL:
                return self._variable(vector, f"{name} != (ivec)(0)", uniform=name in self._uniform)
            return name
        if isinstance(op, Scalar):
            return self.number(op.number, value.dtype)
        assert isinstance(op, Elementwise), op
        inputs = [self.name(source, path) for source in value.node.inputs]
        if op.name == "add" and (zero := self.number(0, value.dtype)) in inputs:  # outside the place of a part
            return inputs[1] if inputs[0] == zero else inputs[0]
        source = op.source if isinstance(op, Foreign) else None
        self._include(replace(source, dtype=dtype) if source else file_of(op.name, dtype))
        self.moves_in_fours &= not has_branches(op.name, dtype)
        code = code_of(op.name, value.node.inputs[-1].dtype, dtype)
        return self._variable(vector, code.format(*inputs), uniform=self._uniform.issuperset(inputs))

    def _load(self, value: Value, layout: Layout) -> str:
        vector, stride = vector_type(value.dtype), layout.stride_within(self.length)
        free = self._target.free
        line, entry = layout.address("start", self.length, free), layout.address("index", free=free)
        if value not in self._in_memory and stride is not None:
            counted = f"(ivec)({line}) + (at + LANE_NUMBERS) * {size_code(stride, free)}"
            return self._variable(vector, code_of(f"to_{value.dtype.name}", INT, value.dtype).format(f"({counted})"))
        if value in self._in_memory:
            self.pointer(array := self._array_of(value), value.dtype)
            self.moves_in_fours &= stride == 0 or layout.lies_in_fours
            if stride == 0:
                is_one_number = value.size == 1 < layout.size
                return self._variable(vector, f"({vector})({self._entry(array, line)})", uniform=is_one_number)
            if stride == 1:
                return self._variable(vector, f"load_row{self._suffix(array)}({self._place(array, line)})")
            entry = self._entry(array, entry)
        return self._gather(value.dtype, entry)

    def _gather(self, dtype: DType, entry: str) -> str:
        name = self._fresh_name()
        if dtype.itemsize == 8 and self._target.width > 1:
            # For AVX-512, clang 22 miscompiles a pair of doubles whose second repeats: both lanes get the first.
            entry = f"at + lane == ({self._lane_place()}) ? {entry} : 0"
        self.add(f"GATHER({_types(dtype)}, {name}, {self._lane_place()}, {entry})")
        return name

    def _shuffled(self, dtype: DType, lanes: Sequence[tuple[str, int]]) -> str:
        vector = vector_type(dtype)
        return self._variable(vector, f"({vector})({', '.join(f'({name}).s{lane:x}' for name, lane in lanes)})")

    @contextmanager
    def _scope(self, head: str) -> Iterator[None]:
        """A block of statements, whose variables are forgotten afterwards."""
        names, self.moves_in_fours = dict(self._names), False
        self.add(f"{head} {{".lstrip())
        yield
        self.add("}")
        self._names = names

    def _lane_place(self) -> str:
        """Where in the line a `lane` reads. One that isn't needed repeats a neighbour."""
        return f"min(at + lane, {self.length_code} - 1)"

    def _entry(self, array: Array, address: str) -> str:
        entry = f"{self._arguments[array]}[{address}]"
        return f"widened({entry})" if array.dtype == BFLOAT16_BITS else entry

    def _suffix(self, array: Array) -> str:
        return number_type(self.types[array]).suffix

    def _place(self, array: Array, line: str) -> str:
        """With one index, a GPU's compiler can see that four neighbours are aligned."""
        pointer = self._arguments[array]
        if line == "(int)(start)":
            self.streams[array] = None
        row, at = (pointer, f"{line} + at") if self._target.width == 1 else (f"{pointer} + {line}", "at")
        return f"{row}, {at}, {self.length_code}"

    def _include(self, *files: str | Include | None) -> None:
        self.includes += [file for file in files if file and file not in self.includes]

    def _variable(self, vector: str, code: str, *, uniform: bool = False) -> str:
        name = self._fresh_name()
        (self.prologue if uniform else self.statements).append(f"const {vector} {name} = {code};")
        self._uniform.update([name] * uniform)
        return name

    def _fresh_name(self) -> str:
        return f"value{len(self.prologue) + len(self.statements)}"


def macros(code: Expression | None) -> dict[str, object]:
    """What a kernel file needs to take the code in."""
    if code is None:
        return dict.fromkeys(("READS(X)", "WRITES(X)", "PROLOGUE", "STATEMENTS"), "")
    lists = {"READS(X)": code.listed(code.reads), "WRITES(X)": code.listed(code.updates + code.writes)}
    return {**lists, "PROLOGUE": _lines(code.prologue), "STATEMENTS": _lines(code.statements)}


def line_length(target: Target, whole: int, layouts: Iterable[Layout]) -> int:
    """The longest line that all layouts have one stride along. Those with very short ones are gathered instead."""
    return math.gcd(whole, *(layout.line for layout in layouts if 4 * layout.line > target.width and layout.dims))


def vector_type(dtype: DType) -> str:
    return number_type(dtype).vector


def _types(dtype: DType) -> str:
    return f"{vector_type(dtype)}, {number_type(dtype).lane}"


def _lines(statements: list[str]) -> str:
    return "".join(f" \\\n  {statement}" for statement in statements)
