"""The workflows for users' images: tags, backbones from ONNX files, and runs of earlier releases."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

from tests.data.test_image_files import save
from veles_lite import BadFormatError
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.data.files import images
from veles_lite.testing import assert_close
from veles_lite.workflows import classify_images, finetune

RANDOM, COLOURS = np.random.default_rng(0), np.array(["red", "green", "blue"])


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


def output_of(*words):
    result = CliRunner().invoke(app, [*words, "--device", "numpy"])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_tags_are_learnt_scored_and_all_named(tmp_path):
    rows = ["image,tags"]
    for number in range(160):
        lit = np.array([number & 1, number & 2, number & 4], bool)
        save(tmp_path / f"leaves/{number}.png", (RANDOM.integers(60, size=(8, 8, 3)) + 150 * lit).astype(np.uint8))
        rows.append(f"{number}.png,{';'.join(COLOURS[lit])}")
    (tmp_path / "leaves/labels.csv").write_text("\n".join(rows))
    output_of("train", "leaves", "--label", "tags", "epochs=20", "--out", "run")
    files = ["run/best.safetensors", "leaves/0.png", "leaves/2.png", "leaves/5.png"]
    named = [row["prediction"] for row in csv.DictReader(output_of("predict", *files).splitlines())]
    assert named == ["", "green", "blue;red"]
    output_of("predict", *files, "--out", "named.jsonl")
    assert json.loads((tmp_path / "named.jsonl").read_text().splitlines()[-1])["prediction"] == ["blue", "red"]
    (tmp_path / "leaves/labels.csv").write_text("image,tags\n1.png,Red\n2.png,blue")
    assert_close(u.load_model(files[0], "numpy").evaluate("leaves", split="all").accuracy, 4 / 6)


def photos(folder, side, suffix):
    for number in range(20):
        colours = (RANDOM.integers(100, size=(4, 4, 3)) + np.eye(3, dtype=int)[number % 2] * 150).astype(np.uint8)
        save(folder / f"{'ab'[number % 2]}/{number}.{suffix}", Image.fromarray(colours).resize((side, side)))


@pytest.mark.filterwarnings("ignore")
def test_finetune_asks_for_the_pixels_of_an_onnx_file_and_scales_them(tmp_path):
    photos(tmp_path / "photos", 8, "png")
    body = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    whole, batch = torch.nn.Sequential(body, torch.nn.Linear(4, 9)), {"x": {0: "batch"}}
    torch.onnx.export(whole, torch.ones(1, 3, 8, 8), "net.onnx", dynamo=False, input_names=["x"], dynamic_axes=batch)
    with pytest.raises(BadFormatError, match="pixels=imagenet"):
        finetune.workflow("photos", "net.onnx")
    (training := finetune.workflow("photos", "net.onnx", epochs=1, pixels="imagenet")).fit("numpy")
    x = (np.asarray(Image.open("photos/a/0.png")) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    expected = body(torch.tensor(x, dtype=torch.float32).permute(2, 0, 1)[None]).detach()
    assert_close(training.predict("photos/a/0.png", layer=training.layers[-2].name), expected)


def test_a_run_that_began_without_the_quick_resize_resumes_on_the_same_files(tmp_path, monkeypatch):
    photos(tmp_path / "photos", 80, "jpg")
    with monkeypatch.context() as earlier:
        fitting = images.fitting_format
        earlier.setattr(images, "fitting_format", lambda *a, **k: replace(fitting(*a, **k), quick_resize=False))
        classify_images.workflow("photos", size=8, flip=True, epochs=1).fit("numpy", out="run")
    assert len(classify_images.workflow("photos", size=8, epochs=2).fit("numpy", out="run", resume=True)) == 2
