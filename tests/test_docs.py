"""The code in the README and the docs runs as it stands."""

import re
import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from veles_lite import selection
from veles_lite.cli.app import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_code_runs(opencl, page, tmp_path, monkeypatch):
    """The examples check themselves, with asserts and with veles_lite.testing."""
    monkeypatch.setattr(selection, "BACKENDS", ("opencl", "numpy"))  # keeps "auto" off the slow stand-in
    monkeypatch.chdir(tmp_path)
    for kernel in blocks(page, "c"):
        (tmp_path / re.match(r"// (\w+\.cl)", kernel)[1]).write_text(kernel)
    code = "\n".join(blocks(page, "python"))
    assert re.search(r"^(assert|check_)", code, re.MULTILINE)
    (tmp_path / "page.py").write_text(code, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"))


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
