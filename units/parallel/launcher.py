"""Finding out whether mpiexec or srun has started this process, without loading MPI."""

import atexit
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from veles_lite.errors import VelesError
from veles_lite.units.parallel.binding import is_placed_by_default, unbind
from veles_lite.units.parallel.ranks import Ranks

# Open MPI; MPICH and those built on it; Slurm, last because mpiexec may run inside its step.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_WAY_OUT = "If each process is meant to train by itself, set VELES_LITE_MPI=0."
_alone = ContextVar("alone", default=False)


def world() -> Ranks:
    """The ranks that were launched together with this process."""
    return Ranks() if _alone.get() else _joined()


@contextmanager
def alone() -> Iterator[None]:
    """Trainings that are made in here stay within this process."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def _launched_size() -> int | None:
    """None if the launcher doesn't say, as one of PMIx may not."""
    if os.environ.get("VELES_LITE_MPI") == "0":
        return 1
    sizes = (int(os.environ[name]) for name in _SIZES if os.environ.get(name, "").isdecimal())
    return next(sizes, None if "PMIX_RANK" in os.environ else 1)


@atexit.register
def _die_if_awaited() -> None:
    """After an error before MPI has started, the others wait for this rank. A launcher notices only a signal."""
    if hasattr(sys, "last_value") and "mpi4py.MPI" not in sys.modules and _launched_size() != 1:
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


@cache
def _joined() -> Ranks:
    if (size := _launched_size()) == 1:
        if os.environ.get("OMPI_COMM_WORLD_SIZE") == "1" and is_placed_by_default():
            unbind()
        return Ranks()
    try:
        from veles_lite.units.parallel.mpi import MPIRanks
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second if it finds no MPI library
        raise VelesError(
            f"This is one of several ranks, and without MPI each would train its own copy ({error}). "
            f"Install it with: pip install '.[mpi]', in a checkout, and mpich if the machine has no MPI. {_WAY_OUT}"
        ) from None
    ranks = MPIRanks()
    if size not in (None, ranks.size):
        raise VelesError(
            f"{size} ranks were launched, but MPI sees {ranks.size}. The launcher must belong to the MPI library that "
            f"mpi4py loads, and srun needs --mpi=pmi2 or --mpi=pmix. {_WAY_OUT}"
        )
    return ranks
