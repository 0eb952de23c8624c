"""The unit that serves a data set in batches."""

import math
import time
from collections.abc import Iterator

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.flow.gates import Bool
from veles_lite.kernels.kernel_unit import KernelUnit
from veles_lite.kernels.launch import Launch, ceil_div, teams
from veles_lite.units import settings
from veles_lite.units.data import shuffle as shuffling
from veles_lite.units.data.dataset import PIXEL_RANGE, Dataset, Inputs, as_floats, is_pixels
from veles_lite.units.data.sequences import Sequences
from veles_lite.units.lengths import Lengths
from veles_lite.units.tensor import Tensor, kernel_type

SPLITS = ("train", "validation", "test")


class Loader(KernelUnit):
    """Each firing puts the next batch in `output` and `target`.

    An epoch is a shuffled pass over train, then a pass over validation. The last batch of a pass may be partial:
    its other rows are zero, and `output.live` tells the layers and the loss to leave them out.
    """

    MAPPING = ("loader",)

    def __init__(
        self,
        data: Dataset,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        if not isinstance(data, Dataset):
            raise BadFormatError(
                f"data must be a Dataset, not a {type(data).__name__}. Use Dataset(train=(x, y)) or load_dataset(name)."
            )
        with blame(self):
            self.data, self.batch_size, self.shuffle = (
                data,
                settings.whole("batch_size", batch_size),
                bool(shuffle),
            )
        self.output = Tensor(owner=self)
        self.target = self.output if data.train.y is None else Tensor(owner=self)
        self.indices = Array()
        """Each row's sample in its split, or -1."""
        self.live = Array.zeros([2], np.int32)
        self.training = Bool()
        """Whether the batch is one to learn from."""
        self.pass_ended = Bool()
        """Whether the batch is the last of its pass."""
        self._plan, self._positions = Array.zeros([4], np.int32), Array()
        self.restart()

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(len(self.data.train.x), self.batch_size)

    def restart(self) -> None:
        """Go back to before the first epoch."""
        self.epoch, self.split = 0, "validation"
        self.samples = self.position = 0
        """How many samples the pass has, and how many it has served."""
        self.train_seconds = 0.0
        """The wall time of the last training pass, known once the next pass begins."""
        self.next_split = "train"
        self.pass_ended.set(False)

    def prepare(self) -> None:
        batch, (x, y) = settings.whole("batch_size", self.batch_size), self.data.train
        self.output.allocate([batch, *x.shape[1:]], self.device.dtype)
        if y is not None:
            self.target.allocate([batch, *y.shape[1:]], np.int32 if y.dtype == np.int32 else self.device.dtype)
        self.output.live = self.target.live = self.live
        self.output.lengths = Lengths(batch, x.shape[1]) if isinstance(x, Sequences) else None
        if self.output.lengths is not None:
            self.output.lengths.expect(
                np.concatenate([s.lengths for s, _ in self.data.splits.values() if isinstance(s, Sequences)])
            )
        # Pixels are from 0 to 1 by their type.
        for tensor, side in ((self.output, 0), (self.target, 0 if y is None else 1)):
            given = {name: split[side] for name, split in self.data.splits.items()}
            tensor._known = {name: np.asarray(v) for name, v in given.items() if v is not None and not is_pixels(v)}
        self.indices.allocate([batch], np.int32)
        self._positions.allocate([batch], np.int32)
        self.restart()

    def run(self) -> None:
        if self.position == self.samples:
            self._start_pass()
        super().run()
        self.position = min(self.samples, self.position + self.indices.size)
        self.pass_ended.set(self.position == self.samples)

    def numpy_run(self) -> None:
        rows = np.arange(self.position, min(self.samples, self.position + self.indices.size))
        _, count, key, half_bits = self._plan.read().tolist()
        rows = shuffling.shuffled(rows, count, key) if half_bits else rows
        x, y = self.data.splits[self.split].take(rows)
        _write_rows(self.output, as_floats(x), 0)
        if y is not None:
            _write_rows(self.target, y if y.dtype == np.int32 else as_floats(y), 0)
        if self.output.lengths is not None and isinstance(x, Sequences):
            _write_rows(self.output.lengths, x.lengths, 0)
        _write_rows(self.indices, rows, -1)
        self.live.write([len(rows), bool(self.training)])

    def launches(self, target: Target) -> Iterator[Launch]:
        splits = [self.data.splits.get(name, (None, None)) for name in SPLITS]
        inputs, targets = (
            [None if v is None else Array.constant(np.asarray(v)) for v in side] for side in zip(*splits, strict=True)
        )
        batch, (x, y) = self.indices.size, self.data.train
        lengths = [Array.constant(x.lengths) if isinstance(x, Sequences) else None for x, _ in splits]
        features = math.prod(x.shape[1:])
        assert inputs[0] is not None
        yield Launch(
            "training/next_batch.cl",
            grid=teams(target, batch, features),
            reads=[self._plan, *inputs, *targets, *lengths],
            updates=[self._positions],
            writes=[self.output, None if y is None else self.target, self.output.lengths, self.indices, self.live],
            constants={
                "BATCH": batch,
                "SHUFFLE_ROUNDS": shuffling.ROUNDS,
                "FEATURES": features,
                "RAGGED": self.output.lengths is not None,
                "INPUT_TYPE": kernel_type(inputs[0]),
                "INPUT_RANGE": _range(x),
                "TARGET_FEATURES": 0 if y is None else y[0].size,
                "TARGET_TYPE": kernel_type(targets[0] or inputs[0]),
                "TARGET_RANGE": _range(y),
                "WHOLE_TARGETS": self.target.dtype == np.int32,
            },
        )

    def _start_pass(self) -> None:
        self.device.synchronize()
        now = time.perf_counter()
        if self.split == "train":
            self.train_seconds = now - self._pass_start
        self._pass_start: float = now
        self.split = self.next_split
        self.training.set(self.split == "train")
        self.next_split = "validation" if self.training else "train"
        self.epoch += bool(self.training)
        self.samples, self.position = len(self.data.splits[self.split].x), 0
        half_bits = shuffling.half_bits(self.samples) if self.training and self.shuffle else 0
        key = int(self.random(self.epoch).integers(2**31))
        self._plan.write([SPLITS.index(self.split), self.samples, key, half_bits])
        self._positions.write(np.arange(self.indices.size))


def _range(values: Inputs | None) -> float:
    return float(PIXEL_RANGE if values is not None and is_pixels(values) else 1)


def _write_rows(array: Array, rows: Values, fill: int) -> None:
    missing = [(0, array.shape[0] - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    array.write(np.pad(rows, missing, constant_values=fill))
