"""A pipeline with state: the spectrogram of a WAV file of any length, or of a rising tone, a chunk at a time."""

import wave
from functools import partial
from pathlib import Path

import numpy as np

from veles_lite import Array, BadFormatError, OpsUnit, Pipeline, Sink, Source, ops

HOPS = 64  # in each chunk


def rising_tone(start: int, count: int, rate: int) -> np.ndarray:
    """It gains 500 Hz in each second."""
    return np.sin(np.pi * 500 * (np.arange(start, start + count) / rate) ** 2).astype(np.float32)


def read_chunk(start: int, count: int, path: str) -> np.ndarray:
    """The mean of the channels, from -1 to 1. Silence fills up the last chunk."""
    with wave.open(path) as file:
        file.setpos(start)
        width, data = file.getsampwidth(), np.frombuffer(file.readframes(count), np.uint8)
        # Samples of 8 bits have no sign. Each becomes the upper bytes of an int32.
        wide = np.pad((data ^ 128 if width == 1 else data).reshape(-1, width), [(0, 0), (4 - width, 0)])
        samples = wide.view("<i4").reshape(-1, file.getnchannels()).mean(axis=1, dtype=np.float32) / 2**31
    return np.pad(samples, (0, count - len(samples)))


class Windows(OpsUnit):
    """Cuts a chunk into windows that overlap by half. The first begins in the chunk before, whose `tail` it keeps."""

    def __init__(self, hop: int) -> None:
        super().__init__()
        self.tail = Array.zeros([1, hop])

    def forward(self, chunk: ops.Value, tail: ops.Value) -> dict[str, ops.Value]:
        halves = ops.concat([tail, chunk.reshape(HOPS, -1)])
        return {"output": ops.concat([halves[:-1], halves[1:]], axis=1), "tail": halves[-1:]}


def decibels(windows: ops.Value) -> ops.Value:
    """A sine wave at full scale has 0."""
    hann = np.hanning(windows.shape[1] + 1)[:-1]
    return 20 * ops.log10(ops.abs(ops.fft.rfft(windows * (2 * hann / hann.sum()))) + 1e-9)


def workflow(sound: str = "", window: int = 512, save_in: str = "") -> Pipeline:
    if window < 2 or window % 2:
        raise BadFormatError(f"window must be an even number of samples, not {window}.")
    count, rate, length = HOPS * window // 2, 16_000, 160_000
    read = partial(rising_tone, count=count, rate=rate)
    if sound:
        read = partial(read_chunk, count=count, path=sound)
        try:
            with wave.open(sound) as file:
                rate, length = file.getframerate(), file.getnframes()
        except (OSError, EOFError, wave.Error) as error:
            raise BadFormatError(f"{sound} can't be read as a WAV file of integer samples: {error}") from None

    def write(start: int, levels: np.ndarray) -> dict[str, object]:
        if save_in:
            Path(save_in).mkdir(parents=True, exist_ok=True)
            np.save(Path(save_in, f"{start:012}.npy"), levels)
        return {"seconds": start / rate, "hertz": np.median(levels.argmax(axis=1)) * rate / window}

    return Pipeline(Source(range(0, length, count), read), Windows(window // 2), decibels, Sink(write))
