"""Starting another Python like this one."""

import os
import sys


def can_start_python() -> bool:
    """A frozen or an embedded interpreter's executable is the application, which must not start again."""
    name = os.path.basename(sys.executable or "").lower()
    return not getattr(sys, "frozen", False) and name.startswith(("python", "pypy"))


def child_environment() -> dict[str, str]:
    """In it, a child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "PYTHONSAFEPATH": "1"}
