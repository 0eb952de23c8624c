"""Faults planted in the product's own kernels, to show that the checkers can fail."""

from veles_lite.kernels import program
from veles_lite.units import FullyConnected

FAULTS = {
    "out-of-bounds write": ("store_row(array1, (int)(start) +", "store_row(array1, (int)(start) + 1 +"),
    "missing barrier": ("rights[slice & 1]);\n    BARRIER();", "rights[slice & 1]);"),
}


def plant(fault, setattr=setattr):
    old, new = FAULTS[fault]
    real = program.kernel_source

    def faulty_source(launch, *arguments):
        source = real(launch, *arguments)
        assert old in source or launch.constants.get("FINISHING", True), (
            "the kernel has changed, so this fault needs a new place"
        )
        return source.replace(old, new)

    setattr(program, "kernel_source", faulty_source)


def run_a_product(device):
    return FullyConnected(21)([[1.0] * 37] * 9, device)
