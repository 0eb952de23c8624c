"""Checks for your own units, functions and workflows: against float64 numpy, and against finite differences."""

from veles_lite.errors import MismatchError
from veles_lite.testing.closeness import TOLERANCE as TOLERANCE
from veles_lite.testing.closeness import assert_close
from veles_lite.testing.gradients import check_gradients
from veles_lite.testing.parity import check_parity

__all__ = ["MismatchError", "assert_close", "check_gradients", "check_parity"]
