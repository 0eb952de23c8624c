"""Each race runs in its own process, so that it inherits no threads and no memory, and its crash ends no other."""

import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from multiprocessing.connection import Connection
from pkgutil import iter_modules

from benchmarks.races import kinds, timing
from benchmarks.races.race import RACES, Options, Race, Target, UnavailableError
from benchmarks.races.timing import Result

Finder = Callable[[Options], dict[str, Race]]
_LONGEST_SECONDS = 1800
_SLOW_IMPORTS = ["benchmarks.races.peers", "jax", "numba", "onnx", "onnxruntime", "openvino", "pandas", "torch"]


def all_races(options: Options) -> dict[str, Race]:
    sys.path.insert(0, str(options.checkout))
    for module in iter_modules(kinds.__path__):
        import_module(f"{kinds.__name__}.{module.name}")
    return RACES


def run_each(
    names: Iterable[str], options: Options, find: Finder = all_races, preload: bool = False
) -> Iterator[Result]:
    """With `preload`, the peers are imported once for all races, where processes can fork."""
    forks = preload and sys.platform == "linux"
    context = multiprocessing.get_context("forkserver" if forks else "spawn")
    if forks:
        context.set_forkserver_preload(_SLOW_IMPORTS)
    for name in names:
        failed = partial(Result, name, Target())
        receiver, sender = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory(prefix="veles-lite-race-") as folder, receiver:
            process = context.Process(target=_run_in, args=(folder, name, options, find, sender))
            process.start()
            sender.close()
            try:
                result = receiver.recv() if receiver.poll(_LONGEST_SECONDS) else failed(failure="It took too long.")
                process.join(10)
            except EOFError:
                process.join()
                result = failed(failure=f"Its process ended with the status {process.exitcode}.")
            finally:
                process.kill()
        yield result


def _run_in(folder: str, name: str, options: Options, find: Finder, sender: Connection) -> None:
    """A race may write files to its working folder."""
    os.chdir(folder)
    gc.freeze()  # or each collection, in anyone's turn, would walk all the peers' modules
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(sys.stderr):
            sender.send(timing.run(find(options)[name], options))
    except UnavailableError as error:
        sender.send(Result(name, Target(), unavailable=str(error)))
    except Exception as error:
        traceback.print_exc()
        sender.send(Result(name, Target(), failure=f"{type(error).__name__}: {error}"))
