"""The bundled pipelines, against scipy."""

import wave

import numpy as np
import pytest
import tifffile
from scipy import ndimage, signal

from tests.cli.test_commands import invoke
from tests.units.pipelines.conftest import lines_in
from tests.workflows.test_bundled import output_of
from veles_lite.workflows.microscopy import made_up_frame


def test_microscopy_finds_the_spots_that_it_makes_up(tmp_path):
    output_of("microscopy", "--out", tmp_path)
    assert [line["spots"] for line in lines_in(tmp_path)] == [*range(20, 32)]


def test_microscopy_finds_scipys_spots_in_files(device, tmp_path):
    frames = {"a.tif": made_up_frame(200)[10:110, 14:90], "b.TIFF": made_up_frame(100)[:96, :96]}
    for name, frame in (frames | {"colour.tif": np.zeros((9, 9, 3), np.uint8)}).items():
        tifffile.imwrite(tmp_path / name, frame)
    (tmp_path / "cut.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:999])
    settings = f"frames={tmp_path}", "sigma=1.5", "skip_bad=true"
    result = invoke("run", "microscopy", *settings, "--out", tmp_path / "run", "--device", device.backend)
    assert result.exit_code == 1 and "colour.tif failed in contrast" in result.stderr
    assert "cut.tif failed in source" in result.stderr
    for frame, line in zip(frames.values(), lines_in(tmp_path / "run"), strict=True):
        image = np.subtract(*(ndimage.gaussian_filter(1.0 * frame, sigma, mode="mirror") for sigma in (1.5, 3)))
        rows, columns = np.nonzero((image > 50) & (image == ndimage.maximum_filter(image, 3)))
        assert (line["rows"], line["columns"]) == (rows.tolist(), columns.tolist())
        assert line["brightness"] == pytest.approx(image[rows, columns].mean(), rel=1e-4)


def test_the_spectrogram_follows_its_rising_tone(tmp_path):
    output_of("spectrogram", "--out", tmp_path)
    assert len(lines := lines_in(tmp_path)) == 10
    assert all(abs(line["hertz"] - 500 * (line["seconds"] + 0.512)) < 32 for line in lines)


@pytest.mark.parametrize("width", [1, 2, 3])
def test_the_spectrogram_of_a_recording_that_grows_is_scipys(tmp_path, width):
    samples = np.random.default_rng(0).integers(-(2 ** (8 * width - 1)), 2 ** (8 * width - 1), (2500, 2), np.int32)
    stored = (samples + 128 * (width == 1)).view(np.uint8).reshape(-1, 2, 4)[..., :width]
    for length in 1024, 2500:
        with wave.open(str(tmp_path / "sound.wav"), "w") as file:
            file.setparams((2, width, 8000, 0, "NONE", ""))
            file.writeframes(stored[:length].tobytes())
        settings = f"sound={tmp_path / 'sound.wav'}", "window=32", f"save_in={tmp_path / 'levels'}"
        output_of("spectrogram", *settings, "--out", tmp_path / "run", "--resume")
    levels = np.concatenate([np.load(path) for path in sorted((tmp_path / "levels").iterdir())])
    expected = 2 * abs(signal.stft(samples.mean(axis=1) / 2 ** (8 * width - 1), nperseg=32)[2].T)
    np.testing.assert_allclose(10 ** (levels[: len(expected)] / 20), expected, atol=1e-5)
