"""`train`, for each job, as a user calls it."""

import json
import shutil

import numpy as np
import pandas
import pytest

from tests.cli.test_own_files import NASTY, Page, fail, in_own_folder, rows_of, succeed  # noqa: F401
from tests.data.test_image_files import PICTURE, save, with_masks
from tests.models.pretrained.test_fine_tuning import reviews
from tests.models.pretrained.test_resnets import small
from tests.models.pretrained.tiny import saved
from veles_lite import BadFormatError, VelesError
from veles_lite.automatic import jobs, table_ensemble
from veles_lite.automatic.settings import Settings
from veles_lite.files import claimed
from veles_lite.testing import assert_close
from veles_lite.units import load_model, train
from veles_lite.units.training.snapshotter import Snapshotter
from veles_lite.workflows import classify_table


def sales(count=400):
    random = np.random.default_rng(0)
    rooms, town, day = random.integers(1, 9, count), random.integers(20, size=count), random.integers(700, size=count)
    price = 1000 * (20 * rooms + 90 * (town % 2) + day // 10)
    return pandas.DataFrame(
        {
            "id": np.arange(count) + 1000,
            "rooms": np.where(np.arange(count) % 40, rooms, np.nan),
            NASTY: [f"town {number}" for number in town],
            "sold": np.datetime64("2023-01-01") + day,
            "noise": random.normal(size=count),
            "price": [f"${value:,}" for value in price],
            "range": np.where(price > 170_000, "dear", "cheap"),
        }
    )


def test_a_tables_number_from_the_file_to_predictions(tmp_path, caplog):
    sales().to_csv("sales.csv", index=False)
    output = succeed("train", "sales.csv", "--label", "price", "ignore=range", "folds=1", "epochs=15", "--out", "run")
    decided = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines() if line}
    assert decided["id"] == "left out: it numbers the rows"
    assert decided["rooms"] == "number; 10 gaps filled and flagged"
    assert decided["price"] == "label: number in $"
    assert output.index("20 categories, embedded") < output.index("epoch 1/")

    (tmp_path / "new.csv").write_text(f"id,sold,noise,rooms,{NASTY}\n=7,2023-01-01,0,4,town 3\n-1.5e-3,,0,,Atlantis\n")
    first, second = rows_of(succeed("predict", "run/best.safetensors", "new.csv", "--keep", "id"))
    assert (first["id"], second["id"]) == ("'=7", "-1.5e-3")
    assert float(first["prediction"]) == pytest.approx(170_000, abs=20_000)
    assert f"1 of the 2 cells of column {NASTY!r} are no known category" in caplog.text
    assert "1 of the 2 cells of column 'sold' are filled in" in caplog.text

    text = [line for line in Page(tmp_path / "run/report.html").text if line]
    assert text[text.index("test RMSE") + 1].startswith("of 40 samples; train's mean: ")
    assert "left out: it numbers the rows" in text
    assert {*text[text.index("Most important columns") + 2 :][:2]} == {"rooms", NASTY}


def test_folds_make_one_model(tmp_path):
    table = sales(200).drop(columns="price")
    result = train(table, "range", out="run", device="numpy", folds=2, epochs=12)
    assert_close(load_model("run/best.safetensors", "numpy").predict(table), result.model.predict(table))
    assert result.scores["cross-validation accuracy"] > 0.75
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["folds"], summary["test_accuracy"]) == (2, result.scores["test accuracy"])
    text = Page(tmp_path / "run/report.html").text
    assert any("of 180 samples (95% interval" in line for line in text)
    assert any("the latest by 'sold', learning from the earlier ones" in line for line in text)


def interrupted_after(method):
    def interrupted(*arguments, **keywords):
        method(*arguments, **keywords)
        raise InterruptedError

    return interrupted


def test_folds_resume_export_and_overwrite_nothing(tmp_path):
    table, options = sales(100), {"out": "run", "device": "numpy", "folds": 2, "epochs": 2, "ignore": "range"}
    whole = train(table, "price", **options).model
    with pytest.raises(VelesError, match="holds another run's"):
        train(table, "price", **options)
    shutil.rmtree("run")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(InterruptedError):
        patch.setattr(table_ensemble, "_SECONDS_BETWEEN_SNAPSHOTS", 0)
        patch.setattr(Snapshotter, "write", interrupted_after(Snapshotter.write))
        train(table, "price", **options)
    assert not (tmp_path / "run/best.safetensors").exists()
    assert np.array_equal(train(table, "price", resume=True, **options).model.predict(table), whole.predict(table))
    whole.export("model.onnx")
    x = np.asarray(jobs.plan(table, "price", Settings(ignore=("range",))).data.test.x)
    assert_close(load_model("model.onnx", "numpy").predict(x), whole.predict(x))


@pytest.mark.parametrize(
    ("labels", "settings", "job"),
    [
        ([0, 1], {}, "class"),
        ([*range(1, 6)], {}, "class"),
        ([*range(1, 6)], {"job": "number"}, "number"),
        ([0.5, 1.5, 2.5], {}, "number"),
        ([*range(12)], {}, "number"),
        (["a", "b", "c"], {}, "class"),
    ],
)
def test_the_label_picks_the_job(labels, settings, job):
    table = [{"a": number % 7, "y": labels[number % len(labels)]} for number in range(120)]
    assert jobs.plan(table, "y", Settings.of(settings)).job == job


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        (None, {}, "Name the column to learn.*id, rooms"),
        ("sold", {}, "holds dates"),
        ("price", {"ignroe": "id"}, "Did you mean 'ignore'"),
        ("price", {"ignore": "idd"}, "no column 'idd'"),
        ("price", {"balance": True}, "'balance' has no meaning for the job 'number'"),
        ("price", {"time": "sold", "folds": 3}, "Folds would validate on the past"),
        ("price", {"job": "images"}, "takes a folder of images"),
        ("range", {"job": "text", "texts": NASTY, "backbone": "none"}, "To do without one, pass job=class"),
    ],
)
def test_settings_that_will_not_do(label, settings, message):
    with pytest.raises(BadFormatError, match=message):
        train(sales(60), label, device="numpy", **settings)


def test_balance_finds_more_of_a_rare_class():
    random = np.random.default_rng(0)
    y = random.random(600) < 0.06
    table = pandas.DataFrame({"a": y + random.normal(size=600), "y": y})
    found = [
        (train(table, "y", device="numpy", folds=1, epochs=4, balance=balance).model.predict(table)[y, 1] > 0.5).mean()
        for balance in (False, True)
    ]
    assert found[0] < 0.2 < 0.4 < found[1]


def test_sentences_go_to_a_pretrained_model(tmp_path):
    reviews(tmp_path / "reviews.csv", 60)
    saved(tmp_path / "bert", "Bert")
    text, label = pandas.read_csv("reviews.csv").columns[-2:]
    result = train("reviews.csv", label, device="numpy", job="text", texts=text, backbone="bert", epochs=1)
    assert (result.job, result.model.predict(["a text"]).shape) == ("text", (1, 2))


def photos(folder, pattern, size=1):
    for number in range(24):
        kind, picture = ("left", PICTURE) if number % 2 else ("right", PICTURE[:, ::-1])
        save(folder / pattern.format(kind=kind, number=number), (picture + number).repeat(size, 0).repeat(size, 1))
    return folder


def test_images_with_a_table_of_labels(tmp_path):
    photos(tmp_path / "photos", "all/{number}.png")
    lines = "".join(f"{number},{'left' if number % 2 else 'right'}\n" for number in range(24))
    (tmp_path / "photos/labels.csv").write_text(f"image,side\n{lines}")
    assert "name their column with --label" in fail("train", "photos", "--out", "run")
    output = succeed("train", "photos", "--label", "side", "flip=false", "size=8", "--out", "run")
    assert "Classes in train: left (10), right (10)" in output
    assert "100.00%" in succeed("evaluate", "run/best.safetensors", "photos")
    (tmp_path / "photos/labels.csv").write_text(f"image,side\n{lines}99,left\n")
    assert "line 26: '99' is no image" in fail("train", "photos", "--label", "side", "--out", "other")


def test_few_photographs_start_from_a_backbone(tmp_path, monkeypatch, caplog):
    def network(size):
        return jobs.plan(photos(tmp_path / str(size), "{kind}/{number}.png", size), None, Settings()).data.notes[
            "(network)"
        ]

    small(tmp_path)
    monkeypatch.setattr(jobs, "_IMAGE_BACKBONE", str(tmp_path))
    assert (network(1), network(4)) == ("convolutions, from scratch", f"a new head on {tmp_path}")
    monkeypatch.setattr(jobs, "find_spec", lambda name: None)
    assert network(4) == "convolutions, from scratch"
    assert "pip install '.[pretrained]'" in caplog.text


def test_a_backbone_takes_no_size(tmp_path):
    with pytest.raises(BadFormatError, match="Leave out `size`"):
        train(photos(tmp_path, "{kind}/{number}.png", 1), backbone="timm/resnet18.a1_in1k", size=64)


def test_masks_are_learned(tmp_path):
    with_masks(tmp_path / "scenes", PICTURE)
    result = train("scenes", device="numpy", epochs=40, flip=False)
    assert result.job == "masks"
    assert result.scores["validation mean IoU"] > 0.95


@pytest.mark.parametrize("layout", ["column", "one-hot", "floats", "channels first"])
def test_arrays_as_pytorch_and_keras_users_save_them(layout):
    y = np.arange(40) % 2
    x = np.where(y[:, None, None, None], PICTURE[..., None], PICTURE[:, ::-1, None]).astype(np.uint8)
    labels = {"column": y[:, None], "one-hot": np.eye(2)[y], "floats": y.astype(float)}.get(layout, y)
    np.savez("set.npz", x=x.transpose(0, 3, 1, 2) if layout == "channels first" else x, y=labels)
    result = train("set.npz", device="numpy", size=8, flip=False, epochs=20)
    assert result.model.evaluate("set.npz").accuracy == 1


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(("first", "second"), [(0, 2), (2, 0), (1, 2)])
def test_runs_of_other_kinds_leave_each_others_folder_alone(tmp_path, first, second, resume):
    def contents():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    def run(folds, resume=False):
        if folds:
            train(table, "range", folds=folds, out="run", device="numpy", epochs=1, resume=resume)
        else:
            classify_table.workflow(table, "range", epochs=1).fit("numpy", out="run", resume=resume)

    table = sales(40)[["noise", "range"]]
    run(first)
    before = contents()
    with pytest.raises(VelesError, match=r"holds another run's|can't be resumed"):
        run(second, resume)
    assert contents() == before


def test_folds_claim_the_folder_before_the_first_starts(tmp_path):
    with claimed(tmp_path / "run"), pytest.raises(VelesError, match="another run is using run"):
        train(sales(40), "range", out="run", device="numpy", folds=2, epochs=1)
    assert not (tmp_path / "run/members").exists()
