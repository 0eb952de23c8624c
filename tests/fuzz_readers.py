"""Feeds damaged snapshots and ONNX files to `load_model` and `predict`, and watches their memory and time.

python -m tests.fuzz_readers [SECONDS] [--device D] [--seed N] [--only NAME]. Each must raise a VelesError, or give
what numpy gives. Anything else is printed, with the file that caused it.
"""

import argparse
import contextlib
import faulthandler
import itertools
import logging
import os
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

from tests.damage import MARKER, damage_a_module, damage_onnx, damage_snapshot
from tests.releases import second_release, torch_module
from tests.units.training import runs
from veles_lite import VelesError, custom_vjp, grad, open_device, ops, vmap
from veles_lite import units as u

MOST_BYTES, MOST_SECONDS = 2**30, 30
OUTCOMES = {0: "worked", 10: "refused", 11: "traceback", 12: "differs from numpy", 1: "hang"}


class Own(u.Layer):
    def forward(self, x):
        y = ops.pad(x.reshape(x.shape[0], 4, -1), ((0, 0), (1, 0), (0, 0)))[:, ::2] @ self.parameter(
            "w", (16, 3), init=1
        )
        return ops.tile(ops.max(y, axis=1), (1, 4)) * np.arange(12)


@custom_vjp
def steep(x):
    return ops.sin(x)


steep.defvjp(lambda x: (steep(x), x), lambda x, dy: (2 * dy * ops.cos(x),))


class Looping(u.Layer):
    def forward(self, x):
        w, rows = self.parameter("w", (16, 16), init=0.1), x.reshape(len(x), 4, 16)

        def step(carry, row):
            h = ops.cond(carry["turn"] % 2 == 0, lambda h: ops.tanh(h @ w), lambda h: h * row, carry["h"])
            return {"h": h + grad(lambda row: ops.sum(steep(row @ w)))(row), "turn": carry["turn"] + 1}, h

        _, every = ops.scan(step, {"h": rows[:, 0], "turn": 0}, rows, axis=1)
        _, damped = ops.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, ops.cos(c[1])), (0, rows))
        return vmap(ops.multiply)(ops.scan(lambda y, _: (ops.tanh(y), None), every, length=2)[0], damped)


FOR_TRAINING = """net (float[1, 2, 4, 4] x) => (float[1, 3] y)
<int64[2] flat = {1, 72}, int64[4] sizes = {1, 2, 6, 6}, float keep = {0.8}, bool on = {1}> {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)  b, m, v = BatchNormalization <training_mode = 1> (a, one, one, one, one)
    c, places = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = MaxUnpool <kernel_shape = [2, 2], strides = [2, 2]> (c, places)
    e = Resize (d, , , sizes)  f = Reshape (e, flat)
    r = RandomUniformLike (f)  less = Less (r, keep)  kept = Cast <to = 1> (less)  mask = Div (kept, keep)
    g = Mul (f, mask)  h = Dropout (g, keep, on)  y = Gemm (h, dense)
}"""
"""With all that is rewritten as a file loads."""


def seeds(folder: Path) -> dict[Path, object]:
    """Sound files, each with something to predict on."""
    rows = [{"a": n % 5, "b": f"w{n % 17}", "c": f"2024-01-{n % 28 + 1:02}", "y": n % 2} for n in range(80)]
    u.train(rows, "y", device="numpy", out=folder / "table", epochs=1, folds=1, progress=False)
    found = {folder / "table/best.safetensors": rows[:2]}
    blocks = [Own(), u.Reshape((3, 4)), u.TransformerBlock(2), u.LSTM(2), u.Upsample(), u.Pad(1), u.Flatten()]
    own = u.Training(runs.MISLEADING, [*blocks, u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=1)
    loops = u.Training(
        runs.MISLEADING, [Looping(), u.Flatten(), u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=1
    )
    for name, training in {"built-in": runs.build(epochs=1), "own": own, "loops": loops}.items():
        training.fit("numpy", progress=False)
        training.save(folder / f"{name}.safetensors")
        training.as_model().export(folder / f"{name}.onnx")
        found |= dict.fromkeys([folder / f"{name}.safetensors", folder / f"{name}.onnx"], runs.X[:2])
    for path in (Path(__file__).parent / "onnx/keras").glob("*.onnx"):
        found[path] = np.ones([2, *(size or 5 for size in u.load_model(path, "numpy").signature.sample)], np.float32)
    with contextlib.chdir(folder):
        second_release.onnx_file("for-training", FOR_TRAINING, w=(2, 2, 3, 3), one=(2,), dense=(72, 3))
    found[folder / "for-training.onnx"] = second_release.IMAGES[:3]
    for name, (_, x) in second_release.TRAININGS.items():
        found[second_release.FOLDER / f"{name}.safetensors"] = x
    return found | {torch_module.SNAPSHOT: torch_module.X}


def damage_for(source: Path):
    if source == torch_module.SNAPSHOT:
        return damage_a_module
    return damage_onnx if source.suffix == ".onnx" else damage_snapshot


def attempt(path: Path, x: object, device) -> int:
    def compile_checked(sources, real=device.compile_together):
        assert MARKER not in "".join(sources), "the file's text is in a kernel"
        return real(sources)

    try:
        with mock.patch.object(device, "compile_together", compile_checked):
            ours = u.load_model(path, device).predict(x)
        exact = u.load_model(path, "numpy").predict(x)
    except VelesError:
        return 10
    except BaseException as error:
        print(*traceback.format_exception(error)[-3:], sep="", end="", flush=True)
        return 11
    # A kernel that reads past its buffers need not crash.
    return 0 if np.allclose(ours, exact, rtol=1e-2, atol=1e-3 * np.abs(exact).max(initial=1), equal_nan=True) else 12


def outcome(path: Path, x: object, device) -> str:
    """In a child, which may crash or hang."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if not (child := os.fork()):
        faulthandler.enable()
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        resource.setrlimit(resource.RLIMIT_DATA, (6 * MOST_BYTES, 6 * MOST_BYTES))
        os._exit(attempt(path, x, device))
    _, status, usage = os.wait4(child, 0)
    if 1024 * (usage.ru_maxrss - before) > MOST_BYTES:
        return "too much memory"
    return OUTCOMES.get(os.waitstatus_to_exitcode(status), "crash")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=120)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="what the names of the files to damage begin with, such as loops")
    options, counts, folder = parser.parse_args(), Counter(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    logging.disable()
    warnings.simplefilter("ignore")
    sound = {path: x for path, x in seeds(folder).items() if path.name.startswith(options.only)}
    device = open_device(options.device)
    for path, x in sound.items():  # so that the children find their imports and most kernels ready
        u.load_model(path, device).predict(x)
    deadline = time.monotonic() + options.seconds
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        dice = random.Random(f"{options.seed} {number}")
        source = dice.choice([*sound])
        damage_for(source)(source, path := folder / f"{number}{source.suffix}", dice)
        counts[found := outcome(path, sound[source], device)] += 1
        print(f"{found}: {path}\n", flush=True) if found not in ("worked", "refused") else path.unlink()
    print(dict(counts))
    sys.exit(1) if counts.keys() - {"worked", "refused"} else shutil.rmtree(folder)


if __name__ == "__main__":
    main()
