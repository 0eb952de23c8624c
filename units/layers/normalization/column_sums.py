"""Plans ocl/normalization/column_sums.cl."""

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, round_up, spread
from veles_lite.units.batches.tensor import lengths_of
from veles_lite.units.products.packing import column_teams

_STEPS_PER_PART = {"cpu": 256, "gpu": 16}
_MOST_PARTS = {"cpu": 64, "gpu": 128}


class ColumnSums:
    """Two sums for each channel of a batch, over all else."""

    def __init__(self, target: Target, batch: Array, live: Array) -> None:
        self._target, columns = target, batch.shape[-1]
        rows, self.vectors = batch.size // columns, ceil_div(columns, target.width)
        across, team = column_teams(target, self.vectors, rows)
        span = ceil_div(self.vectors, ceil_div(self.vectors, 4)) if target.shapes == "cpu" else 1
        count = floor_power_of_two(min(_MOST_PARTS[target.shapes], rows // (team * _STEPS_PER_PART[target.shapes])))
        self.pitch = round_up(columns, target.width)
        self.parts = Array.temporary([count, 2, self.pitch])
        self.grid = Grid(count * ceil_div(self.vectors, across * span), across * team)
        self.counting = [live, lengths_of(batch)]
        """What says which rows count."""
        self.constants: dict[str, object] = {
            "ROWS": rows,
            "COLUMNS": columns,
            "ROWS_PER_SAMPLE": rows // batch.shape[0],
            "RAGGED": self.counting[1] is not None,
            "PARTS": count,
            "TEAM": team,
            "SPAN": span,
        }

    def totals_launch(self, first: Array, second: Array, means: Array) -> Launch:
        return Launch(
            "normalization/totals.cl",
            grid=spread(self._target, self.vectors),
            reads=[self.parts, *self.counting],
            writes=[first, second, means],
            constants=self.constants | {"TEAM": 1},
        )
