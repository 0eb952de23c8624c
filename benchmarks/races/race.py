"""What a race is made of, and the decorator that enters one."""

import importlib.util
import itertools
import time
import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Work = Callable[[], Any]
"""Does the job once, and returns the answer."""


class UnavailableError(Exception):
    """A model or a program that a race needs isn't to be had. The race is left out, and the report says why."""


class Timed(NamedTuple):
    """What work returns that takes its own time."""

    answer: Any
    seconds: float
    fault: str = ""
    """What makes it miss its target however fast it is."""
    note: str = ""
    """Is shown beside the time."""


def timed(work: Work, per: int = 1) -> Timed:
    start = time.perf_counter()
    answer = work()
    return Timed(answer, (time.perf_counter() - start) / per)


@dataclass(frozen=True)
class Way:
    """One way to do the job: ours, or a peer in one of its modes."""

    work: Work
    mode: str = ""
    answer: Work | None = None
    """Gives the answer to compare, if that isn't what `work` returns. It runs first, and must warm up."""
    before: Work = lambda: None
    """Runs untimed before each turn, as to set the number of threads."""


@dataclass(frozen=True)
class Peer:
    name: str
    modules: str
    """What must be installed, with spaces between."""
    ways: Callable[[], Iterable[Way | Work]]


@dataclass(frozen=True)
class Target:
    ratio: float = 1.0
    """The peer's time over ours."""
    peer: str | None = None
    """By default the fastest."""
    seconds: float | None = None
    """A limit on our time, in place of the ratio."""


@dataclass(frozen=True)
class Lineup:
    job: str
    """The drawn sizes, in words."""
    ours: Way | Work
    peers: Sequence[Peer]
    per: int = 1
    """Times are divided by this, as by the steps that one call of the work takes."""
    tolerance: float = 1e-4
    """Of the answers, as a share of the largest magnitude."""
    target: Target | None = None
    """In place of the race's."""
    beside: Sequence[Way] = ()
    """Other ways of ours. They are checked, timed and shown too, but are no rivals."""


@dataclass(frozen=True)
class Options:
    seed: int
    turns: int | None = None
    """By default, as many as the length of the work allows."""
    peers: Sequence[str] = ()
    """Only these, by their names in lower case."""
    torch_compile: bool = False
    checkout: Path = Path(__file__).resolve().parents[2]
    """The folder that holds the veles_lite to race."""
    older: Path | None = None
    """Another such folder, for cold starts to beat."""


class Draw:
    """A race's random choices. They follow from the seed and the function's name, so its variants share their sizes."""

    def __init__(self, options: Options, name: str) -> None:
        self.options, self.random = options, np.random.default_rng([options.seed, zlib.crc32(name.encode())])
        self.cleanup = ExitStack()
        """Is closed when the race ends."""

    def between(self, least: int, most: int) -> int:
        return int(self.random.integers(least, most, endpoint=True))

    def near(self, size: int, step: int = 1) -> int:
        """A multiple of `step`, within about a quarter of `size`."""
        return step * max(1, round(self.between(size - size // 4, size + size // 4) / step))

    def floats(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def integers(self, end: int, *shape: int) -> np.ndarray:
        return self.random.integers(end, size=shape, dtype=np.int32)


@dataclass(frozen=True)
class Race:
    name: str
    """Its kind, its function's name and its variant, with slashes between."""
    line_up: Callable[[Draw], Lineup]
    target: Target = Target()
    long: bool = False
    """Whether it runs only when asked for."""

    def draw(self, options: Options) -> Draw:
        return Draw(options, "/".join(self.name.split("/")[:2]))


RACES: dict[str, Race] = {}


def race(
    target: Target | None = None, long: Collection[str] = (), **variants: Iterable[str]
) -> Callable[[Callable[..., Lineup]], Any]:
    """Enters a function of a `Draw` as a race, once for each combination of the variants, which it gets as keywords.

    The variants in `long` take too long for every run.
    """

    def enter(function: Callable[..., Lineup]) -> Callable[..., Lineup]:
        kind = function.__module__.rpartition(".")[2]
        for values in itertools.product(*variants.values()):
            name = "/".join([kind, function.__name__.rstrip("_").replace("_", "-"), *values])
            line_up = partial(function, **dict(zip(variants, values, strict=True)))
            RACES[name] = Race(name, line_up, target or Target(), any(value in long for value in values))
        return function

    return enter


def require(*modules: str) -> None:
    """For those that a race can't be set up without."""
    if missing := [module for module in modules if not importlib.util.find_spec(module)]:
        raise UnavailableError(f"It needs {' and '.join(missing)}.")


def peer(name: str, modules: str) -> Callable[[Callable[..., Iterable[Way | Work]]], Callable[..., Peer]]:
    """Makes a generator of ways into a function that gives a `Peer`. The generator runs only if that is installed."""
    return lambda ways: lambda *arguments, **keywords: Peer(name, modules, partial(ways, *arguments, **keywords))
