"""Models by name, with folders in the place of the Hub."""

import shutil
from fnmatch import fnmatch
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

from tests.models.pretrained.tiny import saved
from veles_lite import BadFormatError, VelesError
from veles_lite import units as u
from veles_lite.testing import assert_close


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """It holds owner/name/revision/files."""

    def files(name, revision):
        folder = tmp_path / "remote" / name / revision
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]

    def download(name, allow_patterns, revision):
        if not files(name, revision):
            raise LocalEntryNotFoundError("Check your connection") from RepositoryNotFoundError(
                "401", response=mock.Mock()
            )
        (copy := tmp_path / "cache" / name / revision).mkdir(parents=True, exist_ok=True)
        for file in files(name, revision):
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (copy / file).parent.mkdir(exist_ok=True)
                shutil.copy(tmp_path / "remote" / name / revision / file, copy / file)
        return str(copy)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    return tmp_path / "remote"


def test_a_name_without_its_owner_a_revision_and_shards(remote):
    saved(remote / "openai-community/gpt2/main", "GPT2", n_layer=0)
    twin, _ = saved(earlier := remote / "openai-community/gpt2/v1", "GPT2", n_layer=1)
    expected = u.load_model(earlier, "numpy").predict("a cat")
    (earlier / "model.safetensors").unlink()
    twin.save_pretrained(earlier, max_shard_size="9KB")
    assert_close(u.load_model("gpt2@v1", "numpy").predict("a cat"), expected)
    assert (
        len(u.load_model("gpt2", "numpy").layers) == len(u.load_model("openai-community/gpt2@v1", "numpy").layers) - 1
    )


def test_a_repository_with_only_onnx_files(remote):
    (folder := remote / "own/net/main/onnx").mkdir(parents=True)
    x = np.random.default_rng(0).normal(size=(20, 3))
    (training := u.Training(u.Dataset((x, x)), [u.FullyConnected(3)], u.MeanSquaredError(), epochs=1)).fit("numpy")
    training.as_model().export(folder / "net.onnx")
    assert_close(u.load_model("own/net", "numpy").predict(x), training.predict(x))
    (folder / "net_int8.onnx").write_bytes(b"")
    with pytest.raises(BadFormatError, match=r"2 ONNX files.*hf download own/net FILE"):
        u.load_model("own/net", "numpy")
    (folder / "net.onnx").rename(folder / "model.onnx")
    assert_close(u.load_model("own/net", "numpy").predict(x), training.predict(x))


def test_a_refusal_keeps_its_cause(remote):
    with pytest.raises(VelesError, match="no such model is found"):
        u.load_model("own/misspelt", "numpy")
