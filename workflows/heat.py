"""No neural network: a unit with its own kernel lets heat spread over a plate, until a gate closes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from veles_lite import Array, BadFormatError, Bool, KernelUnit, Launch, Repeater, Target, Unit, Workflow

STEPS = 100  # in each firing


class Plate(KernelUnit):
    """One edge is held at 100 degrees, and the others at 0."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output = Array(np.pad(np.full((1, size), 100, np.float32), [(0, size - 1), (0, 0)]))

    def numpy_run(self) -> None:
        heat = self.output.read().copy()
        for _ in range(STEPS):
            heat[1:-1, 1:-1] = (heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]) / 4
        self.output.write(heat)

    def launches(self, target: Target) -> Iterator[Launch]:
        file, size, other = Path(__file__).with_name("heat.cl"), self.output.shape[0], Array.zeros(self.output.shape)
        for before, after in [(self.output, other), (other, self.output)] * (STEPS // 2):
            yield Launch(file, grid=size * size, reads=[before], writes=[after], constants={"SIZE": size})


class Thermometer(Unit):
    heat: Array

    def __init__(self, tolerance: float) -> None:
        super().__init__()
        self.demand("heat")
        self.tolerance, self.settled, self.steps, self.last = tolerance, Bool(), 0, np.zeros(1)

    def run(self) -> None:
        heat, self.steps = self.heat.read(), self.steps + STEPS
        self.settled.set(np.abs(heat - self.last).max() <= self.tolerance)
        self.last = heat
        if self.settled:
            print(f"After {self.steps:,} steps, the centre has settled at {heat[len(heat) // 2, len(heat) // 2]:.2f}.")


def workflow(size: int = 101, tolerance: float = 1e-4) -> Workflow:
    if size < 3 or not tolerance > 0:
        raise BadFormatError(f"size must be at least 3 and tolerance above 0, not {size} and {tolerance}.")
    flow, repeater = Workflow(), Repeater()
    plate = Plate(size).link_from(repeater)
    thermometer = Thermometer(tolerance).link_from(plate).link_attrs(plate, ("heat", "output"))
    repeater.link_from(flow.start_point, thermometer)
    flow.end_point.link_from(thermometer)
    repeater.gate_block, flow.end_point.gate_block = thermometer.settled, ~thermometer.settled
    return flow
