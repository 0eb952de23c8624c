"""Runs kernels on Oclgrind's simulated device: oclgrind python under_oclgrind.py SHAPES (UNIT... | FAULT)"""

import sys
from dataclasses import replace

import planted

from veles_lite import open_device
from veles_lite.units.selftest.cases import CASES

shapes, *subjects = sys.argv[1:]
device = open_device("opencl:oclgrind")
if shapes != "gpu":
    # With many cores, tasks share their results' arrays most finely.
    device.target = replace(device.target, shapes="cpu", width=int(shapes.removeprefix("width")), cores=24)
if subjects[0] in planted.FAULTS:
    planted.plant(subjects[0])
    planted.run_a_product(device)
else:
    for case in CASES:
        if case.unit in subjects:
            case.check(device)
            print(case)
