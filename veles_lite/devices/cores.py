"""How many cores this process may keep busy."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def allowed_cores() -> set[int]:
    """Those of the affinity mask, which taskset, Slurm and MPI's launchers set."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores(sharing_cores: int = 1, sharing_quota: int = 1, root: Path = Path("/")) -> int:
    """The allowed cores, or fewer under a container's quota, which would stop all threads once it is spent.

    The first two arguments count the processes, this one among them, that are to get an equal part of each.
    """
    quotas = (math.ceil(quota) // sharing_quota for quota in _quotas(root))
    return max(1, min([len(allowed_cores()) // sharing_cores, *quotas]))


def _quotas(root: Path) -> Iterator[float]:
    """Those of the process's control group and the groups around it, in cores. A container sees its own as the top."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]  # version 1 or 2
        for level in [Path(group.lstrip("/")), *Path(group.lstrip("/")).parents]:
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            with suppress(OSError, ValueError):  # no quota is "max" or -1
                quota, period = (int(word) for file in files for word in (folder / file).read_bytes().split())
                yield from [quota / period] if quota > 0 else []
