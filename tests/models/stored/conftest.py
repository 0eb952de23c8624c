import pytest

from veles_lite.devices import cache
from veles_lite.models import building
from veles_lite.models.stored import entries
from veles_lite.models.stored.entries import find, store


@pytest.fixture(autouse=True)
def section(tmp_path, monkeypatch):
    """The folder of stored models, in a cache that has none yet. It shares the kernels of all other tests."""
    (kernels := cache.cache_folder() / "kernels").mkdir(parents=True, exist_ok=True)
    (root := tmp_path / "cache").mkdir()
    (root / "kernels").symlink_to(kernels.absolute())
    monkeypatch.setenv("VELES_LITE_CACHE", str(root))
    monkeypatch.setattr(entries, "find", find)
    monkeypatch.setattr(entries, "store", store)
    return root / entries.SECTION


@pytest.fixture
def builds(monkeypatch):
    """Gets an item whenever a model is built from its files."""
    seen, build = [], building.build_model
    monkeypatch.setattr(building, "build_model", lambda *arguments: seen.append(arguments) or build(*arguments))
    return seen
