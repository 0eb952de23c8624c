"""Training on texts, and on features that are computed once."""

import csv
import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from tests.data.test_image_files import save
from tests.models.pretrained.tiny import saved
from veles_lite import BadFormatError, GraphError, Unit
from veles_lite import units as u
from veles_lite.cli.app import app
from veles_lite.models.model import Model
from veles_lite.testing import assert_close
from veles_lite.workflows import finetune

pytestmark = pytest.mark.usefixtures("no_reports")
RANDOM = np.random.default_rng(0)


def run(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--device", "numpy"])
    assert result.exit_code == 0, result.output
    return result.stdout


def reviews(file, count=120, **dialect):
    words = {"good": ["zzz", "zz, z", '"zz"'], "bad": ["qqq", "q,\nq,", "qq"]}
    rows = [(" ".join(RANDOM.choice(words[label], RANDOM.integers(1, 4))), label) for label in [*words] * (count // 2)]
    with file.open("w", newline="", encoding="utf-8-sig") as opened:
        csv.writer(opened, **dialect).writerows([("Review", "Mood"), *rows])
    return rows


@pytest.mark.parametrize(("family", "frozen"), [("Bert", False), ("GPT2", True)])
def test_classify_text_learns_and_its_tokenizer_travels(tmp_path, family, frozen):
    saved(tmp_path / "model", family)
    rows, best = reviews(table := tmp_path / "reviews.csv"), tmp_path / "run/best.safetensors"
    settings = [f"data={table}", "text=review", "label=mood", f"model={tmp_path / 'model'}", f"frozen={frozen}"]
    run("run", "classify_text", *settings, "epochs=12", "rate=0.1", "--out", best.parent)
    shutil.rmtree(tmp_path / "model")
    assert json.loads(run("evaluate", best, table, "--format", "json"))["accuracy"] > 0.95
    (lines := tmp_path / "new.txt").write_text("qq qqq\r\n\r\nzzz zzz\r\n")
    assert [row[:2] for row in csv.reader(run("predict", best, lines).splitlines()[1:])] == [
        [f"{lines}:1", "bad"],
        [f"{lines}:3", "good"],
    ]
    model = u.load_model(best, "numpy")
    assert_close(model.predict(table), model.predict([text for text, _ in rows]))


def test_classify_text_takes_empty_texts_if_told_to(tmp_path):
    saved(tmp_path / "model", "Bert")
    (table := tmp_path / "reviews.csv").write_text("text,label\n" + "zzz,good\n,bad\n" * 20)
    settings = [f"data={table}", "text=text", "label=label", f"model={tmp_path / 'model'}", "missing=fill"]
    run("run", "classify_text", *settings, "frozen=true", "--out", tmp_path / "run")
    model = u.load_model(tmp_path / "run/best.safetensors", "numpy")
    assert model.predict(["", "zzz"]).argmax(axis=1).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('text,label\n"open,a\nb,b\nsaid "c",a\n', "line 2: .* Is a quote left open"),
        ("text,label\none,a\n,b\nthree,b\n", "line 3, column 'text': the cell is empty"),
        ("text,label\none,a\ntwo,\nthree,b\n", "line 3, column 'label'"),
        ("text,label\none, two,a\nthree,b\n", "it has 3 cells"),
        ("review,label\none,a\ntwo,b\n", "no column 'text'"),
    ],
)
def test_tables_of_texts_that_are_wrong(tmp_path, content, message):
    saved(tmp_path, "Bert")
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(BadFormatError, match=message):
        u.load_dataset(
            tmp_path / "t.csv", text="text", label="label", preprocessing=u.load_model(tmp_path).preprocessing
        )


@pytest.mark.parametrize("family", ["ViT", "Dinov2", "ResNet"])
def test_finetune_computes_features_once_and_resumes(tmp_path, monkeypatch, family):
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    saved(tmp_path / "model", family)
    for number in range(40):
        picture = RANDOM.integers(100, size=(9, 9, 3)) + np.eye(3, dtype=int)[number % 2] * 150
        save(tmp_path / f"photos/{'ab'[number % 2]}/{number}.png", picture.astype(np.uint8))
    seen, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda self, x: seen.append(len(x)) or predict(self, x))

    def training(epochs):
        return finetune.workflow(str(tmp_path / "photos"), str(tmp_path / "model"), epochs=epochs)

    history = (first := training(3)).fit("numpy")
    trial, mirrored = [32, 4, 4, 4, 4], [32] * first.layers[0].horizontal
    assert seen == trial + mirrored, "each split once, validation again in both flips, and perhaps train mirrored"
    assert first.decision.test.accuracy == 1
    assert_close(first.evaluate(first.data.test).loss, first.decision.test.loss)
    stopping = training(3)
    stopping.fit("numpy", out=tmp_path / "run", callback=lambda epoch: stopping.stop())
    assert training(3).fit("numpy", out=tmp_path / "run", resume=True)[-1]["train_loss"] == history[-1]["train_loss"]
    assert u.load_model(tmp_path / "run/best.safetensors", "numpy").evaluate(tmp_path / "photos").accuracy == 1


@pytest.mark.parametrize("cached_at_first", [False, True])
def test_a_run_resumes_as_far_along_when_its_features_come_to_be_cached(tmp_path, cached_at_first):
    """As a frozen `finetune` of the first release does."""
    data = u.Dataset((x := RANDOM.normal(size=(90, 5)), x[:, 0] > 0))

    def training(cached):
        (backbone := u.FullyConnected(5).freeze())(x, "numpy")
        layers = [backbone, u.FullyConnected(2)]
        optimizer = u.Adam(u.Cosine(0.1))
        return u.Training(data, layers, u.SoftmaxCrossEntropy(), optimizer, epochs=2, cache_features=cached)

    class Crash(Unit):
        def run(self):
            if first.optimizer.step > first.loader.steps_per_epoch * 4 // 3:
                raise KeyboardInterrupt

    Crash().link_from((first := training(cached_at_first)).loader)
    with pytest.raises(KeyboardInterrupt):
        first.fit("numpy", out=tmp_path, snapshot_seconds=0)
    history = (second := training(not cached_at_first)).fit("numpy", out=tmp_path, resume=True)
    assert (len(history), history[0]) == (2, first.decision.history[0])
    assert second.optimizer.step == 2 * second.loader.steps_per_epoch


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda: [u.FullyConnected(3), u.FullyConnected(2)], "needs frozen, built-in layers at the start"),
        (lambda: [u.Residual(u.Relu().freeze(), u.FullyConnected(2))], "needs frozen, built-in layers at the start"),
        (lambda: [u.FullyConnected(3).freeze(), u.FullyConnected(2)], "that have their weights"),
    ],
)
def test_what_cant_be_cached(layers, message):
    with pytest.raises(GraphError, match=message):
        data = u.Dataset((np.ones((4, 2)), np.arange(4) % 2))
        u.Training(data, layers(), u.SoftmaxCrossEntropy(), cache_features=True).fit("numpy")
