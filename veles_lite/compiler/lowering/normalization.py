"""Plans the kernels in ocl/normalization/."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from veles_lite.compiler.lowering.site import Site, lowers
from veles_lite.kernels.free_sizes import is_free, size_code
from veles_lite.kernels.launch import Grid, Launch, ceil_div, row_team, row_teams, spread
from veles_lite.ops.normalization import (
    LayerNorm,
    LayerNormGradient,
    LocalResponse,
    LocalResponseGradient,
    Softmax,
    SoftmaxGradient,
)

_SHORT_SOFTMAX = 7


@lowers(Softmax, SoftmaxGradient)
def _softmax(site: Site, op: Softmax | SoftmaxGradient) -> Iterator[Launch]:
    target, (rows, columns) = site.target, _matrix(site)
    backward, grid = isinstance(op, SoftmaxGradient), row_teams(target, rows, columns)
    launch = _launch(site, "softmax", grid, LOGARITHM=op.log, BACKWARD=backward)
    is_short = target.shapes == "cpu" and columns <= _SHORT_SOFTMAX and not is_free(columns, target.free)
    yield replace(launch, file="cpu/short_softmax.cl") if is_short and not backward else launch


@lowers(LayerNorm, LayerNormGradient)
def _layer_norm(site: Site, op: LayerNorm | LayerNormGradient) -> Iterator[Launch]:
    settings = {"BACKWARD": False, "EPSILON": op.epsilon} if isinstance(op, LayerNorm) else {"BACKWARD": True}
    yield _launch(site, "layer_norm", row_teams(site.target, *_matrix(site)), **settings)


@lowers(LocalResponse, LocalResponseGradient)
def _local_response(site: Site, op: LocalResponse | LocalResponseGradient) -> Iterator[Launch]:
    (rows, columns), norm = _matrix(site), op if isinstance(op, LocalResponse) else op.norm
    settings = {"BEFORE": norm.reach[0], "AFTER": norm.reach[1], "ALPHA": norm.alpha, "BETA": norm.beta, "K": norm.k}
    grid = spread(site.target, rows * ceil_div(columns, site.target.width))
    yield _launch(site, "local_response", grid, **settings, BACKWARD=op is not norm)


def _matrix(site: Site) -> tuple[int, int]:
    result = site.node.outputs[0]
    return result.size // result.shape[-1], int(result.shape[-1])


def _launch(site: Site, kernel: str, grid: int | Grid, **constants: object) -> Launch:
    rows, columns = _matrix(site)
    constants["COLUMNS"] = size_code(columns, site.target.free)
    constants["TEAM"] = row_team(site.target, columns)
    file = f"normalization/{kernel}.cl"
    return Launch(file, grid=grid, reads=site.inputs, writes=site.outputs, constants=constants, sizes={"ROWS": rows})
