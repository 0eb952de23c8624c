"""The unit that serves a data set in batches."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite import settings
from veles_lite.array import MAX_ELEMENTS, Array, Values
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.kernels.launch import Launch, ceil_div, teams
from veles_lite.ops.sizes import Lengths, Steps
from veles_lite.units.batches.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Tensor, kernel_type
from veles_lite.units.data import shuffle as shuffling
from veles_lite.units.data.dataset import Dataset, Split
from veles_lite.units.data.rows import Rows
from veles_lite.units.data.samples import PIXEL_RANGE, Inputs, as_floats, is_pixels
from veles_lite.units.data.streaming import Prefetcher, window_rows
from veles_lite.units.parallel.ranks import Ranks

SPLITS = ("train", "validation", "test")


class Place(NamedTuple):
    """A position in a pass."""

    split: str
    epoch: int
    position: int


class Loader(KernelUnit):
    """Each firing puts the next batch in `output` and `target`.

    An epoch is a shuffled pass over train, then a pass over validation. The last batch of a pass may be partial:
    its other rows are zero, and `output.live` tells the layers and the loss to leave them out.
    The data set lies on the device if it fits. Otherwise it is `streamed`, in the same order. Among several `ranks`,
    each serves its own slice of every batch.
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
            self.data, self.batch_size, self.shuffle = data, settings.whole("batch_size", batch_size), bool(shuffle)
        self.output = Tensor(owner=self)
        self.target = self.output if data.train.y is None else Tensor(owner=self)
        self.indices = Array()
        """Each row's sample in its split, or -1."""
        self.ranks = Ranks()
        self.training = Bool()
        """Whether the batch is one to learn from."""
        self.live = Live(training=self.training)
        self.pass_ended = Bool()
        """Whether the batch is the last of its pass."""
        self.streamed = False
        self._plan, self._positions = Array.zeros([4], np.int32), Array()
        self.start_over()

    @property
    def steps_per_epoch(self) -> int:
        return ceil_div(len(self.data.train.x), self.batch_size)

    def start_over(self) -> None:
        """Go back to before the first epoch."""
        self.epoch, self.split = 0, "validation"
        self.samples = self.position = 0
        """How many samples the pass has, and how many it has served."""
        self.train_seconds = 0.0
        """The wall time of the last training pass, known once the next pass begins."""
        self.next_split = "train"
        self._pass_start, self._window_place = time.perf_counter(), Place("", 0, 0)
        self.pass_ended.set(False)

    def saved_progress(self) -> dict[str, Any]:
        """Where it stands, for `resume_from`."""
        seconds = time.perf_counter() - self._pass_start if self.split == "train" else self.train_seconds
        split, position = self.split, self.position
        if split == "test":  # it is scored anew at every end
            split, position = "validation", len(self.data.validation.x)
        return {"epoch": self.epoch, "split": split, "position": position, "train_seconds": seconds}

    def resume_from(self, epoch: int, split: str, position: int, train_seconds: float) -> None:
        self._enter(Place(split, epoch, position))
        self.train_seconds, self._pass_start = train_seconds, time.perf_counter() - train_seconds

    def prepare(self) -> None:
        self._whole_batch, (x, y) = settings.whole("batch_size", self.batch_size), self.data.train
        self._rows = self.ranks.rows(self._whole_batch)
        batch = len(self._rows)
        self._splits = self.data.splits
        if scaling := self.data.preprocessing.targets:
            self._splits = {name: Split(s.x, scaling.apply(np.asarray(s.y))) for name, s in self._splits.items()}
        self.output.allocate([batch, *x.shape[1:]], self.device.dtype)
        if y is not None:
            self.target.allocate([batch, *y.shape[1:]], np.int32 if y.dtype == np.int32 else self.device.dtype)
        self.output.live = self.target.live = self.live
        self._lengths = Lengths(batch) if isinstance(x, Sequences) else None
        self.output.steps = None if self._lengths is None else Steps(x.shape[1], self._lengths)
        if self._lengths is not None:
            sequences = (given for given, _ in self._splits.values() if isinstance(given, Sequences))
            self._lengths.expect(np.concatenate([given.lengths for given in sequences]))
        self.target.from_bytes = is_pixels(x if y is None else y)
        for tensor, side in ((self.output, 0), (self.target, 0 if y is None else 1)):
            given = {name: split[side] for name, split in self._splits.items()}
            tensor.known = {name: np.asarray(values) for name, values in given.items() if _arrives_as_it_is(values)}
        if self.data.preprocessing.inputs:
            self.output.known = {}
        self.indices.allocate([batch], np.int32)
        self._positions.allocate([batch], np.int32)
        self.streamed = not self._fits()
        if self.streamed:
            self._window_rows = window_rows(self.data.train, self._whole_batch, self._room())
            self._prefetcher, held = Prefetcher(self._gather), self._window_rows // self._whole_batch * batch
            self._window_arrays = [
                None if part is None else Array.zeros([held, *part.shape[1:]], part.dtype)
                for part in _parts(self.data.train.take(slice(1)))
            ]
        self.start_over()

    def run(self) -> None:
        if self.position == self.samples:
            self._start_pass()
        if self.streamed:
            self._move_window()
        super().run()
        self.position = min(self.samples, self.position + self._whole_batch)
        self.pass_ended.set(self.position == self.samples)

    def numpy_run(self) -> None:
        rows = self._samples_from(Place(self.split, self.epoch, self.position), self._whole_batch)
        if self.streamed:
            first = self.position % self._window_rows // self._whole_batch * len(self._rows)
            x, y = self._window.take(slice(first, first + len(rows)))
        else:
            x, y = self._splits[self.split].take(rows)
        scaling = self.data.preprocessing.inputs
        _write_rows(self.output, scaling.apply(as_floats(x)) if scaling else as_floats(x), 0)
        if y is not None:
            _write_rows(self.target, np.asarray(y) if y.dtype == np.int32 else as_floats(y), 0)
        if self._lengths is not None and isinstance(x, Sequences):
            _write_rows(self._lengths, x.lengths, 0)
        _write_rows(self.indices, rows, -1)
        self.live.write([len(rows), bool(self.training), self._rows.start])

    def launches(self, target: Target) -> Iterator[Launch]:
        splits = self._splits
        stores = [
            self._window_arrays if self.streamed else [None if p is None else Array.constant(p) for p in _parts(split)]
            for split in (splits.get(name, splits["validation"].take(slice(1))) for name in SPLITS)
        ]
        inputs, targets, lengths = zip(*stores, strict=True)
        batch, (x, y), scaling = self.indices.size, self.data.train, self.data.preprocessing.inputs
        features, scales = math.prod(x.shape[1:]), None
        if scaling:
            scales = Array(np.tile(np.array([scaling.mean, scaling.deviation], np.float32), features // x.shape[-1]))
        yield Launch(
            "training/next_batch.cl",
            grid=teams(target, batch, features),
            reads=[self._plan, scales, *inputs, *targets, *lengths],
            updates=[self._positions],
            writes=[self.output, None if y is None else self.target, self._lengths, self.indices, self.live],
            constants={
                "BATCH": batch,
                "WHOLE_BATCH": self._whole_batch,
                "FIRST_ROW": self._rows.start,
                "SHUFFLE_ROUNDS": shuffling.ROUNDS,
                "WINDOW": self._window_rows if self.streamed else 0,
                "FEATURES": features,
                "SCALED": scales is not None,
                "RAGGED": self._lengths is not None,
                "INPUT_TYPE": kernel_type(inputs[0]),
                "INPUT_RANGE": _range(x),
                "TARGET_FEATURES": 0 if y is None else math.prod(y.shape[1:]),
                "TARGET_TYPE": kernel_type(targets[0] or inputs[0]),
                "TARGET_RANGE": _range(y),
                "WHOLE_TARGETS": self.target.dtype == np.int32,
            },
        )

    def _fits(self) -> bool:
        given = [values for split in self._splits.values() for values in split if values is not None]
        if any(isinstance(values, Rows) for values in given):
            return False
        arrays = [np.asarray(values) for values in given]
        return (
            sum(array.nbytes for array in arrays) <= self._room()
            and max(array.size for array in arrays) <= MAX_ELEMENTS
        )

    def _room(self) -> float:
        """The bytes of data that the device may hold. Its largest buffer may be all its memory."""
        return self.device.target.largest_buffer / 2 if isinstance(self.device, KernelDevice) else math.inf

    def _start_pass(self) -> None:
        self.device.synchronize()
        now = time.perf_counter()
        if self.split == "train":
            self.train_seconds = now - self._pass_start
        self._pass_start = now
        self._enter(Place(self.next_split, self.epoch + (self.next_split == "train"), 0))

    def _enter(self, place: Place) -> None:
        self.split, self.epoch, self.position = place
        self.training.set(self.split == "train")
        self.next_split = "validation" if self.training else "train"
        self.samples = len(self._splits[self.split].x)
        key = self._shuffle_key(place)
        half_bits = 0 if key is None else shuffling.half_bits(self.samples)
        self._plan.write([SPLITS.index(self.split), self.samples, key or 0, half_bits])
        self._positions.write(self.position + np.array(self._rows))

    def _shuffle_key(self, place: Place) -> int | None:
        return int(self.random(place.epoch).integers(2**31)) if place.split == "train" and self.shuffle else None

    def _samples_from(self, place: Place, count: int) -> Values:
        """Those of this rank, among so many from the start of a batch on."""
        samples, key = len(self._splits[place.split].x), self._shuffle_key(place)
        positions = np.arange(place.position, min(samples, place.position + count))
        rows = positions % self._whole_batch
        positions = positions[(rows >= self._rows.start) & (rows < self._rows.stop)]
        return positions if key is None else shuffling.shuffled(positions, samples, key)

    def _gather(self, place: Place) -> Split:
        return self._splits[place.split].take(self._samples_from(place, self._window_rows))

    def _move_window(self) -> None:
        place = Place(self.split, self.epoch, self.position - self.position % self._window_rows)
        if place == self._window_place:
            return
        following = place._replace(position=place.position + self._window_rows)
        if following.position >= self.samples:
            following = Place(self.next_split, self.epoch + (self.next_split == "train"), 0)
        self._window, self._window_place = self._prefetcher.take(place, following), place
        for array, part in zip(self._window_arrays, _parts(self._window), strict=True):
            if isinstance(self.device, KernelDevice) and array is not None and part is not None:
                _write_rows(array, part, 0)


def _parts(split: Split) -> list[Values | None]:
    """Inputs, targets and lengths."""
    x, y = split
    return [np.asarray(x), None if y is None else np.asarray(y), x.lengths if isinstance(x, Sequences) else None]


def _arrives_as_it_is(values: Inputs | None) -> bool:
    """Whether a unit can check all of these values beforehand, without converting them or reading the disk."""
    return values is not None and not is_pixels(values) and not isinstance(values, Rows)


def _range(values: Inputs | None) -> float:
    return float(PIXEL_RANGE if values is not None and is_pixels(values) else 1)


def _write_rows(array: Array, rows: Values, fill: int) -> None:
    missing = [(0, array.shape[0] - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    array.write(np.pad(rows, missing, constant_values=fill) if missing[0][1] else rows)
