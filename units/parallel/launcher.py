"""Finding out whether mpiexec or srun has started this process, without loading MPI."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from veles_lite.errors import VelesError
from veles_lite.units.parallel.ranks import Ranks

# Open MPI; MPICH and those built on it; Slurm, last because mpiexec may run inside its step.
_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_WAY_OUT = "If each process is meant to train by itself, set VELES_LITE_MPI=0."
_alone = ContextVar("alone", default=False)


def world() -> Ranks:
    """The ranks that were launched together with this process."""
    return Ranks() if _alone.get() or os.environ.get("VELES_LITE_MPI") == "0" else _joined()


@contextmanager
def alone() -> Iterator[None]:
    """Trainings that are made in here stay within this process."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@cache
def _joined() -> Ranks:
    size = next((int(os.environ[name]) for name in _SIZES if os.environ.get(name, "").isdecimal()), None)
    # A PMIx launcher may not say how many there are.
    if size == 1 or (size is None and "PMIX_RANK" not in os.environ):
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
