"""Linux's permission to use Intel's AMX. Without it, the first instruction ends the process with SIGILL."""

import ctypes

_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA = 158, 0x1023, 18


def request_permission() -> bool:
    """For all threads, and for forks. It is refused before Linux 5.16, and if a thread's signal stack is too small."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _ARCH_REQ_XCOMP_PERM, _XFEATURE_XTILEDATA))
    return bool(ctypes.CDLL(None).syscall(*arguments) == 0)
