"""Waking from sleep takes longer than a small model does, so a process that expects a message stays awake a moment."""

import os
import sys
import time

LINGERING_SECONDS = 0.0003


def yield_core() -> None:
    if sys.platform == "win32":
        time.sleep(0)
    else:
        os.sched_yield()
