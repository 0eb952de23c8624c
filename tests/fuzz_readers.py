"""Feeds damaged snapshots and ONNX files to `load_model` and `predict`, under caps on memory and time.

python tests/fuzz_readers.py [SECONDS] [--device D] [--seed N]. Each may work or raise a VelesError. Anything else is
printed, with the file that caused it. Snapshots get a fresh checksum, or nearly all would fail at that.
"""

import argparse
import copy
import faulthandler
import itertools
import json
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

import numpy as np
import onnx
import safetensors.numpy
from snapshots import runs

from veles_lite import VelesError, open_device, ops
from veles_lite import units as u
from veles_lite.snapshot import _checksum, read_snapshot

MOST_BYTES, MOST_SECONDS = 4 * 2**30, 20
NUMBERS = [0, -1, 1, 2, 3, 7, 255, 10**4, 10**6, 2**31 - 1, -(2**31), 10**12]
ODDITIES = [*NUMBERS, 0.5, -1e30, float("nan"), None, True, "", "same", "conv1", [], [1], [[1, 2], [3]], {}]


class Own(u.Layer):
    def forward(self, x):
        y = ops.pad(x.reshape(x.shape[0], 4, -1), ((0, 0), (1, 0), (0, 0)))[:, ::2] @ self.parameter(
            "w", (16, 3), init=1
        )
        return ops.tile(ops.max(y, axis=1), (1, 4)) * np.arange(12)


def seeds(folder: Path) -> dict[Path, object]:
    """Sound files, each with something to predict on."""
    rows = [{"a": n % 5, "b": f"w{n % 17}", "c": f"2024-01-{n % 28 + 1:02}", "y": n % 2} for n in range(80)]
    u.train(rows, "y", device="numpy", out=folder / "table", epochs=1, folds=1, progress=False)
    found = {folder / "table/best.safetensors": rows[:2]}
    blocks = [Own(), u.Reshape((3, 4)), u.TransformerBlock(2), u.LSTM(2), u.Upsample(), u.Pad(1), u.Flatten()]
    own = u.Training(runs.MISLEADING, [*blocks, u.FullyConnected(10)], u.SoftmaxCrossEntropy(), epochs=1)
    for name, training in {"built-in": runs.build(epochs=1), "own": own}.items():
        training.fit("numpy", progress=False)
        training.save(folder / f"{name}.safetensors")
        training.as_model().export(folder / f"{name}.onnx")
        found |= dict.fromkeys([folder / f"{name}.safetensors", folder / f"{name}.onnx"], runs.X[:2])
    for path in (Path(__file__).parent / "onnx_files/keras").glob("*.onnx"):
        found[path] = np.ones([2, *(size or 5 for size in u.load_model(path, "numpy").signature.sample)], np.float32)
    return found


def places(tree):
    for key in [*tree] if isinstance(tree, dict) else range(min(len(tree), 40)) if isinstance(tree, list) else ():
        yield tree, key
        yield from places(tree[key])


def damage_snapshot(source: Path, path: Path, dice: random.Random) -> None:
    snapshot = read_snapshot(source)
    facts, tensors = snapshot.facts, snapshot.tensors
    spots = [spot for part in ("layers", "layers", "signature", "loss") for spot in places(facts[part])]
    for owner, key in dice.sample(spots, dice.choice([1, 1, 2])):
        other, its_key = dice.choice(spots)
        owner[key] = copy.deepcopy(other[its_key] if dice.random() < 0.2 else dice.choice(ODDITIES))
    if dice.random() < 0.2:
        values = tensors[key := dice.choice([*tensors])]
        tensors[key] = np.ascontiguousarray(
            dice.choice([values.ravel(), values[:-1], values.T, values.astype(np.int8)])
        )
    text = json.dumps(facts)
    safetensors.numpy.save_file(tensors, path, {"veles_lite": text, "veles_lite_crc32": _checksum(text, tensors)})


def damage_onnx(source: Path, path: Path, dice: random.Random) -> None:
    graph = (model := onnx.load(source)).graph
    node, tensor, number = dice.choice(graph.node), dice.choice(graph.initializer), dice.choice(NUMBERS)
    attributes = [attribute for node in graph.node for attribute in node.attribute if attribute.ints or attribute.i]
    integers = [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT64]
    match dice.randrange(7):
        case 0 if attributes and (attribute := dice.choice(attributes)).ints:
            attribute.ints[dice.randrange(len(attribute.ints))] = number
        case 0 | 1 if attributes:
            dice.choice(attributes).i = number
        case 2 if integers and (values := onnx.numpy_helper.to_array(tensor := dice.choice(integers)).copy()).size:
            values.flat[dice.randrange(values.size)] = number
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
        case 3:
            node.op_type = dice.choice(graph.node).op_type
        case 4 if node.input:
            node.input[dice.randrange(len(node.input))] = dice.choice([tensor.name, "", graph.input[0].name])
        case 5:
            tensor.dims[:] = dice.choice([tensor.dims[::-1], [*tensor.dims, 1], [number]])
        case _:
            model = None
    content = bytearray(model.SerializeToString() if model else source.read_bytes())
    for _ in range(0 if model else dice.choice([1, 3])):
        content[dice.randrange(len(content))] = dice.randrange(256)
    path.write_bytes(content)


def outcome(path: Path, x: object, device) -> str:
    """In a child, which may crash or hang."""
    if not (child := os.fork()):
        faulthandler.enable()
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
        try:
            u.load_model(path, device).predict(x)
        except (VelesError, MemoryError):  # the command line reports both in a line
            os._exit(10)
        except BaseException as error:
            print(*traceback.format_exception(error)[-3:], sep="", end="", flush=True)
            os._exit(11)
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: "worked", 10: "refused", 11: "traceback", 1: "hang"}.get(code, "crash")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", nargs="?", type=float, default=120)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    options, counts, folder = parser.parse_args(), Counter(), Path(tempfile.mkdtemp(prefix="fuzz-"))
    logging.disable()
    warnings.simplefilter("ignore")
    sound, device = seeds(folder), open_device(options.device)
    for path, x in sound.items():  # so that the children find their imports and most kernels ready
        u.load_model(path, device).predict(x)
    deadline = time.monotonic() + options.seconds
    for number in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count()):
        dice = random.Random(f"{options.seed} {number}")
        suffix, damage = [(".safetensors", damage_snapshot), (".onnx", damage_onnx)][number % 2]
        source = dice.choice([path for path in sound if path.suffix == suffix])
        damage(source, path := folder / f"{number}{suffix}", dice)
        counts[found := outcome(path, sound[source], device)] += 1
        print(f"{found}: {path}\n", flush=True) if found not in ("worked", "refused") else path.unlink()
    print(dict(counts))
    sys.exit(1) if counts.keys() - {"worked", "refused"} else shutil.rmtree(folder)


if __name__ == "__main__":
    main()
