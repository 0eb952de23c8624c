"""Every kernel in GPU shapes on Mesa's rusticl, a compiler that shares no back end with PoCL's, posing as a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends import unavailable
from veles_lite.parity.cases import CASES

DRIVER = Path("/etc/OpenCL/vendors/rusticl.icd")
SETTINGS = {"RUSTICL_ENABLE": "llvmpipe", "RUSTICL_DEVICE_TYPE": "gpu", "LP_CL": "1"}
PARTS = 4
# It opens as a user's device would, with its selftest, and has each program tried.
PROGRAM = """
import sys
from veles_lite import open_device
from veles_lite.parity.cases import case_named

device = open_device("opencl:llvmpipe", tune=False)
assert device.target.shapes == "gpu" and device.trials
for case in map(case_named, sys.argv[1:]):
    print(case, flush=True)
    if case.can_run_on(device):
        case.check(device)
"""


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_the_parity_cases_pass(part, tmp_path):
    if not DRIVER.exists():
        unavailable("mesa-opencl-icd is not installed")
    (tmp_path / DRIVER.name).symlink_to(DRIVER)
    names, settings = [*map(str, CASES[part::PARTS])], os.environ | SETTINGS | {"OCL_ICD_VENDORS": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM, *names], capture_output=True, text=True, env=settings)
    assert (done.returncode, done.stdout.splitlines()) == (0, names), done.stderr
