"""Pipelines from files to results, beside plain scripts, and what the engine takes for each firing and each item."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.races.processes import python, script
from benchmarks.races.race import Draw, Lineup, Peer, Target, Timed, race, require, timed
from veles_lite import Pipeline, Sink, Source, imread
from veles_lite.workflows import microscopy

SPOTS = """
import json, sys
from pathlib import Path
import numpy as np, tifffile
from scipy import ndimage

def spots(frames, out, sigma, threshold):
    with open(out, "w") as lines:
        for file in sorted(Path(frames).glob("*.tif")):
            frame = tifffile.imread(file).astype(np.float32)
            narrow, wide = (ndimage.gaussian_filter(frame, size, mode="mirror") for size in (sigma, 2 * sigma))
            image = narrow - wide
            is_a_peak = (image > threshold) & (image >= ndimage.maximum_filter(image, 3))
            rows, columns = np.divmod(np.flatnonzero(is_a_peak), image.shape[1])
            line = {"item": file.name, "spots": len(rows), "brightness": float(image[rows, columns].mean())}
            print(json.dumps(line | {"rows": rows.tolist(), "columns": columns.tolist()}), file=lines)
"""


def folder_of_frames(draw: Draw, count: int, size: int) -> tuple[Path, str]:
    """16-bit TIFFs of spots in noise. They differ by a shift, which takes less time than drawing each."""
    require("scipy")
    import tifffile

    folder = Path(draw.cleanup.enter_context(tempfile.TemporaryDirectory(dir="."))).resolve()
    rows, columns, count = draw.near(size), draw.near(size), draw.near(count)
    whole = np.tile(microscopy.made_up_frame(draw.between(50, 150)), (rows // 512 + 2, columns // 512 + 2))
    for number in range(count):
        down, across = 32 * draw.integers(16, 2)
        tifffile.imwrite(folder / f"{number:04}.tif", whole[down : down + rows, across : across + columns])
    return folder, f"{count} frames of {rows}×{columns}"


def figures_in(path: Path, *names: str) -> list[list[float]]:
    lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return [[line[name] for name in names] for line in lines]


def into_a_new_folder(pipeline: Pipeline, *names: str) -> Timed:
    with tempfile.TemporaryDirectory(dir=".") as out:
        seconds = timed(lambda: pipeline.run(out)).seconds
        return Timed(figures_in(Path(out, "results.jsonl"), *names), seconds)


@race(Target(3), size=["small", "large"])
def spots(draw: Draw, size: str) -> Lineup:
    frames, job = folder_of_frames(draw, *((200, 256) if size == "small" else (12, 1400)))
    sigma = draw.between(15, 25) / 10
    pipeline = microscopy.workflow(str(frames), sigma)
    pipeline.initialize("cpu")
    exec(SPOTS, plain := {})

    def with_scipy() -> Timed:
        seconds = timed(lambda: plain["spots"](frames, "plain.jsonl", sigma, 50)).seconds
        return Timed(figures_in(Path("plain.jsonl"), "spots", "brightness"), seconds)

    peer = Peer("scipy", "scipy", lambda: [with_scipy])
    return Lineup(f"{job}, sigma {sigma}", lambda: into_a_new_folder(pipeline, "spots", "brightness"), [peer])


@race(Target(3))
def labels(draw: Draw) -> Lineup:
    """Both sides label with scipy, and ours does so in its sink."""
    frames, job = folder_of_frames(draw, 20, 1024)
    import tifffile
    from scipy import ndimage

    def measure(file: Path, mask: np.ndarray) -> dict[str, float]:
        count = ndimage.label(mask)[1]
        return {"cells": count, "area": np.count_nonzero(mask) / count}

    def with_scipy() -> list[list[float]]:
        lines = []
        for file in files:
            frame = tifffile.imread(file).astype(np.float32)
            narrow, wide = (ndimage.gaussian_filter(frame, sigma, mode="mirror") for sigma in (2, 4))
            lines.append({"item": file.name} | measure(file, narrow - wide > 50))
        Path("plain.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines), encoding="utf-8")
        return [[line["cells"], line["area"]] for line in lines]

    files = sorted(frames.iterdir())
    pipeline = Pipeline(Source(files, imread), lambda frame: microscopy.contrast(frame, 2) > 50, Sink(measure))
    pipeline.initialize("cpu")
    peer = Peer("scipy", "scipy", lambda: [with_scipy])
    return Lineup(job, lambda: into_a_new_folder(pipeline, "cells", "area"), [peer])


@race(Target(3), long=["microscopy"], workflow=["microscopy"])
def command(draw: Draw, workflow: str) -> Lineup:
    """Whole processes, with their imports."""
    frames, job = folder_of_frames(draw, 120, 1024)
    start = python(
        ["-m", "veles_lite", "run", workflow, f"frames={frames}", "--out", "out"], draw.options.checkout, read=str
    )
    plain = python(script(SPOTS, f"spots({str(frames)!r}, 'plain.jsonl', 2, 50)"), read=str)

    def answered(path: Path, seconds: float) -> Timed:
        figures = figures_in(path, "spots", "brightness")
        path.unlink()
        return Timed(figures, seconds)

    peer = Peer("scipy", "scipy", lambda: [lambda: answered(Path("plain.jsonl"), plain().seconds)])
    return Lineup(job, lambda: answered(Path("out/results.jsonl"), start().seconds), [peer])


@race(Target(seconds=5e-6), stages=["fused", "apart"])
def firing(draw: Draw, stages: str) -> Lineup:
    """A whole run's time over the firings of its stages, so reading, writing and each item's line count too."""
    x, items, count = draw.floats(draw.near(64)), draw.near(2000), 16
    steps = [lambda x: 0.5 * x + 1] * count
    pipeline = Pipeline(Source(range(items), lambda item: x), *steps, Sink(lambda item, y: {"first": y[0]}))
    pipeline.initialize("cpu", fuse=stages == "fused")

    def in_numpy() -> list[list[float]]:
        firsts = []
        with open("plain.jsonl", "w", buffering=1, encoding="utf-8") as lines:
            for item in range(items):
                y = x
                for step in steps:
                    y = step(y)
                firsts.append([float(y[0])])
                print(json.dumps({"item": str(item), "first": firsts[-1][0]}), file=lines)
        return firsts

    job, peer = f"{count} stages on {len(x)} values", Peer("numpy", "numpy", lambda: [in_numpy])
    return Lineup(job, lambda: into_a_new_folder(pipeline, "first"), [peer], per=items * count)
