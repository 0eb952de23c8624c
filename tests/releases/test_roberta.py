"""A run on RoBERTa's layers as efaa747 built them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.models.pretrained.tiny import saved
from veles_lite import units as u
from veles_lite.models.pretrained import bert
from veles_lite.workflows import classify_text

ROWS = [{"text": f"{'the cat ' * (1 + n % 3)}{n}", "kind": "pq"[n % 2]} for n in range(40)]


@pytest.mark.parametrize("frozen", [False, True])
def test_it_resumes_with_its_own_positions(tmp_path, monkeypatch, frozen):
    saved(tmp_path / "model", "Roberta")
    embedding = bert._embedding

    def as_released(folder, encoder, gets_types):
        (merge, *others), features, offset = embedding(folder, encoder, gets_types)
        words, positions, _ = merge.layers
        learned = bert.filled(u.LearnedPositions(positions.max_length), weights=positions.weights.read()[1:])
        return [words, learned, *others], features, offset

    def run(name, stop_after=None):
        training = classify_text.workflow(ROWS, "text", "kind", str(tmp_path / "model"), frozen, epochs=3)
        training.decision.callback = lambda epoch: epoch["epoch"] == stop_after and training.stop()
        training.has_stored_layers = True  # as the migration marks a release's run
        training.fit("numpy", out=tmp_path / name, resume=(tmp_path / name).exists(), progress=False)
        return load_file(tmp_path / name / "last.safetensors")

    with monkeypatch.context() as patch:
        patch.setattr(bert, "_embedding", as_released)
        whole, begun = run("whole"), run("resumed", stop_after=1)
    resumed = run("resumed")
    assert resumed.keys() == whole.keys()
    assert [name for name in whole if not np.array_equal(resumed[name], whole[name])] == []
    assert any(not np.array_equal(begun.get(name), whole[name]) for name in whole)
