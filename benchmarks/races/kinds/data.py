"""Reading tables and images, predicting for a frame, and augmenting."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks.races import peers, tables
from benchmarks.races.race import Draw, Lineup, Peer, Target, Way, peer, race
from veles_lite.units import Dataset, RandomFlip, RandomRotation, Sequential, load_dataset, load_model

_SIDE = 64
_A_SECOND = Target(seconds=1)


def _all_samples(data: Dataset) -> np.ndarray:
    return np.concatenate([split.x for split in data.splits.values()])


@peer("pandas", "pandas")
def pandas(file: str) -> Iterator[Way]:
    import pandas

    def read(reader: Callable[[str], Any]) -> np.ndarray:
        frame = reader(file)
        frame.pop(tables.LABEL).factorize(sort=True)
        return frame.to_numpy(np.float32)

    readers = {"": pandas.read_parquet}
    if file.endswith(".csv"):
        readers = {engine: partial(pandas.read_csv, engine=engine) for engine in ("c", "pyarrow")}
    for mode, reader in readers.items():
        yield Way(partial(read, reader), mode, lambda reader=reader: np.sort(read(reader), axis=0))


@race(file=["csv", "parquet"], size=tables.SHAPES)
def load_table(draw: Draw, file: str, size: str) -> Lineup:
    frame, job = tables.of_size(draw, size)
    getattr(frame, f"to_{file}")(path := f"table.{file}", index=False)
    load = partial(load_dataset, path, label=tables.LABEL)
    ours = Way(load, answer=lambda: np.sort(_all_samples(load()), axis=0))
    return Lineup(job, ours, [pandas(path)], target=None if size == "small" else _A_SECOND)


@peer("pandas", "pandas")
def pandas_by_hand(file: str) -> Iterator[Way]:
    """It is told each column's type."""
    import pandas

    def read(engine: str) -> np.ndarray:
        frame = pandas.read_csv(file, engine=engine, parse_dates=["x7"])
        frame.pop(tables.LABEL).factorize(sort=True)
        days = (frame["x7"] - frame["x7"].min()).dt.total_seconds() / 86_400
        amounts = frame["x8"].str.replace("[$,]", "", regex=True).astype(float)
        frame = pandas.get_dummies(frame.assign(x7=days, x8=amounts), columns=["x5", "x6"])
        return frame.fillna(frame.mean()).to_numpy(np.float32)

    for engine in ("c", "pyarrow"):
        yield Way(partial(read, engine), engine, lambda engine=engine: np.sort(read(engine)[:, 5:7], axis=0))


@race(_A_SECOND)
def load_mixed_table(draw: Draw) -> Lineup:
    def days_and_amounts() -> np.ndarray:
        data = load()
        starts = dict(zip(data.preprocessing.table.names, data.preprocessing.table.starts, strict=False))
        return np.sort(_all_samples(data)[:, [starts["x7"], starts["x8"]]], axis=0)

    frame, job = tables.of_size(draw, "large")
    tables.with_other_types(draw, frame).to_csv(path := "table.csv", index=False)
    load = partial(load_dataset, path, label=tables.LABEL, missing="fill")
    return Lineup(f"{job}, of seven types", Way(load, answer=days_and_amounts), [pandas_by_hand(path)])


@race(size=["one-row", *tables.SHAPES])
def predict_frame(draw: Draw, size: str) -> Lineup:
    frame, job = tables.of_size(draw, "small" if size == "one-row" else size)
    snapshot, exported = tables.saved_model(frame)
    if size == "one-row":
        frame, job = frame[:1].copy(), f"1 row × {frame.shape[1]}"
    columns = frame.columns.drop(tables.LABEL)
    rival = peers.onnxruntime(exported, lambda run: run({"input": frame[columns].to_numpy(np.float32)}))
    return Lineup(job, partial(load_model(snapshot, "cpu").predict, frame), [rival])


def _photos(draw: Draw, count: int, size: tuple[int, int]) -> list[Path]:
    """Smooth colours with grain, which compress about as photographs do."""
    grain, paths = draw.integers(16, *size, 3).astype(np.uint8), []
    for number in range(count):
        colours = Image.fromarray(draw.integers(256, 6, 8, 3).astype(np.uint8)).resize(size[::-1])
        paths.append(path := Path("photos", f"class{number % 2}", f"{number}.jpg"))
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.minimum(colours, 240) + grain).save(path, quality=85)
    return paths


def _decoding(paths: list[Path], read: Callable[[Path], np.ndarray]) -> Way:
    def decode() -> np.ndarray:
        with ThreadPoolExecutor(peers.CORES) as threads:
            return np.stack([*threads.map(read, paths)])

    return Way(decode, peers.mode_of(peers.CORES), lambda: np.sort(decode(), axis=0).astype(np.float32))


def _read_with_pillow(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        image.draft(None, (_SIDE, _SIDE))
        return np.asarray(image.resize((_SIDE, _SIDE)))


def _read_with_opencv(scale: int, path: Path) -> np.ndarray:
    import cv2

    pixels = cv2.imread(str(path), getattr(cv2, f"IMREAD_REDUCED_COLOR_{scale}"))
    return cv2.resize(pixels, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)[..., ::-1]


@race()
def decode_jpegs(draw: Draw) -> Lineup:
    return _decoding_race(draw, draw.near(200), (384, 512), scale=4)


@race()
def decode_large_jpegs(draw: Draw) -> Lineup:
    return _decoding_race(draw, draw.near(32), (1500, 2000), scale=8)


def _decoding_race(draw: Draw, count: int, size: tuple[int, int], scale: int) -> Lineup:
    """`scale` is the most that such a JPEG can shrink by while it is decoded."""
    paths = _photos(draw, count, size)

    def load() -> Dataset:
        """A cache would hold them decoded."""
        with tempfile.TemporaryDirectory(dir=".") as empty, mock.patch.dict(os.environ, VELES_LITE_CACHE=empty):
            return load_dataset("photos", size=_SIDE, normalize=False)

    rivals = [
        Peer("Pillow", "PIL", lambda: [_decoding(paths, _read_with_pillow)]),
        Peer("OpenCV", "cv2", lambda: [_decoding(paths, partial(_read_with_opencv, scale))]),
    ]
    ours = Way(load, answer=lambda: np.sort(_all_samples(load()), axis=0))
    return Lineup(f"{len(paths)} of {size[0]}×{size[1]}, to {_SIDE}×{_SIDE}", ours, rivals, tolerance=0.05)


@peer("PyTorch", "torch")
def flip_and_rotate(x: np.ndarray, degrees: float) -> Iterator[Way]:
    import torch
    from torch.nn import functional

    images = torch.from_numpy(x).permute(0, 3, 1, 2)

    def augment() -> np.ndarray:
        angles, flips = (2 * torch.rand(len(x)) - 1) * math.radians(degrees), torch.randn(len(x)).sign()
        cos, sin, zero = angles.cos(), angles.sin(), torch.zeros(len(x))
        maps = torch.stack([flips * cos, flips * -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
        grid = functional.affine_grid(maps, images.shape, align_corners=False)
        return functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1).numpy()

    yield from peers.on_torch_threads(augment, answer=partial(_mean_image, augment))


def _mean_image(augment: Callable[[], np.ndarray]) -> np.ndarray:
    """Each side draws for itself, so only the means over many draws can agree."""
    return np.mean([augment().mean(axis=0) for _ in range(12)], axis=0)


@race(Target(2))
def augment(draw: Draw) -> Lineup:
    return _augmenting_race(draw, draw.near(128), draw.near(_SIDE))


@race(Target(2))
def augment_large(draw: Draw) -> Lineup:
    return _augmenting_race(draw, draw.near(32), draw.near(224))


def _augmenting_race(draw: Draw, count: int, side: int, degrees: float = 15) -> Lineup:
    x = np.tile(draw.random.random((side, side, 3), np.float32), (count, 1, 1, 1))
    work = partial(Sequential(RandomFlip(), RandomRotation(degrees)), x, "cpu")
    ours = Way(work, answer=partial(_mean_image, work))
    return Lineup(f"Flip and rotate {count} of {side}×{side}×3", ours, [flip_and_rotate(x, degrees)], tolerance=0.1)
