"""The cache and the temporary folders: deleted, unwritable, full, and left behind by killed runs."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from tests.flow.test_accelerated import Scale, scaling
from veles_lite import DeviceError, VelesError
from veles_lite.data import rows
from veles_lite.data.files.spool import cached, spooled
from veles_lite.devices import cache, temporary
from veles_lite.devices.temporary import DAY, LockedFolder, process_folder

VALUES = np.arange(4000, dtype=np.int32).reshape(4, 1000)
PRELUDE = """
import os, shutil, sys
from veles_lite import open_device
from veles_lite.devices import cache
from veles_lite.devices.temporary import process_folder
from veles_lite.trust import selftest

selftest.CASES = ()  # each test's empty cache would have them compiled again

def scale(device):
    from tests.flow.test_accelerated import Scale, scaling
    flow = scaling(unit := Scale(3.0))
    flow.initialize(device)
    flow.run()
    assert unit.output.read()[1] == 3
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("VELES_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("POCL_CACHE_DIR", raising=False)
    monkeypatch.setattr(rows, "IN_MEMORY_BYTES", 0)
    return tmp_path / "cache"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """An empty temporary folder of the system, in which this process has no folder yet."""
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setattr(temporary, "_folders", {})
    return folder


def run(code, status=0, **variables):
    environment = os.environ | {k: str(v) for k, v in variables.items()}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def decode(pieces=VALUES, subject="values"):
    return cached(subject, [], pieces, VALUES.shape, np.int32)


def spool(pieces):
    return spooled(pieces, VALUES.shape, np.int32)


def unneeded():
    pytest.fail("made again")


def age(days, *paths):
    for path in paths:
        os.utime(path, (time.time() - days * DAY,) * 2)


def test_threads_share_an_entry_and_a_folder(root, system):
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(lambda _: cache.store("key", b"x") + cache.fetch("key", unneeded), range(64))) == {b"xx"}
        assert len(set(threads.map(lambda _: process_folder(), range(64)))) == 1
    assert len(os.listdir(root / "kernels")) == 1


# Deleted


def test_the_cache_may_go_between_compiling_and_launching(kernel_device, root, monkeypatch):
    monkeypatch.setattr(kernel_device, "_kernels", {})
    flow = scaling(unit := Scale(5.0))
    flow.initialize(kernel_device)
    shutil.rmtree(root)
    flow.run()
    assert unit.output.read()[1] == 5


def test_pocl_outlives_the_caches_its_folder_and_a_forked_child(opencl, system, tmp_path):
    code = """
        device = open_device("opencl:pocl")
        assert "POCL_CACHE_DIR" not in os.environ
        device.compile("kernel void probe(global int* x) { *x = 1; }")
        assert [*process_folder().glob("**/probe.so")]
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
        assert [*process_folder().glob("**/probe.so")]
        shutil.rmtree(os.environ["XDG_CACHE_HOME"])
        shutil.rmtree(process_folder())
        scale(device)"""
    run(code, XDG_CACHE_HOME=tmp_path / "home", VELES_LITE_CACHE="")
    assert os.listdir(system) == []


def test_the_cpu_device_outlives_the_cache_its_folder_and_a_forked_child(system):
    code = """
        device = open_device("cpu")
        if not (child := os.fork()):
            scale(device)
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        shutil.rmtree(cache.cache_folder())
        shutil.rmtree(process_folder())
        scale(device)"""
    run(code)
    assert os.listdir(system) == []


@pytest.mark.parametrize("write", [decode, spool])
def test_the_cache_may_go_in_the_middle_of_decoding(write, root, caplog):
    def pieces():
        yield VALUES[:2]
        shutil.rmtree(root)
        yield VALUES[2:]

    assert np.array_equal(write(pieces()), VALUES)
    assert not caplog.text


def test_a_deleted_process_folder_comes_back_private_and_locked(system):
    shutil.rmtree(folder := process_folder())
    assert process_folder() == folder
    age(99, folder, *folder.iterdir())
    temporary.sweep(system)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_link_in_the_process_folders_place_is_not_followed(system, tmp_path):
    shutil.rmtree(folder := process_folder())
    folder.symlink_to(tmp_path)
    assert process_folder() != folder


def test_a_forked_child_has_its_own_folder_and_leaves_the_parents_locked(system):
    run("""
        folder = process_folder()
        if not (child := os.fork()):
            sys.exit(process_folder() == folder)
        assert os.waitpid(child, 0)[1] == 0
        from veles_lite.devices.temporary import sweep
        sweep(folder.parent)
        assert [*folder.parent.iterdir()] == [folder]""")
    assert os.listdir(system) == []


# Unwritable or full


def test_an_unwritable_cache_is_replaced_and_named_once(root, system, caplog):
    root.touch()
    assert cache.fetch("key", lambda: b"binary") == cache.fetch("key", unneeded) == b"binary"
    assert all(np.array_equal(values, VALUES) for values in (decode(), decode(iter(unneeded, 0)), spool(VALUES)))
    [(logger, _, message)] = caplog.record_tuples
    assert logger == "veles_lite.run"
    assert all(part in message for part in (str(root), "Not a directory", "VELES_LITE_CACHE"))


@pytest.mark.parametrize("spec", ["cpu", "opencl"])
def test_a_device_runs_with_an_unwritable_home(opencl, spec, tmp_path):
    (tmp_path / "file").touch()
    home = {"HOME": tmp_path / "file", "XDG_CACHE_HOME": "", "VELES_LITE_CACHE": ""}
    code = f"import logging; logging.basicConfig(); scale(open_device({spec!r}))"
    assert run(code, **home).stderr.count("VELES_LITE_CACHE") == 1


def test_a_user_without_a_home_needs_no_cache(system, monkeypatch, caplog):
    def no_home(name):
        raise RuntimeError

    monkeypatch.delenv("VELES_LITE_CACHE")
    monkeypatch.setattr(cache.platformdirs, "user_cache_dir", no_home)
    assert np.array_equal(decode(), VALUES)
    assert "no home" in caplog.text


def test_a_filled_read_only_cache_is_read_in_silence(monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.store("key", b"binary")
    decode()
    for name in ("mkdir", "utime", "unlink"):
        monkeypatch.setattr(os, name, refuse)
    assert cache.fetch("key", unneeded) == b"binary"
    assert np.array_equal(decode(iter(unneeded, 0)), VALUES)
    assert not caplog.text


@contextmanager
def small_files():
    """A write beyond 6,000 bytes fails as on a full disk, until the function that this gives is called."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, before[1]))
    try:
        yield (lift := lambda: resource.setrlimit(resource.RLIMIT_FSIZE, before))
    finally:
        lift()


@pytest.mark.parametrize("write", [decode, spool])
def test_decoding_goes_on_when_the_cache_fills_up(write, root, system, monkeypatch, caplog):
    with small_files() as lift:
        monkeypatch.setattr(cache, "process_folder", lambda **options: lift() or process_folder(**options))
        values = write(iter(VALUES))
    assert np.array_equal(values, VALUES)
    assert "File too large" in caplog.text
    assert os.listdir(root / "decoded") == []


def test_with_room_nowhere_data_is_refused_and_kernels_only_cost_time(root, system):
    with small_files():
        assert cache.fetch("key", VALUES.tobytes) == VALUES.tobytes()
        with pytest.raises(VelesError, match=r"fails too \(File too large\). Set VELES_LITE_CACHE or TMPDIR"):
            decode()
    assert [*root.parent.glob("**/draft")] == []


def test_a_failure_of_the_source_is_not_blamed_on_the_cache(root, caplog):
    with pytest.raises(FileNotFoundError):
        decode(np.load(root / name) for name in ["missing.npy"])
    assert (os.listdir(root / "decoded"), caplog.text) == ([], "")


@pytest.mark.parametrize("flaw", ["noexec", "full", "unwritable", "the working directory"])
def test_the_process_folder_avoids_a_temporary_folder_that_is(flaw, root, system, monkeypatch):
    if flaw == "noexec":
        monkeypatch.setattr(temporary, "_is_noexec", lambda folder: folder == system)
    elif flaw == "full":
        usage = shutil.disk_usage(system)
        monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=2**30 * (folder != system)))
    elif flaw == "unwritable":
        system.rmdir()
        system.touch()
    else:
        monkeypatch.delenv("TMPDIR")
        monkeypatch.chdir(system)
    assert process_folder().parent == root / "processes"
    assert [*system.glob("*")] == []


def test_with_nowhere_to_load_from_both_causes_are_named(root, system, monkeypatch):
    root.touch()
    monkeypatch.setattr(temporary, "_is_noexec", lambda folder: True)
    with pytest.raises(DeviceError, match=r"noexec.*Not a directory.*Set TMPDIR or VELES_LITE_CACHE"):
        process_folder()
    assert np.array_equal(decode(), VALUES)


# Left behind


def test_a_later_run_sweeps_what_a_killed_one_left(root, system):
    code = """
        def chunks(entry, *more):
            yield b"half"
            cache.write(entry, chunks(*more)) if entry else os.kill(os.getpid(), 9)
        process_folder()
        cache.write("decoded/a", chunks("kernels/b", "data/mnist/c", None))"""
    run(code, status=-9)
    assert len([*root.parent.glob(f"**/{temporary.PREFIX}*")]) == 4
    cache.store("key", b"binary")
    own = process_folder()
    assert [*root.parent.glob(f"**/{temporary.PREFIX}*")] == [own]


def test_a_live_process_keeps_its_folder_however_idle(system):
    folder = process_folder()
    age(99, folder, *folder.iterdir())
    run("process_folder()")
    assert folder.exists()


@pytest.mark.parametrize(("days", "stays"), [(29, True), (31, False)])
def test_another_nodes_folder_goes_by_its_age_and_not_by_its_lock(days, stays, system):
    (folder := system / f"{temporary.PREFIX}elsewhere-1").mkdir()
    (folder / ".lock").touch()
    age(days, folder, folder / ".lock")
    process_folder()
    assert folder.exists() == stays


def test_another_users_folder_stays(system, monkeypatch):
    run("process_folder(); os._exit(0)")
    with monkeypatch.context() as patch:
        patch.setattr(os, "getuid", lambda: system.stat().st_uid + 1)
        temporary.sweep(system)
    assert len(os.listdir(system)) == 1
    temporary.sweep(system)
    assert os.listdir(system) == []


def test_without_file_locks_a_live_folder_stays(system, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "fcntl", None)
        folder = LockedFolder(system)
    temporary.sweep(system)
    assert folder.path.exists()


def test_the_least_recently_used_kernels_go_first(root, monkeypatch):
    monkeypatch.setitem(cache.LIMIT_BYTES, "kernels", 3500)
    for days, key in [(3, "used"), (2, "older"), (1, "newer")]:
        cache.store(key, bytes(1000))
        age(days, root / cache._kernel_entry(key))
    cache.fetch("used", unneeded)
    cache.store("new", bytes(1000))
    assert [key for key in ("used", "older", "newer", "new") if not cache.fetch(key, bytes)] == ["older"]


def test_data_in_use_outlasts_the_limit(root, monkeypatch):
    monkeypatch.setitem(cache.LIMIT_BYTES, "decoded", 1)
    for name, days in [("old", 2), ("recent", 0.5), ("train", 0)]:
        cache.write(f"decoded/{name}", [b"data"]).close()
        age(days, root / "decoded" / name)
    cache.write("decoded/test", [b"data"]).close()
    assert sorted(os.listdir(root / "decoded")) == ["recent", "test", "train"]


def test_a_warm_start_lists_no_kernels_and_imports_nothing_slow(system):
    cache.store("key", b"binary")
    run("""
        listed = []
        sys.addaudithook(lambda event, args: event in ("os.listdir", "os.scandir") and listed.append(str(args[0])))
        cache.fetch("key", None), process_folder()
        assert not any(folder.endswith("kernels") for folder in listed)
        assert "asyncio" not in sys.modules""")
