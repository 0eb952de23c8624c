"""Commands as whole processes, against the script that one would write in their place."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.races import tables
from benchmarks.races.processes import python, script
from benchmarks.races.race import Draw, Lineup, Peer, Target, Timed, UnavailableError, race
from benchmarks.races.steps import fashion_mnist

_COMMAND = "from veles_lite.cli.app import main; main()"
_PEAK_MEMORY = """
    import atexit, pathlib
    status = pathlib.Path("/proc/self/status")
    atexit.register(lambda: print(status.read_text()))
"""
_PANDAS_PREDICT = """
    import numpy as np, onnxruntime, pandas
    x = pandas.read_csv("table.csv").drop(columns="kind").to_numpy(np.float32)
    (y,) = onnxruntime.InferenceSession("table.onnx").run(None, dict(input=x))
    classes = np.array(["first", "second", "third"])
    frame = pandas.DataFrame(y, columns=classes)
    frame.insert(0, "prediction", classes[y.argmax(axis=1)])
    print(frame.to_csv(index_label="input", float_format="%.6g"))
"""
_TREES = """
    import pandas
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.model_selection import train_test_split
    frame = pandas.read_csv("table.csv")
    x, test_x, y, test_y = train_test_split(frame.drop(columns="kind"), frame["kind"], test_size=0.1, random_state=0)
    print(f"test accuracy {HistGradientBoostingClassifier().fit(x, y).score(test_x, test_y):.2%}")
"""
_TIMED_REPORT = """
    import time
    from veles_lite.report import page

    def render(*arguments, untimed=page.render):
        start = time.perf_counter()
        html = untimed(*arguments)
        print("The report took", time.perf_counter() - start)
        return html

    page.render = render
"""


def _accuracy(output: str) -> float:
    return float(re.findall(r"test.* accuracy ([\d.]+)%", output)[-1])


@race(size=tables.SHAPES)
def predict(draw: Draw, size: str) -> Lineup:
    def probabilities(output: str) -> np.ndarray:
        return np.loadtxt(output.splitlines(), delimiter=",", skiprows=1, usecols=(2, 3, 4))

    frame, job = tables.of_size(draw, size)
    frame.to_csv("table.csv", index=False)
    snapshot, _ = tables.saved_model(frame)
    ours = python(["-m", "veles_lite", "predict", snapshot, "table.csv"], draw.options.checkout, read=probabilities)
    theirs = python(script(_PANDAS_PREDICT), read=probabilities)
    return Lineup(f"A CSV of {job}", ours, [Peer("onnxruntime", "pandas onnxruntime", lambda: [theirs])])


def _train_command(draw: Draw, table: str, *first: str) -> tuple[list[str], str]:
    """Python's arguments to train on a table that it writes, after running `first`. And the table's size."""
    frame, job = tables.drawn_table(draw, 500, 18 if table == "narrow" else 1000)
    frame.to_csv("table.csv", index=False)
    fresh_folder = "import sys, tempfile; sys.argv += ['--out', tempfile.mkdtemp(dir='.')]"
    return [*script(*first, fresh_folder, _COMMAND), "train", "table.csv", "--label", tables.LABEL], f"A CSV of {job}"


@race(table=["narrow", "wide"], long=["wide"])
def train(draw: Draw, table: str) -> Lineup:
    arguments, job = _train_command(draw, table)
    ours, trees = python(arguments, draw.options.checkout, read=_accuracy), python(script(_TREES), read=_accuracy)
    return Lineup(job, ours, [Peer("boosted trees", "pandas sklearn", lambda: [trees])], tolerance=0.15)


@race(Target(10), table=["narrow", "wide"])
def report(draw: Draw, table: str) -> Lineup:
    """The time that `train` spends on its report, against that of its whole process."""
    arguments, job = _train_command(draw, table, _TIMED_REPORT)
    process = python(arguments, draw.options.checkout, read=str)

    def ours() -> Timed:
        output = process().answer
        return Timed(_accuracy(output), float(re.findall(r"The report took (\S+)", output)[0]))

    whole = python(arguments, draw.options.checkout, read=_accuracy)
    return Lineup(job, ours, [Peer("the whole run", "pandas", lambda: [whole])])


def _with_memory(process: Callable[[], Timed]) -> Callable[[], Timed]:
    def work() -> Timed:
        output, seconds, *_ = process()
        megabytes, accuracy = int(re.search(r"VmHWM:\s*(\d+)", output)[1]) * 1024 / 1e6, _accuracy(output)
        return Timed(accuracy, seconds, note=f"{megabytes:.0f} MB, {accuracy}% right")

    return work


@race(length=["short", "whole"], long=["whole"])
def run_fashion_cnn(draw: Draw, length: str) -> Lineup:
    if sys.platform != "linux":
        raise UnavailableError("It reads the peak memory from Linux's /proc.")
    data = fashion_mnist()
    train, test, epochs = data.train, data.test, 8
    if length == "short":
        train, test, epochs = train.take(slice(draw.near(8000))), test.take(slice(2000)), 1
    validation = data.validation.take(slice(len(train.x) // 9))
    splits = {"train": train, "validation": validation, "test": test}
    np.savez("data.npz", **{f"{side}_{name}": getattr(split, side) for name, split in splits.items() for side in "xy"})
    arguments = [*script(_PEAK_MEMORY, _COMMAND), "run", "fashion_cnn", "data=data.npz", f"epochs={epochs}"]
    peer_script = Path(__file__).parents[1].joinpath("fashion_cnn_torch.py").read_text(encoding="utf-8")
    ours = _with_memory(python(arguments, draw.options.checkout, read=str))
    theirs = _with_memory(python([*script(_PEAK_MEMORY, peer_script), "data.npz", epochs], read=str))
    job = f"{'An epoch' if epochs == 1 else f'{epochs} epochs'} on {len(train.x):,} pictures"
    return Lineup(job, ours, [Peer("PyTorch", "torch", lambda: [theirs])], tolerance=0.08 if epochs == 1 else 0.01)
