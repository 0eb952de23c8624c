"""A real Jupyter kernel, and what else people look at in Python."""

import nbclient
import nbformat
import pytest

from veles_lite import units as u

BUILD = """
import veles_lite
from veles_lite.units import *
training = Training(load_dataset("digits"), [FullyConnected(10)], SoftmaxCrossEntropy(), epochs=2, metrics="f1")
"""
CELLS = {
    "build": BUILD + "training",
    "fit": "history = training.fit()",
    "quiet": "_ = training.fit(progress=False)",
    "trained": "training",
    "model": "training.as_model()",
    "evaluation": "training.evaluate(training.data.test)",
    "plot": "history.plot();",
    "graph": "print(veles_lite.graph(training))",
    "selftest": "veles_lite.selftest(units=['Relu'])",
    "bench": "list(veles_lite.bench(nets=['mlp']))",
    "mistake": "class Bad(Layer):\n    def forward(self, x):\n        return x if x > 0 else -x\nBad()([[1.0]])",
}


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """Each cell's outputs."""
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.values())])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        nbclient.NotebookClient(notebook, timeout=600, allow_errors=True).execute()
    return {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}


def text(outputs):
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)


def test_in_jupyter(shown):
    assert [name for name, outputs in shown.items() for output in outputs if output.output_type == "error"] == [
        "mistake"
    ]
    lines = [line.rpartition("\r")[2].strip() for line in text(shown["fit"]).split("\n")]
    assert ["dense1", "FullyConnected", "32×10", "650"] in map(str.split, lines)
    assert [line[:9] for line in lines if "epoch" in line] == ["epoch 1/2", "epoch 2/2", "best epoc"]
    assert "\repoch 1/2 train" in text(shown["fit"])
    assert shown["quiet"] == []
    assert "not trained" in text(shown["build"])
    assert "best epoch 2 of 2" in text(shown["trained"])
    assert "650 parameters, for samples of 8×8×1" in text(shown["model"])
    assert all(word in text(shown["evaluation"]) for word in ("359 samples", "accuracy 0.", "f1 0."))
    assert ["image/png" in output.data for output in shown["plot"]] == [True]
    assert "dense1" in text(shown["graph"])
    assert text(shown["selftest"]).endswith("True")
    assert "ms per step" in text(shown["bench"])
    assert "can't branch on it" in shown["mistake"][0].evalue


def test_a_script_prints_only_when_asked(capsys):
    training = u.Training(u.load_dataset("digits"), [u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=2)
    history = training.fit("numpy")
    assert capsys.readouterr().out == ""
    assert training.fit("numpy", progress=True)
    assert "epoch 2/2  train loss" in capsys.readouterr().out
    loss, accuracy = history.plot().axes
    assert [*loss.lines[0].get_ydata()] == [epoch["train_loss"] for epoch in history]
    assert [*accuracy.lines[0].get_ydata()] == [epoch["validation_accuracy"] for epoch in history]
