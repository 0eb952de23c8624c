from types import SimpleNamespace

import pytest

from veles_lite import selection
from veles_lite.trust import child, trials, verdicts

VET = selection.vet


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    """Drivers are vetted. No verdict is known yet, but compiled kernels are."""
    entries = {}
    monkeypatch.setattr(verdicts, "cache", SimpleNamespace(find=entries.get, store=entries.__setitem__))
    monkeypatch.setattr(selection, "vet", VET)
    monkeypatch.setattr(trials, "SECONDS", 600)  # however busy the machine is
    yield entries
    child.stop_children()


@pytest.fixture
def no_child(monkeypatch):
    monkeypatch.setattr("sys.frozen", True, raising=False)
