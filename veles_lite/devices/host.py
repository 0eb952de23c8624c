"""Which machine this is. On Windows, `platform` would ask the management service, which slows every start."""

import os
import platform
import sys
import sysconfig
from pathlib import Path


def name() -> str:
    if sys.platform == "win32":
        return os.environ.get("COMPUTERNAME", "")
    return platform.node()


def architecture() -> str:
    """That of this process, in lower case. An Arm machine may be emulating x86 for it."""
    if sys.platform == "win32":
        return sysconfig.get_platform().removeprefix("win-")
    return platform.machine().lower()


def boot() -> str:
    """A text that changes whenever the machine restarts. Raises OSError if the system doesn't tell."""
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text(encoding="ascii")
    import psutil

    return f"{name()} {psutil.boot_time() // 10}"  # Windows' answer wavers by a second
