"""What a release's users have: its documented examples, and snapshots. It uses only the first release's API.

Run as a script under a release, with that release's folder, it records what the tests expect of all later ones.
"""

import json
import os
import re
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from onnx import parser, save

from veles_lite import Unit, Workflow
from veles_lite import units as u

RELEASES = [Path(__file__).with_name(commit) for commit in ("fdb918b", "efaa747")]
_GRAPH = """<ir_version: 9, opset_import: ["": 20]> net (float[N, 2, 3, 3] x) => (float[N, 50] y)
<float[2, 1, 1] slopes = {0.1, 0.3}, int64[2] last = {5, 5}> {
    a = PRelu (x, slopes)  b = Resize <mode = "cubic", axes = [2, 3]> (a, , , last)  c = HardSwish (b)  y = Flatten (c)
}"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def run_page(page):
    """In the working directory. Gives the page's names."""
    for kernel in blocks(page, "c"):
        Path(re.match(r"// (\w+\.cl)", kernel)[1]).write_text(kernel, encoding="utf-8")
    Path("page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return runpy.run_path(str(Path("page.py").absolute()))


def losses_of(page):
    """Those of each epoch of each run that the page makes."""
    losses, real = [], Workflow.run

    def run(flow):
        real(flow)
        losses.extend(curve(unit.history) for unit in flow if isinstance(unit, u.Decision))

    with mock.patch.object(Workflow, "run", run):
        names = run_page(page)
        if page.stem == "readme":
            # Its pools meet ties on blank pixels, which the last bit of a float32 decides.
            names["workflow"]("digits", 2).fit("numpy:float64")
    return losses


def curve(history):
    return [[epoch["train_loss"], epoch["validation_loss"]] for epoch in history]


def runs(folder):
    """Functions that make a Training, by name."""
    rng, own = np.random.default_rng(0), run_page(folder / "writing-a-unit.md")
    labels = rng.integers(3, size=40)
    tokens = u.Sequences(rng.integers(9, size=(40, 7)), rng.integers(3, 8, 40))
    images = rng.standard_normal((40, 2, 3, 3), np.float32)
    save(parser.parse_model(_GRAPH), "graph.onnx")

    def run(x, *layers):
        layers = [*layers, u.FullyConnected(3)]
        return u.Training(u.Dataset((x, labels)), layers, u.SoftmaxCrossEntropy(), u.Adam(0.02), epochs=3, batch_size=8)

    def text():
        both = u.Concat(u.LSTM(3, "last"), u.GlobalMaxPooling())
        return run(tokens, u.Embedding(9, 4), u.Conv(5, 2), u.LayerNorm(), u.Dropout(0.3), both)

    return {
        "own-kernels": lambda: run(images, u.FullyConnected(6), own["Square"](), own["Gain"]()),
        "imported": lambda: run(images, u.load_model("graph.onnx", "numpy").network()),
        "sequences": text,
    }


class Interruption(Unit):
    """Copies the snapshot in the middle of the second epoch."""

    def run(self):
        if self.loader.epoch == 2 and self.loader.split == "train" and self.loader.position == 24:
            shutil.copy(*self.paths)


def record(folder):
    figures = {"examples": {page.stem: losses_of(page) for page in sorted(folder.glob("*.md"))}, "snapshots": {}}
    for name, make in runs(folder).items():
        training, copier, file = make(), Interruption(), folder / f"{name}.safetensors"
        copier.link_from(training.loader).loader, copier.paths = training.loader, (f"{name}/last.safetensors", file)
        losses = curve(training.fit("numpy", out=name, snapshot_seconds=0))
        predictions = u.load_model(file, "numpy").predict(training.data.validation.x)
        figures["snapshots"][name] = {"losses": losses, "predictions": predictions.tolist()}
    (folder / "figures.json").write_text(json.dumps(figures) + "\n", encoding="utf-8")


if __name__ == "__main__":
    release = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record(release)
