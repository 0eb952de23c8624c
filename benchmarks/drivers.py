"""Times each net's step on the cpu device and on an OpenCL CPU driver, in turns. Both run the same kernel files."""

import argparse
import statistics
from functools import partial

from benchmarks.turns import in_turns, milliseconds
from veles_lite import open_device
from veles_lite.benchmark import NETS, ODD_NETS, step_seconds
from veles_lite.units import load_dataset


def main() -> None:
    nets = NETS | ODD_NETS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(nets), help=", ".join(nets))
    parser.add_argument("--driver", default="opencl:cpu")
    parser.add_argument("--turns", type=int, default=21)
    options = parser.parse_args()
    devices, pictures = [open_device("cpu"), open_device(options.driver)], load_dataset("fashion-mnist").train
    print(f"| Net | {devices[0]}, ms | {devices[1]}, ms | Ratio |\n|---|---|---|---|")
    for name in options.nets:
        contenders = {}
        for device in devices:
            (training := nets[name].training(pictures)).initialize(device)
            contenders[device.backend] = partial(step_seconds, training)
        ours, theirs = in_turns(contenders, options.turns, pause=0.01).values()
        ratio = statistics.median(other / own for own, other in zip(ours, theirs, strict=True))
        print(f"| `{name}` | {milliseconds(ours)} | {milliseconds(theirs)} | {ratio:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
