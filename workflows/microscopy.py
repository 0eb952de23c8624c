"""A pipeline that finds bright spots, such as nuclei, in a folder of TIFF frames, or in frames that it makes up."""

from functools import partial
from pathlib import Path

import numpy as np

from veles_lite import BadFormatError, Pipeline, Sink, Source, imread, ops


def made_up_frame(number: int) -> np.ndarray:
    """16 bits of shot noise on uneven lighting, with 20 spots more than its number."""
    random, places = np.random.default_rng(number), np.arange(512)
    cells = random.choice(16 * 16, 20 + number, replace=False)
    down, across = (np.exp(-((places - 16 - 32 * centres[:, None]) ** 2) / 18) for centres in divmod(cells, 16))
    return np.asarray(random.poisson(400 + places / 2 + 900 * down.T @ across), np.uint16)


def blur(padded: ops.Value, sigma: float, border: int) -> ops.Value:
    """A Gaussian filter, of the image within the border."""
    radius, (rows, columns) = int(4 * sigma + 0.5), np.subtract(padded.shape, 2 * border)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = [*enumerate((weights / weights.sum()).tolist(), border - radius)]
    down = sum(weight * padded[start : start + rows] for start, weight in taps)
    return ops.asarray(sum(weight * down[:, start : start + columns] for start, weight in taps))


def contrast(frame: ops.Value, sigma: float) -> ops.Value:
    """The difference of two Gaussians, which takes away both the noise and the lighting."""
    if frame.ndim != 2:
        raise BadFormatError(f"a frame must be one grey image, and this one has {frame.ndim} axes.")
    border = int(8 * sigma + 0.5)
    padded = ops.pad(ops.astype(frame, "float32"), border, "reflect")
    return blur(padded, sigma, border) - blur(padded, 2 * sigma, border)


def peaks(image: ops.Value, threshold: float) -> dict[str, ops.Value]:
    (rows, columns), padded = image.shape, ops.pad(image, 1, "edge")
    is_a_peak = image > threshold
    for down, across in np.ndindex(3, 3):
        neighbours = padded[down : down + rows, across : across + columns]
        is_a_peak &= image >= neighbours
    return {"is_a_peak": is_a_peak, "brightness": ops.sum(ops.where(is_a_peak, image, 0))}


def describe(frame: object, found: dict[str, np.ndarray]) -> dict[str, object]:
    rows, columns = np.divmod(np.flatnonzero(found["is_a_peak"]), found["is_a_peak"].shape[1])
    return {"spots": len(rows), "brightness": found["brightness"] / max(1, len(rows)), "rows": rows, "columns": columns}


def workflow(frames: str = "", sigma: float = 2.0, threshold: float = 50.0, skip_bad: bool = False) -> Pipeline:
    if not sigma > 0:
        raise BadFormatError(f"sigma must be above 0, not {sigma}.")
    source = Source(range(12), made_up_frame)
    if frames:
        files = sorted(Path(frames).expanduser().glob("[!.]*.[tT][iI][fF]*"))
        if not files:
            raise BadFormatError(f"{frames} holds no TIFF files.")
        source = Source(files, imread, key=lambda file: file.name)
    stages = partial(contrast, sigma=sigma), partial(peaks, threshold=threshold)
    return Pipeline(source, *stages, Sink(describe), on_error="skip" if skip_bad else "stop")
