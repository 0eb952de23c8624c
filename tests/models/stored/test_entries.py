import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from veles_lite.devices import cache
from veles_lite.models.stored import entries

SMALL = {"a": [1, 2.5, None, "ü"], (1, "b"): (np.arange(6, dtype=np.int16).reshape(2, 3).T, b"\0code"), "array": {}}
LARGE = [np.arange(3, dtype=np.int8), np.arange(3 * 2**20, dtype=np.float32), np.zeros((0, 2)), np.array(True)]
WRITER = """if True:
    import os, signal, sys, numpy
    from veles_lite.devices import cache
    from veles_lite.models.stored import entries
    value, rounds = map(int, sys.argv[1:])
    if not rounds:
        cache._Draft.publish = lambda draft: os.kill(os.getpid(), signal.SIGKILL)
    for _ in range(rounds or 1):
        assert entries.store("key", [value, numpy.full(2**20, value)])
        whose, values = entries.find("key")
        assert (values == whose).all()"""


def writer(value, rounds):
    return subprocess.Popen([sys.executable, "-c", WRITER, str(value), str(rounds)])


@pytest.mark.parametrize("tree", [SMALL, LARGE])
def test_a_tree_comes_back_as_it_was(tree):
    assert entries.find("key") is None
    assert entries.store("key", tree)
    assert repr(entries.find("key")) == repr(tree)
    assert entries.find("another") is None


@pytest.mark.parametrize("size", [5, 2**20])
def test_arrays_are_aligned_and_outlive_their_file(section, size):
    entries.store("key", [np.ones(3, np.int8), np.ones(size)])
    _, values = entries.find("key")
    entries.store("key", [np.zeros(3, np.int8), np.zeros(size)])
    next(section.iterdir()).unlink()
    assert (values.ctypes.data % 128, values.flags.writeable, values.sum()) == (0, False, size)


def test_any_damage_is_a_miss_or_harmless(section):
    entries.store("key", SMALL)
    (path,) = section.iterdir()
    sound = path.read_bytes()
    for place in range(len(sound)):
        path.write_bytes(sound[:place])
        assert entries.find("key") is None
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 4]) + sound[place + 1 :])
        assert repr(entries.find("key")) in ("None", repr(SMALL))  # the gaps between arrays are never read
    path.write_bytes(sound + b"\0")
    assert entries.find("key") is None


@pytest.mark.parametrize("place", [2**10, 2**22 + 2**10, 3 * 2**22])
def test_each_piece_of_a_large_array_is_checked(section, place):
    entries.store("key", LARGE)
    np.memmap(next(section.iterdir()), mode="r+")[place] ^= 1
    assert entries.find("key") is None


def test_an_entry_under_the_name_of_another_is_a_miss(section):
    entries.store("one", 1)
    entries.store("two", 2)
    first, second = section.iterdir()
    first.replace(second)
    assert (entries.find("one"), entries.find("two")) == (None, None)


def test_objects_are_not_stored():
    for tree in (np.array([print]), print):
        with pytest.raises(TypeError):
            entries.store("key", tree)


def test_only_its_owner_may_read_an_entry(section):
    mask = os.umask(0)
    try:
        entries.store("key", SMALL)
    finally:
        os.umask(mask)
    assert next(section.iterdir()).stat().st_mode & 0o777 == 0o600


def test_the_limit_holds_within_one_process(section, monkeypatch):
    monkeypatch.setitem(cache.LIMIT_BYTES, entries.SECTION, 10**5)
    for number in range(6):
        assert entries.store(str(number), bytes(30_000))
        os.utime(section.parent / entries._name(str(number)), (cache._STARTED + number - 9,) * 2)
    assert [entries.find(str(number)) is not None for number in range(6)] == [False] * 3 + [True] * 3
    assert not entries.store("large", bytes(60_000))


def test_a_cache_that_cannot_be_written_is_passed_over_silently(section, caplog):
    section.write_text("in the way")
    assert not entries.store("key", SMALL)
    assert (entries.find("key"), caplog.text) == (None, "")


def test_processes_that_write_at_once_read_only_whole_entries():
    assert [process.wait() for process in [writer(value, 10) for value in (1, 2, 3)]] == [0, 0, 0]


def test_a_killed_writer_leaves_the_earlier_entry_and_its_draft_is_swept(section):
    entries.store("key", "earlier")
    assert writer(1, 0).wait() == -signal.SIGKILL
    assert (entries.find("key"), len([*section.iterdir()])) == ("earlier", 2)
    assert writer(2, 1).wait() == 0
    assert (entries.find("key")[0], len([*section.iterdir()])) == (2, 1)
