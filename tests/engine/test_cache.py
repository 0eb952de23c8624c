"""The cache and the temporary folders: deleted, unwritable, full, and left behind by killed runs."""

import os
import subprocess
import sys

from veles_lite.devices import cache


def test_an_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "file"))
    assert cache.fetch("key", lambda: b"binary") == b"binary"


def test_pocl_compiles_in_a_folder_of_this_process_alone(opencl, tmp_path):
    code = """if True:
        import os, pathlib, veles_lite
        veles_lite.open_device("opencl:pocl")
        assert "POCL_CACHE_DIR" not in os.environ
        assert [*pathlib.Path(os.environ["VELES_LITE_CACHE"]).glob("pocl/process-*/**/probe.so")]"""
    environment = {name: value for name, value in os.environ.items() if name != "POCL_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", code], env=environment | {"VELES_LITE_CACHE": str(tmp_path)}, check=True)
    assert [*tmp_path.glob("pocl/*")] == []
