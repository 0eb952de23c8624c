"""Unless told otherwise, Open MPI binds each of one or two ranks to a single core, and the others would stay idle."""

import os
import re
from pathlib import Path

from veles_lite.devices.cores import allowed_cores, fast_cores

_LAUNCHER = re.compile(r"mpiexec|mpirun|orterun|prterun")
_PLACEMENT = re.compile(
    r"--?(bind-to|map-by|cpu-set|cpu-list|cpus-per|rankfile|rf$|slot-list)"
    r"|((OMPI|PRTE)_MCA_)?(hwloc|rmaps)_|(.*/)?(taskset|numactl|hwloc-bind)$"
)


def is_placed_by_default() -> bool:
    """Whether Open MPI's command started this process, with no word on where. Only ranks on its machine can tell."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return False
    try:
        program, *arguments = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")
    except OSError:
        return False
    return bool(_LAUNCHER.match(Path(program).name)) and not any(map(_PLACEMENT.match, [*arguments, *os.environ]))


def unbind() -> None:
    """A rank with a single core gets all those of its launcher, as with `--bind-to none`."""
    if fast_cores(allowed_cores()) == 1:
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
