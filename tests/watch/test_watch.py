"""`veles-lite watch`, and the report, in a browser."""

import json
import re
import threading

import httpx
import numpy as np
import pytest

from tests.cli.test_own_files import NASTY
from tests.serving.servers import browser_page, started
from veles_lite import units as u
from veles_lite.units.training import status
from veles_lite.watch.page import _duration, render
from veles_lite.watch.runs import runs_in

X, Y = u.load_dataset("digits").train.take(np.arange(90))
DATA = u.Dataset((X, Y % 2), classes=["even", NASTY])


def fit(out, rate=0.1, **options):
    layers = [u.FullyConnected(2, name="<b>dense")]
    training = u.Training(DATA, layers, u.SoftmaxCrossEntropy(), u.SGD(rate), epochs=4, batch_size=8, **options)
    training.settings = {"rate": rate, "note": NASTY}
    training.fit("numpy", out=out)
    return training


def test_each_state_is_told_and_nothing_is_touched(tmp_path):
    best = fit(tmp_path / "search/trials/1").decision.best
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path / "search/trials/10", callback=lambda epoch: 1 / (2 - epoch["epoch"]))
    for name in ("killed", "older", "damaged"):
        fit(tmp_path / name)
    facts = json.loads((tmp_path / "killed/.status.json").read_text())
    (tmp_path / "killed/.status.json").write_text(json.dumps(facts | {"state": "running", "written": 1e9}))
    (tmp_path / "older/.status.json").unlink()
    (tmp_path / "damaged/.status.json").write_text(json.dumps(facts | {"links": 7}))
    (tmp_path / "damaged/summary.json").unlink()
    with (tmp_path / "damaged/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 5, "train_l')
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    runs = runs_in([tmp_path, tmp_path / "killed", tmp_path / "absent"])
    assert [(run.name.partition("/")[2], run.status.state, len(run.curves["loss"]["train"])) for run in runs] == [
        ("damaged", "unknown", 4),
        ("killed", "dead", 4),
        ("older", "finished", 4),
        ("search/trials/1", "finished", 4),
        ("search/trials/10", "failed", 1),
    ]
    assert runs[3].best("accuracy") == best["validation_accuracy"]
    assert runs[3].status.times["<b>dense"] > 0
    assert "no sign of life" in render(runs, runs[1].name) and "division by zero" in render(runs, runs[4].name)
    assert all(render(runs, run.name).count("<polyline") == 15 for run in runs)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_run_is_followed_live_beside_another(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "BEAT_SECONDS", 0.1)
    fit(tmp_path / NASTY, rate=0.01)
    may_go_on = threading.Event()
    options = {"callback": lambda epoch: epoch["epoch"] == 2 and may_go_on.wait(120)}
    run = threading.Thread(target=fit, args=[tmp_path / "live"], kwargs=options, daemon=True)
    with started("watch", tmp_path, until="Watching") as (_, url), browser_page(url) as page:
        page.goto(url)
        run.start()
        row = page.get_by_role("row").filter(has_text="/live")
        row.filter(has_text="running").filter(has_text="2.0 of 4").wait_for()
        assert " s" in row.get_by_role("cell").nth(4).inner_text()
        page.locator("svg text").filter(has_text=re.compile(r"<b>dense\s*[\d.]+ ms")).wait_for()
        may_go_on.set()
        row.filter(has_text="finished").wait_for()
        assert [line.get_attribute("points").count(",") for line in page.locator("polyline").all()] == [4] * 6
        assert page.get_by_role("columnheader").last.inner_text() == "rate"
        page.get_by_role("link", name=NASTY).click()
        page.get_by_role("heading", name=NASTY).wait_for()
        assert httpx.get(url, headers={"Host": "other.invalid"}).status_code == 421
        assert httpx.get(f"{url}/live/last.safetensors").status_code == 404
    run.join()


def test_the_report_shows_in_a_browser(tmp_path):
    fit(tmp_path)
    with browser_page(tmp_path.as_uri()) as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert page.get_by_role("rowheader", name=NASTY).is_visible()
        assert page.get_by_role("img", name="Loss by epoch").bounding_box()["height"] > 200
        widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        assert widths and all(widths)


def test_a_minute_has_no_sixtieth_second():
    assert [*map(_duration, (59.4, 119.7, 3599.6))] == ["59 s", "2 min 0 s", "1 h 0 min"]
