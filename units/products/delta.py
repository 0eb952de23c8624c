"""The first step of a weighted layer's backward pass. See ocl/products/delta.cl."""

from veles_lite.array import Array
from veles_lite.devices.device import Target
from veles_lite.kernels.launch import Grid, Launch, ceil_div, floor_power_of_two, round_up
from veles_lite.units.products.operands import Result
from veles_lite.units.products.packing import Packing, column_teams

_STEPS_PER_PART = {"cpu": 256, "gpu": 16}
_MOST_PARTS = {"cpu": 64, "gpu": 512}


def delta_launches(
    target: Target, forward: Result, output_gradient: Array, bias_gradient: Array | None
) -> tuple[Array, list[Launch]]:
    """The gradient of the sums that `forward` kept, and the launches that make it and the bias's gradient."""
    activated = forward.activation.file is not None
    if not activated and bias_gradient is None:
        return output_gradient, []
    columns = output_gradient.shape[-1]
    rows, vectors = output_gradient.size // columns, ceil_div(columns, target.width)
    across, team = column_teams(target, vectors, rows)
    span = min(vectors, 4) if target.shapes == "cpu" else 1
    parts = floor_power_of_two(min(_MOST_PARTS[target.shapes], rows // (team * _STEPS_PER_PART[target.shapes])))
    delta = Array.temporary(output_gradient.shape) if activated else output_gradient
    pitch, bias_parts = columns, bias_gradient
    if parts > 1 and bias_gradient is not None:
        pitch = round_up(columns, target.width)
        bias_parts = Array.temporary([parts, pitch])
    constants = {
        "ROWS": rows,
        "COLUMNS": columns,
        "ROWS_PER_SAMPLE": rows // output_gradient.shape[0],
        "PARTS": parts,
        "TEAM": team,
        "SPAN": span,
        "BIASED": bias_gradient is not None,
        "BIAS_PITCH": pitch,
    }
    launches = [
        Launch(
            "products/delta.cl",
            grid=Grid(parts * ceil_div(vectors, across * span), across * team),
            reads=[
                output_gradient,
                forward.unactivated,
                forward.images.values if activated else None,
                forward.live,
            ],
            writes=[delta if activated else None, bias_parts],
            constants=constants | forward.activation.constants,
            includes=forward.activation.includes,
        )
    ]
    if bias_parts is not None and bias_gradient is not None and parts > 1:
        launches.append(Packing((columns, 1), pitch).sum_parts(target, bias_parts, bias_gradient))
    return delta, launches
