"""The bundled workflows: briefly on numpy, and in the sweeps to their scores."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from tests.backends import unavailable
from tests.cli.test_commands import invoke
from veles_lite import units
from veles_lite.cli.workflow_file import load_workflow
from veles_lite.data.named import DOWNLOADS
from veles_lite.testing import assert_close
from veles_lite.units import Dataset, load_dataset


def require_fashion():
    if not DOWNLOADS["fashion-mnist"].installed.is_dir():
        unavailable("Debian's dataset-fashion-mnist is not installed")


@pytest.fixture
def a_little_fashion(monkeypatch):
    require_fashion()
    little = Dataset(*(split.take(slice(70)) for split in load_dataset("fashion-mnist").splits.values()))
    monkeypatch.setattr(units, "load_dataset", lambda name: little)


def output_of(*arguments, device="numpy"):
    result = invoke("run", *arguments, "--device", device)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def figure(pattern, text):
    return float(re.search(pattern + r" ([\d.]*\d)", text)[1])


def test_heat_settles_at_a_quarter_in_the_centre(device):
    output = output_of("heat", "size=9", device=device.backend)
    assert figure("settled at", output) == 25


def test_the_resnet_learns_digits():
    assert figure("test loss .* accuracy", output_of("fashion_resnet", "data=digits", "epochs=3", "width=8")) > 70


@pytest.mark.slow
def test_segmentation_beats_calling_all_background(cpu):
    require_fashion()
    assert figure("test scenes:", output_of("segmentation", "scenes=2560", "epochs=4", device="cpu")) > 2 / 11


def test_the_vae_beats_the_mean_picture():
    x = load_dataset("digits").test.x.reshape(-1, 64)
    mean = np.clip(x.mean(axis=0), 1e-6, 1)
    baseline = -(x * np.log(mean) + (1 - x) * np.log1p(-mean)).sum(axis=1).mean()
    assert (
        figure("test loss", output_of("fashion_vae", "data=digits", "epochs=20", "batch_size=64", "rate=0.004"))
        < baseline - 1
    )


def test_the_siamese_network_tells_digits_apart():
    assert figure("test loss .* accuracy", output_of("siamese", "data=digits")) > 85


def test_both_heads_learn():
    output = output_of("two_heads", "data=digits", "epochs=12", "rate=0.01")
    assert figure("test loss .* kind_f1", output) > 0.9
    assert figure("test loss .* price_r2", output) > 0.85


def test_the_gan_trains_and_writes_its_sheet(a_little_fashion, tmp_path):
    def sheet(*settings):
        assert "epoch 2/2" in output_of("fashion_gan", f"sheet={tmp_path / 'sheet.png'}", "epochs=2", *settings)
        return np.asarray(Image.open(tmp_path / "sheet.png"))

    assert sheet().shape == (8 * 28, 12 * 28)
    assert sheet("rate=0.01").mean() < sheet("rate=0").mean() - 10  # clothes lie on black


def test_the_lstm_continues_a_text(tmp_path):
    (tmp_path / "text").write_text("Grüße aus Köln.\n" * 900, "utf-8-sig", newline="\r\n")
    output = output_of(
        "char_lstm", f"data={tmp_path / 'text'}", "hidden=24", "epochs=12", "rate=0.05", "temperature=0.1"
    )
    assert "Grüße aus Köln.\n" * 20 in output


def test_the_gpt_continues_a_text(tmp_path):
    (tmp_path / "text").write_text("Grüße aus Köln.\n" * 300, "utf-8")
    small = "steps=17", "width=16", "blocks=1", "epochs=12", "rate=0.02"
    output_of("char_gpt", f"data={tmp_path / 'text'}", *small, "--out", tmp_path / "run")
    written = invoke("generate", tmp_path / "run/best.safetensors", "Grü", "--tokens", "45", "--device", "numpy")
    assert written.stdout == "Grüße aus Köln.\n" * 3 + "\n"


@pytest.mark.parametrize(
    ("content", "message"), [(b"short", "has 5 characters"), ("ü".encode("utf-16") * 999, "can't be read as UTF-8")]
)
def test_a_text_that_will_not_do(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert message in invoke("run", "char_lstm", f"data={tmp_path / 'text'}").stderr


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "reached"),
    [
        ("fashion_cnn", lambda s: s["test_accuracy"] >= 0.92),
        ("fashion_autoencoder", lambda s: s["test_loss"] <= 0.06**2),
    ],
)
def test_the_fashion_workflows_reach_their_scores(cpu, tmp_path, name, reached):
    require_fashion()
    output_of(name, "--out", tmp_path, device="cpu")
    assert reached(json.loads((tmp_path / "summary.json").read_text()))


def test_heat_gives_the_same_in_operations(device):
    def plate(way):
        flow = load_workflow("heat").build(["size=9", "tolerance=99", f"plate={way}"])
        flow.initialize(device)
        flow.run()
        return flow["plate1"].output.read()

    assert_close(plate("ops"), plate("kernel"))
    assert 24 < plate("ops")[4, 4] < 26


def test_the_map_orders_itself_and_is_drawn(tmp_path):
    output = output_of("kohonen", f"sheet={tmp_path / 'map.png'}", "side=6", "epochs=4")
    x = load_dataset("digits").train.x
    assert (
        figure("4/4  quantization error", output) < 0.8 * np.linalg.norm((x - x.mean(0)).reshape(-1, 64), axis=1).mean()
    )
    assert figure("4/4 .* topographic error", output) < 10
    tiles = np.asarray(Image.open(tmp_path / "map.png"), float).reshape(6, 24, 6, 24)
    assert np.abs(tiles[1:] - tiles[:-1]).mean() < 0.7 * np.abs(tiles[3:] - tiles[:-3]).mean()


def test_the_boltzmann_machine_beats_the_mean_picture(tmp_path):
    output, x = output_of("boltzmann", f"sheet={tmp_path / 'weights.png'}", "epochs=12"), load_dataset("digits").train.x
    assert figure("12/12  reconstruction RMSE", output) < 0.8 * np.sqrt(x.var(axis=0).mean())


@pytest.mark.slow
def test_diffusion_draws_what_resembles_the_digits(cpu, tmp_path):
    def distance(*settings):
        sheet = tmp_path / "sheet.png"
        output_of("fashion_diffusion", "data=digits", f"sheet={sheet}", "width=8", "steps=10", *settings, device="cpu")
        drawn = np.asarray(Image.open(sheet))[::3, ::3].reshape(6, 8, 10, 8).swapaxes(1, 2).reshape(60, 1, 64) / 255
        return np.sqrt(((drawn - load_dataset("digits").train.x.reshape(-1, 64)) ** 2).mean(-1)).min(-1).mean()

    assert distance("epochs=6") < 0.6 * distance("epochs=1", "rate=0")
