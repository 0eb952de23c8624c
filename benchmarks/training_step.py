"""Times whole training steps beside PyTorch, in turns, on the same CPU cores. Run it on an idle machine."""

import argparse
import statistics

import torch
from peer import MODES, Peer
from turns import in_turns

from veles_lite import open_device
from veles_lite.units import load_dataset
from veles_lite.units.benchmark import NETS, ODD_NETS, step_seconds


def milliseconds(times: list[float]) -> str:
    low, median, high = statistics.quantiles(times, n=4)
    return f"{1e3 * median:.2f} ({1e3 * low:.2f}-{1e3 * high:.2f})"


def main() -> None:
    nets = NETS | ODD_NETS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(nets), help=", ".join(nets))
    parser.add_argument("--device", default="opencl:cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--modes", nargs="+", default=MODES, choices=MODES)
    options = parser.parse_args()
    device, pictures = open_device(options.device), load_dataset("fashion-mnist").train
    print(f"{device}; PyTorch {torch.__version__} on {torch.get_num_threads()} threads\n")
    print("| Net | veles-lite, ms | PyTorch, ms | Its best mode | Ratio |\n|---|---|---|---|---|")
    for name in options.nets:
        training = nets[name].training(pictures)
        training.initialize(device)
        torch.compiler.reset()
        peers = {mode: Peer(training, mode) for mode in options.modes}
        for peer in peers.values():
            peer.check_same_loss(training)
        contenders = {mode: peer.step_seconds for mode, peer in peers.items()}
        times = in_turns({"ours": lambda training=training: step_seconds(training), **contenders}, options.turns)
        best = min(peers, key=lambda mode: statistics.median(times[mode]))
        ratio = statistics.median(times[best]) / statistics.median(times["ours"])
        print(
            f"| `{name}` | {milliseconds(times['ours'])} | {milliseconds(times[best])} | {best} | {ratio:.2f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
