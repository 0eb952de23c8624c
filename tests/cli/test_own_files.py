"""From a user's files to predictions and a report, on the command line."""

import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from tests.cli.test_commands import invoke, workflow_file
from tests.data.test_image_files import PICTURE, save, turned, with_masks

NASTY = "=1+1<img src=x onerror=alert(1)>"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


def succeed(*arguments):
    result = invoke(*arguments, "--device", "numpy")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def fail(*arguments):
    result = invoke(*arguments, "--device", "numpy")
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data.strip())


def test_images(tmp_path):
    for number in range(10):
        save(tmp_path / f"photos/left/{number}.png", PICTURE + number)
        save(tmp_path / f"photos/{NASTY}/{number}.png", PICTURE.T + number)
    save(tmp_path / "photos/left/odd.png", PICTURE.T)
    for name in ("left", NASTY):
        save(tmp_path / f"split/validation/{name}/<b>.png", PICTURE)
    (tmp_path / "photos").rename(tmp_path / "split/train")
    assert f"Classes in train: {NASTY} (10), left (11)" in succeed(
        "run", "classify_images", "data=split", "size=8", "epochs=30", "flip=true", "--out", "run"
    )

    turned(tmp_path / "new/@turned.jpg")
    first, second = rows_of(succeed("predict", "run/best.safetensors", "new", f"split/train/{NASTY}/0.png"))
    assert (first["input"], first["prediction"], second["prediction"]) == ("new/@turned.jpg", "left", f"'{NASTY}")
    assert float(first["p(left)"]) + float(first[f"p({NASTY})"]) == pytest.approx(1)
    record = json.loads(succeed("predict", "run/last.safetensors", f"split/train/{NASTY}/0.png", "--format", "jsonl"))
    assert record["prediction"] == NASTY
    scores = json.loads(succeed("evaluate", "run/last.safetensors", "split", "--split", "train", "--format", "json"))
    assert (scores["confusion"], scores["accuracy"]) == ([[10, 0], [1, 10]], pytest.approx(20 / 21))
    assert "The validation set, 2 samples" in succeed("evaluate", "run/best.safetensors", "split")

    page = Page(tmp_path / "run/report.html")
    for heading in ("Learning curves", "Confusion", "Worst mistakes", "First-layer filters", "conv1_backward", "size"):
        assert heading in page.text
    assert NASTY in page.text
    assert any(text.endswith("/<b>.png") for text in page.text)
    assert all(attributes["src"].startswith("data:image/png") for tag, attributes in page.tags if tag == "img")
    assert not {"script", "link"} & {tag for tag, _ in page.tags}


def write_table(path):
    random = np.random.default_rng(0)
    rooms, town = random.integers(1, 9, 200), random.choice(["Köln", "Ulm"], 200)
    price = 50_000 * rooms + 200_000 * (town == "Köln")
    lines = (
        f"{r};{t};{p},0;{'dear' if p > 330_000 else 'cheap'}\n" for r, t, p in zip(rooms, town, price, strict=True)
    )
    path.write_text("rooms;town;price;range\n" + "".join(lines), encoding="utf-8")


def test_classes_from_a_table(tmp_path):
    write_table(tmp_path / "flats.csv")
    output = succeed("run", "classify_table", "data=flats.csv", "label=range", "ignore=price", "--out", "run")
    assert "rooms  number\ntown   2 categories\nprice  left out, as asked" in output
    (tmp_path / "new.csv").write_text("Town,Rooms\nulm,1\n\nKöln,8\nBonn,\n", encoding="utf-8")
    assert "new.csv, line 5, column 'rooms'" in fail("predict", "run/best.safetensors", "new.csv")
    succeed("predict", "run/best.safetensors", "new.csv", "--missing", "fill", "--out", "out.csv")
    rows = rows_of((tmp_path / "out.csv").read_text())
    assert [(row["input"], row["prediction"]) for row in rows[:2]] == [("new.csv:2", "cheap"), ("new.csv:4", "dear")]
    assert "exists already" in fail("predict", "run/best.safetensors", "new.csv", "--out", "new.csv")
    assert "this model takes tables" in fail("predict", "run/best.safetensors", save(tmp_path / "a.png"))
    assert "has no column 'range'" in fail("evaluate", "run/best.safetensors", "new.csv")


def test_numbers_from_a_table(tmp_path):
    write_table(tmp_path / "flats.csv")
    succeed("run", "regress_table", "data=flats.csv", "label=price", "ignore=range", "--out", "run")
    (tmp_path / "new.csv").write_text("town,rooms\nUlm,4\n")
    (row,) = rows_of(succeed("predict", "run/best.safetensors", "new.csv"))
    assert float(row["prediction"]) == pytest.approx(200_000, abs=5000)
    assert json.loads(succeed("evaluate", "run/best.safetensors", "flats.csv", "--format", "json"))["rmse"] < 5000
    assert "validation RMSE" in Page(tmp_path / "run/report.html").text


OWN_LAYER = """
    from veles_lite.units import *

    class Gain(Activation):
        def __init__(self, gain):
            super().__init__(force_numpy=True)
            self.gain = gain

        def function(self, x):
            return self.gain * x

    def workflow(masks: bool):
        data = load_dataset("masked", size=(8, 12))
        data, loss = (data, SoftmaxCrossEntropy()) if masks else (data.reconstruction(), MeanSquaredError())
        return Training(data, [Gain(0.5), Conv(1 + masks, 1)], loss, Adam(Cosine(0.3)), epochs=60)
"""


def test_masks_come_out_as_images_with_a_layer_of_ones_own(tmp_path):
    with_masks(tmp_path / "masked", PICTURE)
    succeed("run", workflow_file(tmp_path, OWN_LAYER), "masks=true", "--out", "run")
    command = [
        sys.executable,
        "-m",
        "veles_lite",
        "predict",
        "run/best.safetensors",
        "masked/images",
        "--device",
        "numpy",
    ]
    for more, said in [([], "--workflow FILE"), (["--workflow", "mine.py"], "Add --out FILE.npy")]:
        assert said in subprocess.run(command + more, capture_output=True, text=True).stderr
    succeed("predict", "run/best.safetensors", "masked/images", "--out", "found")
    assert np.array_equal(np.asarray(Image.open("found/3.png").convert("L")), PICTURE)
    assert "exists already" in fail("predict", "run/best.safetensors", "masked/images", "--out", "found")
    assert "mean_iou  1.000" in succeed("evaluate", "run/best.safetensors", "masked")


def test_reconstructions_come_out_as_an_array(tmp_path):
    with_masks(tmp_path / "masked", PICTURE)
    succeed("run", workflow_file(tmp_path, OWN_LAYER), "masks=false", "--out", "run")
    np.save("x.npy", np.stack([PICTURE] * 3))
    succeed("predict", "run/best.safetensors", "x.npy", "masked/images/0.jpg", "--out", "y.npy")
    assert np.abs(255 * np.load("y.npy")[..., 0] - PICTURE[::2, ::2]).mean(axis=(1, 2)).max() < 6
    assert np.load("y.npy").shape == (4, 8, 12, 1)
    assert "Reconstructions, worst to best" in Page(tmp_path / "run/report.html").text
