"""Replacing a file, claiming a folder, and that nothing writes users' files in another way."""

import re
from pathlib import Path

import pytest

from tests import ROOT
from veles_lite import VelesError
from veles_lite.files import claimed, remove_drafts, replace_file, replacing


def test_two_writers_of_one_file_never_mix(tmp_path):
    with replacing(path := tmp_path / "out") as slow:
        slow.write(b"slow, ")
        replace_file(path, b"a quick one, and longer")
        slow.write(b"whole")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"slow, whole"]


def test_a_new_file_leaves_one_that_appeared_meanwhile(tmp_path):
    with pytest.raises(VelesError, match="out exists already"), replacing(path := tmp_path / "out", new=True):
        replace_file(path, b"first", new=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"first"]


def test_the_longest_name_can_be_written(tmp_path):
    replace_file(path := tmp_path / ("語" * 85), b"text")
    assert path.read_bytes() == b"text"


def test_only_a_files_own_drafts_are_removed(tmp_path):
    with pytest.raises(VelesError), replacing(tmp_path / "[a]"), replacing(tmp_path / "a"):
        remove_drafts(tmp_path / "[a]")
    assert [file.name for file in tmp_path.iterdir()] == ["a"]


def test_a_file_that_is_being_read_on_windows_is_replaced_once_it_is_free(tmp_path, monkeypatch):
    def replace(draft, path, real=Path.replace, refusals=iter([True, True, False])):  # noqa: B008
        if next(refusals):
            raise PermissionError
        real(draft, path)

    monkeypatch.setattr(Path, "replace", replace)
    replace_file(tmp_path / "a", b"new")
    assert (tmp_path / "a").read_bytes() == b"new"


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    for _ in range(2):
        with (
            claimed(tmp_path / "a/b"),
            pytest.raises(VelesError, match="another run is using"),
            claimed(tmp_path / "a/b"),
        ):
            pass


def test_the_source_has_no_other_way_to_write_a_file():
    writes = re.compile(r"""\.write_(text|bytes)\(|open\((\w+, )?["'][wxa]|save_file\(|FileLock\(""")
    sources = [file for top in ("veles_lite", "units") for file in (ROOT / top).rglob("*.py")]
    found = {file.relative_to(ROOT).as_posix() for file in sources if writes.search(file.read_text(encoding="utf-8"))}
    assert {name for name in found if not name.startswith("veles_lite/devices/")} == {  # those keep their own caches
        "veles_lite/files.py",
        "veles_lite/estimators.py",  # into a temporary folder
        "veles_lite/search/study.py",  # many processes share a study, with a lock for each trial
        "veles_lite/data/named.py",  # the downloader's draft
        "units/training/recorder.py",  # a line at a time, in a claimed folder
        "units/pipelines/journal.py",  # the same, and ranks take turns by a lock
    }
