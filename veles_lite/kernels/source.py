"""The text that a launch compiles: its constants, the backend's prelude, and its files."""

import math
import re
from collections.abc import Iterator
from numbers import Integral, Real
from pathlib import Path

import numpy as np

import veles_lite
from veles_lite.devices.device import Backend, Target
from veles_lite.errors import DeviceError
from veles_lite.kernels.launch import Launch

_INCLUDE = re.compile(r'\s*#\s*include\s+"(.+?)"')
_PRELUDES = {"opencl": "prelude.cl", "cuda": "prelude.cuh"}


def kernel_source(launch: Launch, backend: Backend, target: Target) -> str:
    constants = {
        "CPU_SHAPES": target.shapes == "cpu",
        "WIDTH": target.width,
        "GROUP_SIZE": launch.grid_on(target).group_size,
        **launch.constants,
    }
    lines = [f"#define {name} {_literal(value)}" for name, value in constants.items()]
    # A backend's own folder comes first, so that cuda/ can replace a file of ocl/.
    folders = [Path(root) / name for name in ["cuda"] * (backend == "cuda") + ["ocl"] for root in veles_lite.__path__]
    seen: set[Path] = set()
    for file in [_PRELUDES[backend], *launch.includes, launch.file]:
        lines += _expand(_find(file, [*folders, Path()]), folders, seen)
    return "\n".join(lines) + "\n"


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    if isinstance(value, Integral | np.bool_):
        return f"({value})" if int(value) < 0 else str(int(value))
    if isinstance(value, Real):
        number = float(value)
        if math.isfinite(number):
            return f"({number!r}f)"  # without the suffix it is a double, which some GPUs lack
        return "NAN" if math.isnan(number) else "INFINITY" if number > 0 else "(-INFINITY)"
    return str(value)


def _find(file: str | Path, folders: list[Path]) -> Path:
    for folder in folders:
        if (folder / file).is_file():
            return (folder / file).resolve()
    raise DeviceError(f"there is no kernel file {str(file)!r}. Give its path as Path(__file__).parent / name.")


def _expand(path: Path, folders: list[Path], seen: set[Path]) -> Iterator[str]:
    """Put included files in place, each once. The cache then sees a change in any of them."""
    if path in seen:
        return
    seen.add(path)
    yield f'#line 1 "{path.name}"'
    for number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").split("\n"), start=1):
        if included := _INCLUDE.match(line):
            built_in = any(path.is_relative_to(folder.resolve()) for folder in folders)
            yield from _expand(_find(included[1], folders if built_in else [path.parent, *folders]), folders, seen)
            yield f'#line {number + 1} "{path.name}"'
        else:
            yield line
