"""Runs kernels on Oclgrind's simulated device: oclgrind python under_oclgrind.py SHAPES (UNIT... | FAULT)"""

import sys
from dataclasses import replace

from tests.kernels import planted
from veles_lite import open_device
from veles_lite.compiler.expressions import Expression
from veles_lite.parity.cases import CASES
from veles_lite.units.layers.recurrent import Recurrence

shapes, *subjects = sys.argv[1:]
device = open_device("opencl:oclgrind")
if shapes != "gpu":
    # With many cores, tasks share their results' arrays most finely.
    device.target = replace(device.target, shapes="cpu", width=int(shapes.removeprefix("width")), cores=24)
    # Oclgrind miscomputes some casts of vectors of bits. A call hides each value from the optimizer that makes them.
    plain = Expression._variable
    Expression._variable = lambda self, kind, code, **options: plain(self, kind, f"max({code}, {code})", **options)
if subjects[0] in planted.FAULTS:
    planted.plant(subjects[0])
    planted.run_a_product(device)
else:
    target = device.target
    for case in CASES:
        if case.unit in subjects:
            # Bands of one sample compile to 128-bit integers, which Oclgrind can't simulate.
            made = case.make()
            recurs = any(isinstance(unit, Recurrence) for unit in getattr(made, "layers", [made]))
            device.target = replace(target, cores=1) if recurs else target
            case.check(device)
            print(case)
