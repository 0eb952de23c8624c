"""The tests mirror the source. Run their scripts from the root, as in: python -m tests.fuzz_readers"""

import gc
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Each core has a test of its own, and libraries' idle threads would spin on the others. Workers inherit this.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")

# Tests start hundreds of processes, which import these helpers. Without bytecode each would take a second more.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(50_000)
