"""Times ResNet-18 predictions beside onnxruntime and PyTorch, in turns, on the same CPU cores."""

import argparse
import statistics
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.kernel_times import print_launch_times
from benchmarks.torch_resnet import ResNet
from benchmarks.turns import in_turns, milliseconds, seconds
from veles_lite import open_device
from veles_lite.testing import assert_close
from veles_lite.units import load_model

MODES = ("default", "channels_last", "frozen", "compile")


def pytorch(net: ResNet, x: np.ndarray, mode: str) -> Callable[[], np.ndarray]:
    """The last two modes fold batch norm and pack the weights, as the other contenders do."""
    layout = torch.contiguous_format if mode == "default" else torch.channels_last
    twin, batch = ResNet().eval(), torch.tensor(x).contiguous(memory_format=layout)
    twin.load_state_dict(net.state_dict())
    twin.to(memory_format=layout)
    if mode == "frozen":
        twin = torch.jit.optimize_for_inference(torch.jit.trace(twin, batch))
    elif mode == "compile":
        twin = torch.compile(twin, dynamic=False, options={"freezing": True})
    return torch.no_grad()(lambda: twin(batch).numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("batches", nargs="*", type=int, default=[1, 32])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--launches", action="store_true", help="also time each of our launches")
    options, net = parser.parse_args(), ResNet().eval()
    device, threads = open_device(options.device), onnxruntime.SessionOptions()
    threads.intra_op_num_threads = torch.get_num_threads()
    print(f"{device}; onnxruntime {onnxruntime.__version__}; PyTorch {torch.__version__}\n")
    print("| Batch | veles-lite, ms | onnxruntime, ms | PyTorch, ms | Its best mode | Ratio |\n" + "|---" * 6 + "|")
    for batch in options.batches:
        x = np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "resnet18.onnx")
            torch.onnx.export(net, (torch.tensor(x),), file, input_names=["x"], dynamo=False)
            model, session = load_model(file, device, batch_size=batch), onnxruntime.InferenceSession(file, threads)
        ways = {"ours": partial(model.predict, x), "onnxruntime": partial(session.run, None, {"x": x})}
        ways |= {mode: pytorch(net, x, mode) for mode in options.modes}
        for name, predict in ways.items():
            assert_close(np.reshape(predict(), (batch, -1)), ways["ours"](), name)
        repeats = max(2, 20 // batch)
        times = in_turns({name: partial(seconds, way, repeats) for name, way in ways.items()}, options.turns)
        medians = {name: statistics.median(values) for name, values in times.items()}
        best = min(options.modes, key=medians.get)
        cells = " | ".join(milliseconds(times[name]) for name in ("ours", "onnxruntime", best))
        ratio = min(medians[best], medians["onnxruntime"]) / medians["ours"]
        print(f"| {batch} | {cells} | {best} | {ratio:.2f}× |", flush=True)
        if options.launches:
            (function,) = model.predictor.function.programs
            programs = [("", program) for program in function.executable.programs([0])]
            print_launch_times(programs, partial(seconds, ways["ours"], repeats))


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        main()
