"""The unit that serves a data set in batches."""

import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from veles_lite import settings
from veles_lite.array import MAX_ELEMENTS, Array, Values
from veles_lite.data.dataset import Dataset
from veles_lite.data.lazy import SIDES
from veles_lite.data.parts import as_parts
from veles_lite.data.preprocessing import Scaling
from veles_lite.data.rows import Rows
from veles_lite.data.samples import PIXEL_RANGE, Inputs, as_floats, is_pixels
from veles_lite.data.split import Key, Split
from veles_lite.devices.device import KernelDevice, Target
from veles_lite.errors import BadFormatError, blame
from veles_lite.flow.gates import Bool
from veles_lite.flow.kernel_unit import KernelUnit
from veles_lite.flow.precision import floats_of
from veles_lite.flow.steady import Steady
from veles_lite.kernels.launch import Launch, ceil_div, teams
from veles_lite.kernels.number_types import number_type
from veles_lite.ops.dtypes import DOUBLE
from veles_lite.ops.steps import Lengths
from veles_lite.sequences import Sequences
from veles_lite.units.batches.tensor import Live, Targets, Tensor, parts_of, steps_of
from veles_lite.units.loading import shuffle as shuffling
from veles_lite.units.loading.streaming import Prefetcher, window_rows
from veles_lite.units.loading.trial import ExpectedBatch
from veles_lite.units.parallel.ranks import Ranks

SPLITS = ("train", "validation", "test")
_ALWAYS_GRANTED, _KEYS_AHEAD = 4096, 16
# The values of a sample that one work-group copies.
_PIECE = {"cpu": 2**16, "gpu": 2**10}
# On a CPU, a work-group takes up to so many rows, with up to so many values in all.
_MOST_ROWS, _MOST_VALUES = 64, 2**13


class Place(NamedTuple):
    """A position in a pass."""

    split: str
    epoch: int
    position: int


class Loader(KernelUnit, Steady):
    """Each firing puts the next batch in `output`, `target` and `weights`. Of a dict, the arrays are their `parts`.

    An epoch is a shuffled pass over train, then a pass over validation. The last batch of a pass has fewer rows, if
    that many samples are left.
    The data set lies on the device if it fits. Otherwise it is `streamed`, in the same order. Among several `ranks`,
    each serves its own slice of every batch.

    Args:
        data: A `Dataset`.
        batch_size: The most rows of a batch.
        shuffle: Whether each epoch has an order of its own.

    Examples:
        >>> loader = Loader(load_dataset("digits"), batch_size=16)
        >>> loader.initialize("auto")
        >>> loader.run()
        >>> loader.output.shape, loader.split
        ((16, 8, 8, 1), 'train')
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
            self.data, self.batch_size, self.shuffle = data, settings.integer("batch_size", batch_size), bool(shuffle)
        self.batch_size = self.capped_batch_size(self.batch_size)
        self.output = Tensor(owner=self)
        self.target = self.output if data.train.y is None else Tensor(owner=self)
        self.weights = None if data.train.weights is None else Tensor(owner=self)
        self.indices = Array()
        """Each row's sample in its split."""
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
        return ceil_div(self.data.train.samples, self.batch_size)

    def capped_batch_size(self, batch_size: int) -> int:
        """A batch far larger than any split would only take memory."""
        return min(batch_size, max(_ALWAYS_GRANTED, *(split.samples for split in self.data.splits.values())))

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
        self._resting = False
        self._keys_ahead: dict[int, int] = {}

    def end_the_pass(self) -> None:
        """Leave out the batches that are still to come."""
        self.position = self.samples

    def skip_a_pass(self) -> None:
        """Between two passes, take the place of all firings of the next. Their launches follow."""
        if self.next_split == "train" and self.shuffle and self.epoch + 1 not in self._keys_ahead:
            # One after another, they take a third of the time.
            epochs = range(self.epoch + 1, self.epoch + 1 + _KEYS_AHEAD)
            self._keys_ahead = {epoch: self._draw_key(epoch) for epoch in epochs}
        self._start_pass()
        self.end_the_pass()
        self.pass_ended.set(True)

    def rest(self) -> None:
        """Serve no more batches. A firing then ends an empty test pass."""
        self.split, self.samples, self.position, self._resting = "test", 0, 0, True
        self.training.set(False)

    def batch_at(self, position: int) -> dict[Array, Values]:
        """What its arrays will hold at this place of the pass, or nothing if this rank has no sample there."""
        rows = self._samples_from(Place(self.split, self.epoch, position), self._whole_batch)
        return self._as_served(self._splits[self.split].take(rows, self.epoch)) if rows.size else {}

    def saved_progress(self) -> dict[str, Any]:
        """Where it stands, for `resume_from`."""
        seconds = time.perf_counter() - self._pass_start if self.split == "train" else self.train_seconds
        split, position = self.split, self.position
        if split == "test":  # it is scored anew at every end
            split, position = "validation", self.data.validation.samples
        return {"epoch": self.epoch, "split": split, "position": position, "train_seconds": seconds}

    def resume_from(self, epoch: int, split: str, position: int, train_seconds: float) -> None:
        self._enter(Place(split, epoch, position))
        self.train_seconds, self._pass_start = train_seconds, time.perf_counter() - train_seconds

    def prepare(self) -> None:
        self._whole_batch = settings.integer("batch_size", self.batch_size)
        self._rows = self.ranks.rows(self._whole_batch)
        batch, self._splits = len(self._rows), self.data.splits
        if (floats := floats_of(self)) == DOUBLE:
            self._splits = {name: split.in_doubles() for name, split in self._splits.items()}
        if scaling := self.data.preprocessing.targets:
            self._splits = {
                name: Split(s.x, scaling.apply(np.asarray(s.y, floats if floats == DOUBLE else None)), s.weights)
                for name, s in self._splits.items()
            }
        self._arrays: dict[Key, Array] = {}
        train = self._splits["train"]
        for side, whole, given in zip(
            SIDES, (self.output, self.target, self.weights), (*train, train.weights), strict=True
        ):
            if whole is not None and given is not None:
                whole.live = self.live
                for key, tensor in whole.arrange(as_parts(given), batch, floats_of(self)).items():
                    self._shape(tensor, (side, key), batch)
        for key, source in self.data.target_inputs.items():
            (self.target.parts[key] if key else self.target).steps = steps_of(parts_of(self.output)[source])
        self.output.targets = Targets({part: [part] for part in self.target.parts.values() or [self.target]})
        self.indices.allocate([batch], np.int32)
        self._largest = max(array.size for array in self._arrays.values()) // batch
        on_gpu = isinstance(self.device, KernelDevice) and self.device.target.shapes == "gpu"
        self._pieces = ceil_div(self._largest, _PIECE["gpu" if on_gpu else "cpu"])
        self._group_rows = 1 if on_gpu else max(1, min(batch, _MOST_ROWS, _MOST_VALUES // self._largest))
        self._first_rows = np.repeat(self._rows[:: self._group_rows], self._pieces).astype(np.int32)
        self._positions.allocate(self._first_rows.shape, np.int32)
        self.streamed = not self._fits()
        if self.streamed:
            self._window_rows = window_rows(train, self._whole_batch, self._room())
            self._prefetcher, held = Prefetcher(self._gather), self._window_rows // self._whole_batch * batch
            empty = _arrays_of(train.take(slice(0))).items()
            self._window_arrays = {key: Array.zeros([held, *part.shape[1:]], part.dtype) for key, part in empty}
        self.live.first_row, self.live.is_shared, self._has_samples = self._rows.start, self.ranks.size > 1, False
        self._batches = [*{*self._arrays.values(), self.output, self.target, self.indices}]
        self._resized = 0, 0
        self.start_over()

    def _shape(self, tensor: Tensor, key: Key, batch: int) -> None:
        given = {name: split.columns[key] for name, split in self._splits.items()}
        values, self._arrays[key] = given["train"], tensor
        tensor.allocate([batch, *values.shape[1:]], np.int32 if values.dtype == np.int32 else floats_of(self))
        tensor.live, tensor.steps, tensor.from_bytes = self.live, None, is_pixels(values)
        known = {name: np.asarray(part) for name, part in given.items() if _arrives_as_it_is(part)}
        tensor.known = {} if self._scaling(key) else known
        if isinstance(values, Sequences):
            lengths = self._arrays["lengths", key[1]] = Lengths(batch)
            tensor.end_at(lengths)
            lengths.expect(np.concatenate([part.lengths for part in given.values() if isinstance(part, Sequences)]))

    def _scaling(self, key: Key) -> Scaling | None:
        return self.data.preprocessing_of(key[1]).inputs if key[0] == "x" else None

    def run(self) -> None:
        if self._resting:
            self.pass_ended.set(True)
            return
        if self.position == self.samples:
            self._start_pass()
        if self.streamed:
            self._move_window()
        rows = min(len(self._rows), self.samples - self.position - self._rows.start)
        if rows > 0:
            self._resize(len(self._rows))
            super().run()
            self._resize(rows)
            self._has_samples = True
        else:
            self._stand_idle()
        self.position = min(self.samples, self.position + self._whole_batch)
        self.pass_ended.set(self.position == self.samples)

    def steady_firings(self) -> int:
        """Up to the last batch of the pass, or the end of the window. Ranks must meet at every step."""
        if self.ranks.size > 1:
            return 0
        left = self.samples - self.position - 1
        return max(0, min(left, -self.position % self._window_rows) if self.streamed else left) // self._whole_batch

    def skip_firings(self, count: int) -> None:
        self.position += count * self._whole_batch

    def counters(self) -> list[tuple[object, str]]:
        return [(self, "position")]

    def numpy_run(self) -> None:
        rows = self._samples_from(Place(self.split, self.epoch, self.position), self._whole_batch)
        if self.streamed:
            first = self.position % self._window_rows // self._whole_batch * len(self._rows)
            samples = self._window.take(slice(first, first + len(rows)))
        else:
            samples = self._splits[self.split].take(rows)
        self._write(samples, rows)
        self.live.write([len(rows), bool(self.training), self._rows.start])

    def launches(self, target: Target) -> Iterator[Launch]:
        own = {name: self._window_arrays if self.streamed else _constants_of(s) for name, s in self._splits.items()}
        stored = [own.get(name, own["validation"]) for name in SPLITS]
        reads: list[Array | None] = [self._plan]
        table, batch = [], len(self._rows)
        for number, (key, array) in enumerate(self._arrays.items()):
            count, scales, source = math.prod(array.shape[1:]), None, stored[0][key]
            if scaling := self._scaling(key):
                pair = np.array([scaling.mean, scaling.deviation], array.dtype)
                scales = Array(np.tile(pair, count // array.shape[-1]))
            reads += [scales, *(arrays[key] for arrays in stored)]
            types = f"{number_type(source.device_dtype).entry}, {number_type(array.device_dtype).entry}"
            divisor = PIXEL_RANGE if source.dtype == np.uint8 else 1
            table.append(f"X({number}, {types}, {count}, {divisor}.0f, {int(scales is not None)})")
        typed = [*self._arrays.values(), *stored[0].values()]
        yield Launch(
            "training/next_batch.cl",
            grid=teams(target, self._positions.size, self._largest),
            reads=reads,
            updates=[self._positions],
            writes=[*self._arrays.values(), self.indices, self.live],
            constants={
                "BATCH": batch,
                "ROWS": self._group_rows,
                "PIECES": self._pieces,
                "WHOLE_BATCH": self._whole_batch,
                "FIRST_ROW": self._rows.start,
                "SHUFFLE_ROUNDS": shuffling.ROUNDS,
                "WINDOW": self._window_rows if self.streamed else 0,
                "COLUMNS(X)": " ".join(table),
            },
            includes=number_type(DOUBLE).files if any(array.dtype == DOUBLE for array in typed) else (),
        )

    def _write(self, samples: Split, rows: Values) -> None:
        self._resize(len(rows))
        for array, values in self._as_served(samples).items():
            array.write(values)
        self.indices.write(rows)

    def _as_served(self, samples: Split) -> dict[Array, Values]:
        served = {}
        for key, values in _arrays_of(samples).items():
            array, scaling = self._arrays[key], self._scaling(key)
            values = values if values.dtype == np.int32 else as_floats(values, array.dtype)
            served[array] = scaling.apply(values) if scaling else values
        return served

    def _resize(self, rows: int) -> None:
        """Its kernel fills a whole batch, whose first rows then stay where they are."""
        if self._resized == (rows, Array.reshapings[0]):
            return
        for array in self._batches:
            shape = array.shape
            if rows < shape[0]:
                array.truncate(rows)
            elif rows > shape[0]:
                array.resize((rows, *shape[1:]))
        self._resized = rows, Array.reshapings[0]

    def _stand_idle(self) -> None:
        """A rank with no sample left must still join the others' sums. It repeats one, which counts for nothing."""
        if not self._has_samples:
            first = np.zeros(1, np.int32)
            self._write(self._splits[self.split].take(first), first)
        self._resize(1)
        self.live.write([0, bool(self.training), self._rows.start])

    def _fits(self) -> bool:
        given = [values for split in self._splits.values() for values in split.columns.values()]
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
        self.samples = self._splits[self.split].samples
        self._point_the_kernel_at(place)

    def _point_the_kernel_at(self, place: Place) -> None:
        samples, key = self._splits[place.split].samples, self._shuffle_key(place)
        half_bits = 0 if key is None else shuffling.half_bits(samples)
        self._plan.hold(np.array([SPLITS.index(place.split), samples, key or 0, half_bits], np.int32))
        self._positions.hold(self._first_rows + np.int32(place.position))

    def _trial_reference(self) -> ExpectedBatch:
        """For the first batch of training. A stream's samples aren't on the device yet, so only their indices count."""
        self._point_the_kernel_at(place := Place("train", 1, 0))

        def serve() -> dict[Array, Values]:
            rows = self._samples_from(place, self._whole_batch)
            has_samples = rows.size and not self.streamed
            return {self.indices: rows, **(self._as_served(self._splits["train"].take(rows)) if has_samples else {})}

        return ExpectedBatch(self, serve)

    def _shuffle_key(self, place: Place) -> int | None:
        shuffled = place.split == "train" and self.shuffle and not self.data.train.is_a_stream
        return (self._keys_ahead.get(place.epoch) or self._draw_key(place.epoch)) if shuffled else None

    def _draw_key(self, epoch: int) -> int:
        return int(self.random(epoch).integers(2**31))

    def _samples_from(self, place: Place, count: int) -> Values:
        """Those of this rank, among so many from the start of a batch on."""
        samples, key = self._splits[place.split].samples, self._shuffle_key(place)
        positions = np.arange(place.position, min(samples, place.position + count))
        rows = positions % self._whole_batch
        positions = positions[(rows >= self._rows.start) & (rows < self._rows.stop)]
        return positions if key is None else shuffling.shuffled(positions, samples, key)

    def _gather(self, place: Place) -> Split:
        rows = self._samples_from(place, self._window_rows)
        return self._splits[place.split].take(rows, place.epoch if place.split == "train" else 1)

    def _move_window(self) -> None:
        place = Place(self.split, self.epoch, self.position - self.position % self._window_rows)
        if place == self._window_place:
            return
        following = place._replace(position=place.position + self._window_rows)
        if following.position >= self.samples:
            following = Place(self.next_split, self.epoch + (self.next_split == "train"), 0)
        self._window, self._window_place = self._prefetcher.take(place, following), place
        for key, values in _arrays_of(self._window).items() if isinstance(self.device, KernelDevice) else ():
            _write_rows(self._window_arrays[key], values)


def _arrays_of(split: Split) -> dict[Key, Values]:
    columns = split.columns.items()
    lengths = {("lengths", key): values.lengths for (_, key), values in columns if isinstance(values, Sequences)}
    return {key: np.asarray(values) for key, values in columns} | lengths


def _constants_of(split: Split) -> dict[Key, Array]:
    return {key: Array.constant(values) for key, values in _arrays_of(split).items()}


def _arrives_as_it_is(values: Inputs) -> bool:
    """Whether a unit can check all of these values beforehand, without converting them or reading the disk."""
    return not is_pixels(values) and not isinstance(values, Rows)


def _write_rows(array: Array, rows: Values) -> None:
    missing = [(0, array.shape[0] - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    array.write(np.pad(rows, missing) if missing[0][1] else rows)
