"""How many cores this process may keep busy."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Linux gives each core's speed on this scale.
_FULL_CAPACITY = 1024


def allowed_cores() -> frozenset[int]:
    """The hardware threads of the affinity mask, which taskset, Slurm and MPI's launchers set."""
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores(sharing_cores: int = 1, sharing_quota: int = 1, root: Path = Path("/")) -> int:
    """The allowed fast cores, or fewer under a container's quota, which would stop all threads once it is spent.

    The first two arguments count the processes, this one among them, that are to get an equal part of each.
    """
    allowed = allowed_cores()
    # Even on the same core, a second thread runs one step while Python prepares the next.
    threads = max(fast_cores(allowed, root) // sharing_cores, min(2, len(allowed) // sharing_cores))
    quotas = (math.ceil(quota) // sharing_quota for quota in _quotas(root))
    return max(1, min([threads, *quotas]))


@functools.cache
def fast_cores(allowed: frozenset[int], root: Path = Path("/")) -> int:
    """How many physical cores these hardware threads are on, not counting any under half as fast as the fastest.

    One thread keeps a core's vector units busy, and tiles are cut to fill its caches. A slow core takes pieces that
    the others then wait for. Intel's efficiency cores are fast enough to help, unlike Apple's and Arm's.
    """
    if sys.platform == "darwin":
        return _fast_cores_of_a_mac()
    if sys.platform == "win32":
        import psutil

        return psutil.cpu_count(logical=False) or len(allowed)
    capacities = {}
    for thread in allowed:
        folder = root / f"sys/devices/system/cpu/cpu{thread}"
        core = _number_in(folder / "topology/thread_siblings_list", thread)
        if core not in capacities:
            capacities[core] = _number_in(folder / "cpu_capacity", _FULL_CAPACITY)
    fastest = max(capacities.values())
    return sum(2 * capacity >= fastest for capacity in capacities.values())


def _number_in(file: Path, default: int) -> int:
    """The first, if it has a list such as 0,8 or 0-1."""
    try:
        return int(file.read_bytes().replace(b"-", b",").split(b",")[0])
    except (OSError, ValueError):
        return default


def _fast_cores_of_a_mac() -> int:
    """Apple's own processors have levels of cores, each with a name."""
    count = int.from_bytes(_sysctl("hw.physicalcpu"), "little")
    for level in range(int.from_bytes(_sysctl("hw.nperflevels"), "little")):
        if _sysctl(f"hw.perflevel{level}.name").startswith(b"Efficiency"):
            count -= int.from_bytes(_sysctl(f"hw.perflevel{level}.physicalcpu"), "little")
    return count


def _sysctl(name: str) -> bytes:
    """Empty if macOS doesn't know the name."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0))
    return b"" if failed else value.raw[: size.value]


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
