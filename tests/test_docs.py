"""The code and the commands in the README and the docs run as they stand."""

import doctest
import glob
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import veles_lite
from tests import ROOT
from tests.backends import require_the_hub
from tests.data.test_image_files import PICTURE, save, with_masks
from tests.models.pretrained.test_fine_tuning import reviews
from tests.models.pretrained.test_resnets import small
from tests.models.pretrained.tiny import saved
from tests.releases.released import RELEASES, blocks, run_page
from veles_lite import selection, testing, units
from veles_lite.cli.app import app
from veles_lite.data import sources
from veles_lite.models import hub
from veles_lite.units import Decision

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return blocks(page, "python") + blocks(page, "c")


# The tests of releases run the code that is as it was in one of them.
RUN_ELSEWHERE = [code_of(page) for folder in RELEASES for page in folder.glob("*.md")]


def with_code(pages):
    for page in pages:
        if blocks(page, "python"):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name == "pytorch.md" else [])


@pytest.mark.parametrize("page", [*with_code(PAGES[1:])])
def test_a_pages_code_runs(cpu, page, tmp_path, monkeypatch):
    """The examples check themselves, with asserts and with veles_lite.testing."""
    monkeypatch.setattr(selection, "BACKENDS", ("cpu", "opencl", "numpy"))  # keeps "auto" off the slow stand-in
    monkeypatch.chdir(tmp_path)
    if page.name in ("pretrained.md", "pytorch.md"):
        require_the_hub()
    assert re.search(r"^(assert|check_)", "\n".join(blocks(page, "python")), re.MULTILINE)
    if code_of(page) not in RUN_ELSEWHERE:
        run_page(page)


PUBLIC = {name: getattr(module, name) for module in (veles_lite, units, testing) for name in module.__all__}
# Results, and what is meant to be subclassed, which the guides show.
WITHOUT_EXAMPLE = {"Activation", "Evaluation", "Layer", "Loss", "Model", "Trial", "load_state", "run_with_snapshots"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "BACKENDS", ("numpy",))
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, PUBLIC | {"np": np}, name, None, None)
    assert example.examples or name in WITHOUT_EXAMPLE or name not in units.__all__
    assert not doctest.DocTestRunner().run(example).failed


def test_the_readmes_workflow_trains(tmp_path):
    (tmp_path / "cnn.py").write_text(blocks(PAGES[0], "python")[0], encoding="utf-8")
    result = CliRunner().invoke(app, ["run", str(tmp_path / "cnn.py"), "data=digits", "epochs=2", "--device", "numpy"])
    assert result.exit_code == 0
    assert "best epoch 2" in result.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def stand_in_for_the_hub(folder, monkeypatch):
    small(folder)
    saved(folder / "MiniLM", "Bert")
    saved(folder / "gpt2", "GPT2", "LMHeadModel")
    saved(folder / "dinov2", "Dinov2")
    folders = {part.name: part for part in folder.iterdir() if part.is_dir()}
    monkeypatch.setattr(
        hub, "download", lambda name, *_: next((folders[key] for key in folders if key in name), folder)
    )


def commands_in(*pages):
    return tuple(re.findall(r"\bveles-lite (.*)", "\n".join(block for page in pages for block in blocks(page, "sh"))))


SCRIPTS = {commands_in(folder / "commands.txt"): folder.name for folder in RELEASES} | {commands_in(*PAGES): "now"}


@pytest.mark.parametrize("lines", SCRIPTS, ids=SCRIPTS.values())
@pytest.mark.slow
def test_the_commands_run(lines, tmp_path, monkeypatch):
    """In the pages' order, on numpy, for one epoch each, with small stand-ins for the data and the download."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(selection, "BACKENDS", ("numpy",))
    monkeypatch.setattr(Decision, "is_over", lambda self: True)
    digits = sources.read_named("digits")
    few = replace(digits, parts={name: part.take(np.arange(20)) for name, part in digits.parts.items()})
    monkeypatch.setattr(sources, "read_named", lambda name: few)
    stand_in_for_the_hub(tmp_path, monkeypatch)
    reviews(Path("reviews.csv"), 20)
    for name in ("book.txt", "lines.txt"):
        Path(name).write_text("In the beginning was a line.\n" * 60)
    pictures = [f"{folder}/{kind}/{n}.png" for folder in ("photos", "labelled") for kind in "ab" for n in range(9)]
    for number, name in enumerate([*pictures, "new.jpg", "one.jpg", "new/a.png"]):
        save(tmp_path / name, PICTURE + number)
    for name in ("plants.csv", "flats.csv"):
        rows = "".join(f"{n},s{n % 3},{n % 7},{100 + n},k{n % 2}\n" for n in range(30))
        Path(name).write_text(f"id,street,size,price,species\n{rows}")
    with_masks(tmp_path / "scenes", PICTURE)
    days = np.datetime64("2024-01-01") + np.arange(120)
    Path("sales.csv").write_text("day,sold\n" + "".join(f"{day},{n % 7}\n" for n, day in enumerate(days)))
    for name in ("cnn.py", "net.py"):
        Path(name).write_text(blocks(PAGES[0], "python")[0], encoding="utf-8")
    Path("tutorial.py").write_text(blocks(ROOT / "docs/tutorial.md", "python")[0], encoding="utf-8")
    commands = [shlex.split(line, comments=True) for line in lines]
    assert len(commands) > 12
    for words in commands:
        if "--out" in words:
            shutil.rmtree(words[words.index("--out") + 1], ignore_errors=True)
        result = CliRunner().invoke(app, [path for word in words for path in sorted(glob.glob(word)) or [word]])
        assert result.exit_code == 0, (words, result.stderr)
