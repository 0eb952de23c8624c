"""No neural network: heat spreads over a plate until a gate closes. The plate is written in two ways."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from veles_lite import Array, BadFormatError, Bool, KernelUnit, Launch, OpsUnit, Repeater, Target, Unit, Workflow, ops

STEPS = 100  # in each firing


def border(size: int) -> np.ndarray:
    """One edge is held at 100 degrees, and the others at 0."""
    return np.pad(np.full((1, size), 100, np.float32), [(0, size - 1), (0, 0)])


class OpsPlate(OpsUnit):
    """In operations, from which every backend follows."""

    NAME = "plate"

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output = Array(border(size))

    def forward(self, output: ops.Value) -> ops.Value:
        heat, edges = output, ops.asarray(border(len(output)))
        for _ in range(STEPS):
            heat = edges + ops.pad((heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]) / 4, 1)
        return heat


class Plate(KernelUnit):
    """With numpy code and a kernel file of its own."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.output = Array(border(size))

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


def workflow(size: int = 101, tolerance: float = 1e-4, plate: Literal["kernel", "ops"] = "kernel") -> Workflow:
    if size < 3 or not tolerance > 0:
        raise BadFormatError(f"size must be at least 3 and tolerance above 0, not {size} and {tolerance}.")
    flow, repeater = Workflow(), Repeater()
    unit = (OpsPlate if plate == "ops" else Plate)(size).link_from(repeater)
    thermometer = Thermometer(tolerance).link_from(unit).link_attrs(unit, ("heat", "output"))
    repeater.link_from(flow.start_point, thermometer)
    flow.end_point.link_from(thermometer)
    repeater.gate_block, flow.end_point.gate_block = thermometer.settled, ~thermometer.settled
    return flow
