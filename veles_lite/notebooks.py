"""Whether output goes to Jupyter, which is no terminal."""

import sys


def in_a_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")
