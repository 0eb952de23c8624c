"""Units around a kernel's text, as a user would write them."""

import numpy as np

from veles_lite import Array, Grid, KernelUnit, Launch

ROWS, COLUMNS = 6, 16
COUNT = ROWS * COLUMNS


def unit_of(folder, body, reference, *, types=("float", "float"), dtype=np.float32, grid=Grid(4, 32), **launch):  # noqa: B008
    """The kernel `mine` has an `input` and an `output`, and 128 work-items. `reference` is the same in numpy."""
    file = folder / "mine.cl"
    more = ", GLOBAL float* work" * ("scratch" in launch)
    file.write_text(f"KERNEL mine(GLOBAL {types[0]}* input, GLOBAL {types[1]}* output{more}) {{\n{body}\n}}\n")
    role = launch.pop("role", "writes")

    class Mine(KernelUnit):
        def prepare(self):
            self.output = Array.zeros(np.shape(reference(self.input.read())), dtype)

        def numpy_run(self):
            self.output.write(reference(self.input.read()))

        def launches(self, target):
            constants = {"ROWS": ROWS, "COLUMNS": COLUMNS, "COUNT": COUNT}
            yield Launch(file, grid=grid, reads=[self.input], constants=constants, **{role: [self.output]}, **launch)

    return Mine
