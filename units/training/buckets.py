"""Arrays that the ranks sum as one flat buffer. See ocl/training/bucket.cl."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np

from veles_lite.array import Array, Values
from veles_lite.devices.device import Device, KernelDevice, Target
from veles_lite.kernels.launch import Launch, ceil_div, teams
from veles_lite.kernels.number_types import number_type
from veles_lite.kernels.program import Program
from veles_lite.units.losses.loss import Loss
from veles_lite.units.losses.tallies import WEIGHT
from veles_lite.units.parallel.ranks import Ranks

Weighting = Literal["denominator", "samples", "none"]
"""What a rank's arrays count by in the mean: its loss's denominator, or its samples. With none, they are only added."""

_BUCKET_VALUES, _MOST_BUCKETS = 2**20, 4
_ARRAYS_PER_LAUNCH = 100
_CHUNK = {"cpu": 16384, "gpu": 1024}


def in_buckets(arrays: Sequence[Array]) -> list[list[Array]]:
    room = max(_BUCKET_VALUES, sum(array.size for array in arrays) / _MOST_BUCKETS)
    starts = itertools.accumulate((array.size for array in arrays), initial=0)
    groups = itertools.groupby(zip(arrays, starts, strict=False), lambda pair: (pair[1] // room, pair[0].dtype))
    return [[array for array, _ in group] for _, group in groups]


def weight_of(loss: Loss, weighting: Weighting) -> float:
    """This rank's, in the last batch."""
    samples = int(loss.live.read()[0])
    weights = {"denominator": loss.tallies.read()[:, WEIGHT].sum(), "samples": samples, "none": samples > 0}
    return float(weights[weighting])


class Bucket:
    """Its arrays times a weight, side by side, and last that weight. A step calls `pack`, `start` and `finish`."""

    def __init__(self, device: Device, arrays: Sequence[Array], loss: Loss, weighting: Weighting) -> None:
        *starts, self._size = itertools.accumulate((array.size for array in arrays), initial=0)
        self.places, self._loss, self._weighting = dict(zip(arrays, starts, strict=True)), loss, weighting
        self._copied: Callable[[], None] = lambda: None
        self._summed: Callable[[], None] | None = None
        self._device = device if isinstance(device, KernelDevice) else None
        if self._device is None:
            self.values: Values = np.zeros(self._size + 1, arrays[0].dtype)
            return
        self._flat = Array.zeros([self._size + 1], arrays[0].device_dtype)
        self.values = self._device.staging(self._flat.size, self._flat.dtype)
        self._packing = Program(self._device, lambda target: [self._weigh(target), *self._moves(target, False)])
        self._unpacking = Program(self._device, lambda target: self._moves(target, True))

    def pack(self) -> None:
        """On a GPU, this only queues the work."""
        if self._device is not None:
            self._packing.run()
            self._copied = self._device.start_download(self._flat.buffer(self._device), self.values)
            return
        self.values[-1] = weight = weight_of(self._loss, self._weighting)
        with np.errstate(all="ignore"):  # the decision finds what isn't finite
            for array, start in self.places.items():
                self.values[start : start + array.size] = array.read().reshape(-1) * weight if weight else 0

    def start(self, ranks: Ranks) -> None:
        if self._summed is None:
            self._copied()
            self._summed = ranks.start_sum(self.values, in_background=True)

    def finish(self) -> None:
        """Waits for the sum, and puts the means into the arrays."""
        assert self._summed is not None
        wait, self._summed = self._summed, None
        wait()
        if self._device is not None:
            self._device.upload(self._flat.buffer(self._device, write=True), self.values)
            self._unpacking.run()
            return
        weight = 1 if self._weighting == "none" else self.values[-1].item() or 1
        with np.errstate(all="ignore"):
            for array, start in self.places.items():
                array.write(self.values[start : start + array.size].reshape(array.shape) / weight)

    def _weigh(self, target: Target) -> Launch:
        (rows, columns), most = self._loss.tallies.shape, {"denominator": 0, "samples": 2**31 - 1, "none": 1}
        constants = {"ROWS": rows, "COLUMNS": columns, "COLUMN": WEIGHT, "MOST_SAMPLES": most[self._weighting]}
        tally = number_type(self._loss.tallies.device_dtype)
        return Launch(
            "training/bucket.cl",
            "weigh",
            grid=teams(target, 1, rows),
            reads=[self._loss.tallies, self._loss.live],
            updates=[self._flat],
            constants=constants | {"SIZE": self._size, "TALLY": tally.entry},
            includes=tally.files,
            dtype=self._flat.dtype,
        )

    def _moves(self, target: Target, unpacking: bool) -> Iterator[Launch]:
        chunk = _CHUNK[target.shapes]
        constants = {"SIZE": self._size, "CHUNK": chunk, "UNPACKING": unpacking, "SUMMED": self._weighting == "none"}
        for first in range(0, len(self.places), _ARRAYS_PER_LAUNCH):
            arrays = [*self.places][first : first + _ARRAYS_PER_LAUNCH]
            *firsts, groups = itertools.accumulate((ceil_div(array.size, chunk) for array in arrays), initial=0)
            table = (f"X({n}, {array.size}, {firsts[n]}, {self.places[array]})" for n, array in enumerate(arrays))
            yield Launch(
                "training/bucket.cl",
                "move",
                grid=teams(target, groups, chunk),
                reads=[self._flat] if unpacking else arrays,
                updates=[] if unpacking else [self._flat],
                writes=arrays if unpacking else [],
                constants=constants | {"ARRAYS(X)": " ".join(table)},
                dtype=self._flat.dtype,
            )
