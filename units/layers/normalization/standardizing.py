"""Batch and layer normalization: to mean 0 and variance 1, and then times `weights`, plus `bias`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from veles_lite import settings
from veles_lite.array import Array, Shape, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.kernels.launch import Grid, Launch, row_teams, spread
from veles_lite.units.batches.tensor import Tensor, input_text, lengths_of
from veles_lite.units.layers.ends import steps_inside
from veles_lite.units.layers.fusion import Fusing
from veles_lite.units.layers.learning import Learning, filled
from veles_lite.units.layers.normalization.column_sums import ColumnSums


class Standardizing(Learning):
    def __init__(self, epsilon: float, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.epsilon = settings.number("epsilon", epsilon, least=1e-30)
        self.weights, self.bias = Tensor(owner=self), Tensor(owner=self)
        self._statistics = Array()

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) < 2:
            raise BadFormatError(f"it needs (batch, features), not a {input_text(self.input)}.")
        self._set_up("weights", shape[-1:], filled(1))
        self._set_up("bias", shape[-1:], filled(0))
        return shape

    def _standardize(self, x: Values, mean: Values, variance: Values) -> Values:
        self._scale = (1 / np.sqrt(variance + self.epsilon)).astype(self.dtype)
        self._standard: Values = (x - mean).astype(self.dtype) * self._scale
        y: Values = self._standard * self._values(self.weights) + self._values(self.bias)
        return y

    def _counted(self) -> Values:
        """For all axes but the last: whether a place belongs to a live sample."""
        shape, lengths = self.input.shape, lengths_of(self.input)
        counted = np.ones(shape[:-1], bool) if lengths is None else steps_inside(lengths, shape[1])
        counted[self.live.read()[0] :] = False
        return counted

    def _write_gradients(self, dy: Values) -> None:
        counted = self._counted()
        self.weights.gradient.write((dy * self._standard)[counted].sum(axis=0, dtype=float))
        self.bias.gradient.write(dy[counted].sum(axis=0, dtype=float))


class BatchNorm(Standardizing, Fusing):
    """Standardizes each channel: in training by the batch's statistics, and otherwise or if frozen by running ones.

    Each training batch moves those by the share `momentum`.
    """

    MAPPING = ("batch_norm",)
    NAME = "norm"
    STATISTICS = RUNNING = ("running_mean", "running_variance")
    STATE = ("weights", "bias", *STATISTICS)

    def __init__(
        self, momentum: float = 0.1, epsilon: float = 1e-5, *, name: str | None = None, force_numpy: bool = False
    ) -> None:
        super().__init__(epsilon, name, force_numpy)
        with blame(self):
            self.momentum = settings.share("momentum", momentum)
        self.running_mean, self.running_variance = Array(), Array()

    def output_shape(self, shape: Shape) -> Shape:
        super().output_shape(shape)
        if self.backward_unit and self.workflow and not self.frozen and self.input.size == shape[-1]:
            raise BadFormatError("it can't learn from one value a channel. Use a larger batch, or a LayerNorm.")
        self._set_up("running_mean", shape[-1:], filled(0))
        self._set_up("running_variance", shape[-1:], filled(1))
        return shape

    def numpy_forward(self, x: Values) -> Values:
        old_mean, old_variance = self.running_mean.read(), self.running_variance.read()
        if not self._from_batch:
            return self._standardize(x, old_mean, old_variance)
        rows = x[self._counted()].astype(float)
        count = max(1, len(rows))
        mean = rows.sum(axis=0) / count
        variance = ((rows - mean) ** 2).sum(axis=0) / count
        if count > 1:  # a single value says nothing of a variance
            self.running_mean.write(old_mean + self.momentum * (mean - old_mean))
            self.running_variance.write(old_variance + self.momentum * (variance * count / (count - 1) - old_variance))
        return self._standardize(x, mean, variance)

    def numpy_backward(self, dy: Values) -> Values:
        self._write_gradients(dy)
        counted = self._counted()
        if self._from_batch:
            totals = self._standard * self.weights.gradient.read() + self.bias.gradient.read()
            dy = dy - totals / max(1, int(counted.sum()))
        return np.where(counted[..., None], dy * self._values(self.weights) * self._scale, 0)

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        sums = ColumnSums(target, self.input, self.live)
        self._statistics.allocate([3, sums.pitch])
        reads = [self.input, *sums.counting]
        if not self.frozen:
            yield self._stage(sums, "sum_deviations", sums.grid, reads, sums.parts)
        reads.append(None if self.frozen else sums.parts)
        finding = self._stage(sums, "find_statistics", spread(target, sums.vectors), reads, self._statistics)
        yield replace(finding, updates=[self.running_mean, self.running_variance])
        yield self._stage(sums, "standardize", self._every_vector(target, sums), self._operands, self._last.output)

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        sums = ColumnSums(target, self.input, self.live)
        reads, means = [*self._operands, self._last.output.gradient, *sums.counting], None
        if not self.frozen:
            means = Array.temporary([2, sums.pitch])
            yield self._stage(sums, "sum_gradients", sums.grid, reads, sums.parts)
            yield sums.totals_launch(self.weights.gradient, self.bias.gradient, means)
        if self.input_gradient is not None:
            yield self._stage(sums, "pass_back", self._every_vector(target, sums), [*reads, means], self.input_gradient)

    @property
    def _from_batch(self) -> bool:
        return bool(self.live.read()[1]) and not self.frozen

    @property
    def _operands(self) -> list[Array | None]:
        return [self.input, self._statistics, self.weights, self.bias]

    def _every_vector(self, target: Target, sums: ColumnSums) -> int | Grid:
        return spread(target, self.input.size // self.input.shape[-1] * sums.vectors)

    def _stage(
        self, sums: ColumnSums, kernel: str, grid: int | Grid, reads: Sequence[Array | None], result: Array
    ) -> Launch:
        constants = {kernel.upper(): 1, "FROZEN": self.frozen, "MOMENTUM": self.momentum, "EPSILON": self.epsilon}
        return Launch(
            "normalization/batch_norm.cl",
            kernel,
            grid=grid,
            reads=list(reads),
            writes=[result],
            constants=sums.constants
            | constants
            | self._activation.constants
            | ({} if grid is sums.grid else {"TEAM": 1}),
            includes=self._activation.includes,
        )


class LayerNorm(Standardizing):
    """Standardizes the last axis of each sample, step or pixel by itself."""

    MAPPING = ("layer_norm",)
    NAME = "norm"
    STATE = ("weights", "bias")

    def __init__(self, *, epsilon: float = 1e-5, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(epsilon, name, force_numpy)

    def numpy_forward(self, x: Values) -> Values:
        return self._standardize(x, x.mean(-1, float, keepdims=True), x.var(-1, float, keepdims=True))

    def numpy_backward(self, dy: Values) -> Values:
        self._write_gradients(dy)
        scaled = dy * self._values(self.weights)
        along = (scaled * self._standard).mean(axis=-1, keepdims=True)
        dx: Values = (scaled - scaled.mean(axis=-1, keepdims=True) - self._standard * along) * self._scale
        return dx

    def forward_launches(self, target: Target) -> Iterator[Launch]:
        self._statistics.allocate([self.input.size // self.input.shape[-1], 3])
        reads = [self.input, self.weights, self.bias]
        yield self._stage(target, "standardize", reads, [self.output, self._statistics])

    def backward_launches(self, target: Target) -> Iterator[Launch]:
        if not self.frozen:
            sums = ColumnSums(target, self.input, self.live)
            reads = [self.input, self._statistics, self.output.gradient, *sums.counting]
            summing = self._stage(target, "sum_gradients", reads, [sums.parts])
            yield replace(summing, grid=sums.grid, constants=sums.constants | dict(summing.constants))
            yield sums.totals_launch(self.weights.gradient, self.bias.gradient, Array.temporary([2, sums.pitch]))
        if self.input_gradient is not None:
            reads = [self.input, self._statistics, self.weights, self.output.gradient]
            yield self._stage(target, "pass_back", reads, [self.input_gradient])

    def _stage(self, target: Target, kernel: str, reads: Sequence[Array | None], writes: list[Array]) -> Launch:
        rows, columns = self._statistics.shape[0], self.input.shape[-1]
        return Launch(
            "normalization/layer_norm.cl",
            kernel,
            grid=row_teams(target, rows, columns),
            reads=reads,
            writes=writes,
            constants={kernel.upper(): 1, "ROWS": rows, "COLUMNS": columns, "EPSILON": self.epsilon},
        )
