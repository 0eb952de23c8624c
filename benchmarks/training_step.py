"""Times whole training steps beside PyTorch, in turns, on the same CPU cores. Run it on an idle machine."""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.peer import MODES, Peer
from benchmarks.turns import in_turns, milliseconds
from veles_lite import Device, open_device
from veles_lite.benchmark import ALL_NETS, step_seconds
from veles_lite.data.split import Split
from veles_lite.units import (
    Conv,
    Deconv,
    Embedding,
    FullyConnected,
    LearnedPositions,
    Training,
    TransformerBlock,
    load_dataset,
)

_GEMM_SIDE = 1536


@dataclass(frozen=True)
class Comparison:
    ours: list[float]
    theirs: list[float]
    mode: str
    flops: float

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)


def gemm_peak(device: Device, turns: int) -> float:
    """The best FLOP/s that either side reaches on a large matrix product."""
    values = np.random.default_rng(0).random((_GEMM_SIDE, _GEMM_SIDE), np.float32)
    layer, matrix = FullyConnected(_GEMM_SIDE, bias=False), torch.tensor(values)
    layer(values, device)

    def timed(*calls: Callable[[], object]) -> float:
        start = time.perf_counter()
        for call in calls:
            call()
        return time.perf_counter() - start

    contenders = {
        "ours": partial(timed, layer.run, device.synchronize),
        "torch": partial(timed, partial(torch.mm, matrix, matrix, out=torch.empty_like(matrix))),
    }
    return 2 * _GEMM_SIDE**3 / min(min(times) for times in in_turns(contenders, 2 * turns).values())


def nominal_flops(training: Training) -> float:
    """What a step's products cost when done plainly. Winograd and stored offsets do them in fewer."""
    total = 0.0
    for place, layer in enumerate(layer for layer in training.layers if layer.parameters()):
        if isinstance(layer, Embedding | LearnedPositions):
            continue
        matrices = [tensor for tensor in layer.parameters() if len(tensor.shape) > 1]
        uses = layer.input.size // matrices[0].shape[0] if matrices else 0
        if isinstance(layer, Conv | Deconv):
            uses = math.prod((layer.output if isinstance(layer, Conv) else layer.input).shape[:-1])
        total += 2 * uses * (3 * sum(tensor.size for tensor in matrices) - (0 if place else layer.weights.size))
        if isinstance(layer, TransformerBlock):  # two products forward and four back, and half of each if causal
            total += 12 * layer.input.size * layer.input.shape[1] / (1 + layer.causal)
    return total


def compare(name: str, device: Device, pictures: Split, modes: list[str], turns: int) -> Comparison:
    training = ALL_NETS[name].training(pictures)
    training.initialize(device)
    torch.compiler.reset()
    peers = {mode: Peer(training, mode) for mode in modes}
    for peer in peers.values():
        peer.check_same_loss(training)
    contenders = {"ours": partial(step_seconds, training)} | {mode: peer.step_seconds for mode, peer in peers.items()}
    times = in_turns(contenders, turns)
    best = min(peers, key=lambda mode: statistics.median(times[mode]))
    return Comparison(times["ours"], times[best], best, nominal_flops(training))


def draw(results: dict[str, Comparison], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1 + 0.45 * len(results), 3), layout="constrained")
    axes = figure.subplots()
    ratios = {name: result.ratio for name, result in sorted(results.items(), key=lambda item: -item[1].ratio)}
    axes.bar_label(axes.bar([*ratios], [*ratios.values()], width=0.7, color="#2b6cb0"), fmt="%.1f×", padding=3)
    axes.axhline(1, color="#dd6b20")
    axes.set_title("Training steps per second, with PyTorch's best mode as 1", fontsize="medium")
    axes.tick_params("x", labelrotation=40)
    for label in axes.get_xticklabels():
        label.set(horizontalalignment="right", rotation_mode="anchor")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "veles-lite"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    names = [*ALL_NETS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    parser.add_argument("--chart", type=Path, help="also draw the ratios into this file")
    options = parser.parse_args()
    device, pictures = open_device(options.device), load_dataset("fashion-mnist").train
    peak = gemm_peak(device, options.turns)
    print(f"{device}; PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    print(f"GEMM peak: {peak / 1e9:.0f} GFLOP/s. Times are medians, with quartiles.\n")
    print("| Net | veles-lite, ms | PyTorch, ms | Its best mode | Ratio | Share of GEMM peak |\n" + "|---" * 6 + "|")
    results = {}
    for name in options.nets:
        result = results[name] = compare(name, device, pictures, options.modes, options.turns)
        share = result.flops / statistics.median(result.ours) / peak
        cells = milliseconds(result.ours), milliseconds(result.theirs), result.mode, f"{result.ratio:.1f}×"
        print(f"| `{name}` | {' | '.join(cells)} | {share:.0%} |", flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
