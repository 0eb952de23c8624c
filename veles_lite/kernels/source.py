"""The text that a launch compiles: its constants, the backend's prelude, and its files."""

import functools
import math
import re
from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from pathlib import Path

import numpy as np

import veles_lite
from veles_lite.devices.device import Backend, Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Include, Launch
from veles_lite.kernels.number_types import DOUBLES, FLOAT32, LONGS, DType, number_type, retyped

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]+"(.+?)".*', re.MULTILINE)
# These name each of their types, and so are the same for a launch of any type.
_NEVER_RETYPED = {"prelude", "loops", "vectors", "narrow", "generated/lanes"}
_NEVER_RETYPED |= {"generated/long_quotient", "generated/double_powers"}
_NEVER_RETYPED |= {"activations/squashing", "activations/gelu", "random/bits", "random/lanes"}
_NEVER_RETYPED |= {f"numbers/{name}" for name in ("access", "unsigned", "longs", "doubles")}


def kernel_source(launch: Launch, backend: Backend, target: Target) -> str:
    dtype = launch.number_type
    target = target.for_type(dtype)
    own = {"CPU_SHAPES": target.shapes == "cpu", "WIDTH": target.width, "GROUP_SIZE": launch.grid_on(target).group_size}
    if launch.dynamic_local_bytes:
        own["LOCAL_BYTES"] = launch.dynamic_local_bytes
    seen: set[Path] = set()

    def expanded(*files: str | Path, dtype: DType = FLOAT32) -> Iterator[str]:
        for file in ("prelude.cl", *number_type(dtype).files, *files):
            yield from _expand(_find(file, backend, beside=None), backend, seen, dtype)

    lines = _defined(item for item in own.items() if item[0] not in launch.constants)
    for include in (file for file in launch.includes if isinstance(file, Include)):
        if include.constants or include.dtype != FLOAT32:  # with other constants or types, it is other code
            seen.discard(_find(include.file, backend, beside=None))
        lines += expanded("vectors.cl", dtype=include.dtype)
        lines += [retyped(line, include.dtype) for line in _defined(include.constants)]
        lines += expanded(include.file, dtype=include.dtype)
        lines += [f"#undef {name.partition('(')[0]}" for name, _ in include.constants]
    lines += _defined([*_sizes(launch, backend), *launch.constants.items()], dtype)
    lines += expanded(*(file for file in launch.includes if not isinstance(file, Include)), launch.file, dtype=dtype)
    arguments = ", ".join(f"_arguments[{index}]" for index in range(launch.argument_count))
    lines += [f'#line 1 "{Path(launch.file).name}"', f"ENTRY({launch.name}, {launch.argument_count}, ({arguments}))"]
    return "\n".join(lines) + "\n"


def is_built_in(launch: Launch) -> bool:
    return _find_built_in(launch.file, "opencl") is not None


def has_only_built_in_files(launch: Launch, backend: Backend) -> bool:
    files = [launch.file, *(file.file if isinstance(file, Include) else file for file in launch.includes)]
    return all(_is_built_in(_find(file, backend, beside=None)) for file in files)


def wide_types_in(source: str) -> set[str]:
    """The types of 64 bits that it has included vectors of."""
    files = {"float64": DOUBLES, "int64": LONGS}
    return {name for name, file in files.items() if f'#line 1 "{Path(file).name}"' in source}


def _sizes(launch: Launch, backend: Backend) -> Iterable[tuple[str, object]]:
    if backend != "cpu":
        return launch.sizes.items()
    sizes = {name: f"RUN_TIME_SIZE({place})" for place, name in enumerate(launch.sizes)}
    return [*sizes.items(), ("RUN_TIME_SIZES(X)", " ".join(f"X({place})" for place in range(len(sizes))))]


def _defined(constants: Iterable[tuple[str, object]], dtype: DType = FLOAT32) -> list[str]:
    return [f"#define {name} {literal(value, dtype)}" for name, value in constants]


def literal(value: object, dtype: DType = FLOAT32) -> str:
    """A float is a double only in a kernel of that `dtype`, since some GPUs have none."""
    if type(value) is str:
        return value
    if isinstance(value, tuple):
        return "{" + ", ".join(literal(part, dtype) for part in value) + "}"
    if isinstance(value, Integral | np.bool_):
        return _integer_literal(int(value))
    if isinstance(value, Real):
        number = float(value)
        if math.isfinite(number):
            return f"({number!r})" if dtype == np.float64 else f"({number!r}f)"
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"
    return str(value)


def _integer_literal(number: int) -> str:
    """A literal without a suffix has the first signed type that holds it, and none holds 2^63."""
    if number == -(2**63):
        return f"({number + 1} - 1)"
    return f"({number})" if number < 0 else f"{number}u" if number >= 2**63 else str(number)


@functools.cache
def _built_in(folder: str) -> Path:
    return Path(veles_lite.__path__[-1], folder).resolve()


@functools.cache
def _is_built_in(path: Path) -> bool:
    return any(map(path.is_relative_to, map(_built_in, ("ocl", "cuda"))))


@functools.cache
def _is_retyped(path: Path) -> bool:
    name = f"{path.parent.name}/{path.stem}".removeprefix("ocl/").removeprefix("cuda/")
    return not (_is_built_in(path) and name in _NEVER_RETYPED)


@functools.cache
def _find_built_in(file: str | Path, backend: Backend) -> Path | None:
    """cuda/x.cuh wins over ocl/x.cl."""
    paths = [(_built_in("cuda") / file).with_suffix(".cuh")] * (backend == "cuda") + [_built_in("ocl") / file]
    return None if Path(file).is_absolute() else next((path.resolve() for path in paths if path.is_file()), None)


def _find(file: str | Path, backend: Backend, beside: Path | None) -> Path:
    """`beside` is the file that includes it. A user's file wins over a built-in one that it includes by name."""
    built_in = _find_built_in(file, backend)
    if built_in and (beside is None or _is_built_in(beside)):
        return built_in
    if (path := beside.parent / file if beside else Path(file)).is_file():
        return path.resolve()
    if built_in:
        return built_in
    raise DeviceError(f"there is no kernel file {str(file)!r}. Give its path as Path(__file__).parent / name.")


def _parts(path: Path) -> list[str]:
    """Text, and the name of an included file, in turns."""
    return _INCLUDE.split(path.read_text(encoding="utf-8-sig", errors="replace"))


_built_in_parts = functools.cache(_parts)


def _expand(path: Path, backend: Backend, seen: set[Path], dtype: DType) -> Iterator[str]:
    """Put included files in place, each once. The cache then sees a change in any of them."""
    if path in seen:
        return
    seen.add(path)
    yield f'#line 1 "{path.name}"'
    own = dtype if dtype != FLOAT32 and _is_retyped(path) else FLOAT32
    number, (text, *rest) = 1, (_built_in_parts if _is_built_in(path) else _parts)(path)
    yield retyped(text, own)
    for included, following in zip(rest[::2], rest[1::2], strict=True):
        yield from _expand(_find(included, backend, path), backend, seen, dtype)
        number, text = number + text.count("\n"), following
        yield f'#line {number} "{path.name}"\n{retyped(text, own)}'
