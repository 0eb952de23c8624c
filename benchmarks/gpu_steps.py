"""The timed steps of gpu_check.py: ours alone, or in turns with PyTorch. Each runs in a process of its own."""

import argparse
import dataclasses
import itertools
import json
import logging.handlers
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.large_conv import SHAPE, large_conv
from veles_lite import Device, VelesError, open_device
from veles_lite.benchmark import ALL_NETS, step_seconds
from veles_lite.files import replace_file
from veles_lite.testing import assert_close
from veles_lite.units import Training, load_dataset

Report = dict[str, object]
Key = tuple[str, str]
Makers = dict[Key, Callable[[], Callable[[], float]]]
PRECISIONS = ("float32", "tf32", "bfloat16")
# cuDNN may go through Winograd, rounds to TF32 in its own way, and gives its results in bfloat16.
_CONV_TOLERANCES = {"float32": 1e-3, "tf32": 4e-3, "bfloat16": 2e-2}


def with_tf32(allowed: bool, measure: Callable[[], object]) -> object:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
    return measure()


def in_turns(contenders: dict[Key, Callable[[], float]], turns: int) -> dict[Key, list[float]]:
    """Each contender's times. The first turn warms up, and isn't counted."""
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(turns + 1):
        for key, contender in contenders.items():
            times[key].append(contender())
    return {key: seconds[1:] for key, seconds in times.items()}


def measure(ours: Makers, peers: Makers, rehearsal: bool) -> Iterator[Report]:
    """Median milliseconds, and in each precision how many times as fast we are as PyTorch's best mode.

    The keys are pairs of a precision and a mode. A contender that fails or disagrees is reported, and left out.
    Without peers, a report comes after each contender, in case there is no time for the next.
    """
    warnings, failures, contenders, times = logging.handlers.BufferingHandler(10**6), [], {}, {}
    logging.getLogger("veles_lite.run").addHandler(warnings)

    def report() -> Report:
        medians = {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}
        best = {key[0]: key for key in sorted(medians.keys() & peers.keys(), key=medians.get, reverse=True)}
        own = {precision: median for (precision, mode), median in medians.items() if mode == "veles-lite"}
        ratios = {kind: round(medians[key] / own[kind], 3) for kind, key in best.items() if kind in own}
        texts = [f"{kind} {ratio}x" for kind, ratio in ratios.items()] or [f"{k} {ms:.3f} ms" for k, ms in own.items()]
        return {
            "summary": ", ".join(texts),
            "median_ms": {", ".join(key): median for key, median in medians.items()},
            "range_ms": {", ".join(key): [1e3 * min(seconds), 1e3 * max(seconds)] for key, seconds in times.items()},
            "best_mode": dict(best.values()),
            "speed_ratio": ratios,
            "failures": failures,
            "our_warnings": [record.getMessage() for record in warnings.buffer],
        }

    turns = 1 if rehearsal else 5
    for key, make in (ours | peers).items():
        try:
            contender = partial(with_tf32, key[0] != "float32", make()) if key in peers else make()
            contender()
        except (RuntimeError, VelesError) as error:
            failures.append(f"{', '.join(key)}: {str(error)[-500:]}")
            continue
        contenders[key] = contender
        if not peers:
            times |= in_turns({key: contenders.pop(key)}, turns)
            yield report()
    times |= in_turns(contenders, turns)
    yield report()


def prepare_torch() -> Report:
    import torch

    torch.backends.cudnn.benchmark = True
    torch.compiler.config.recompile_limit = 64  # past it, a peer would silently run uncompiled
    return {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def net(name: str, rehearsal: bool, peers: str | None) -> Iterator[Report]:
    """Compiling takes PyTorch long, so its compiled modes are a step of their own. That has the other modes too."""
    spec = dataclasses.replace(ALL_NETS[name], batch_size=1) if rehearsal else ALL_NETS[name]
    steps, pictures = 1 if rehearsal else min(100, 4 * spec.steps), load_dataset("digits").train

    def initialized(precision: str, **options: bool) -> Training:
        training = spec.training(pictures, steps)
        training.precision = precision
        training.initialize(open_device("cuda", **options))
        return training

    def ours(precision: str, **options: bool) -> Callable[[], float]:
        return partial(step_seconds, initialized(precision, **options))

    def peer(precision: str, mode: str) -> Callable[[], float]:
        made = TorchTraining(untrained, mode, "cpu" if rehearsal else "cuda", autocast=precision == "bfloat16")
        with_tf32(False, partial(made.check_same_loss, untrained))
        return made.step_seconds

    own = {(precision, "veles-lite"): partial(ours, precision) for precision in PRECISIONS}
    if peers is None:
        return measure(own | {("float32", "veles-lite, untuned"): partial(ours, "float32", tune=False)}, {}, rehearsal)
    from benchmarks.torch_training import GRAPH_MODES, MODES, TorchTraining

    untrained = initialized("float32")
    modes = [mode for mode in MODES + GRAPH_MODES if peers == "compiled" or "compile" not in mode]
    return measure(own, {key: partial(peer, *key) for key in itertools.product(PRECISIONS, modes)}, rehearsal)


def convolution(rehearsal: bool, peers: str | None) -> Iterator[Report]:
    device: Device = open_device("cuda")
    shape, repeats = ((2, 4, 4, 8), 3) if rehearsal else (SHAPE, 20)
    flows = {precision: large_conv(shape) for precision in PRECISIONS}
    conv = flows["float32"]["conv"]

    def timed(step: Callable[[], object], synchronize: Callable[[], None]) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        return (time.perf_counter() - start) / repeats

    def ours(precision: str) -> Callable[[], float]:
        flow = flows[precision]
        flow.precision = precision
        flow.initialize(device)
        flow.run()
        units = flow["conv"], flow["conv_backward"]
        return partial(timed, lambda: [unit.run() for unit in units], device.synchronize)

    own = {(precision, "veles-lite"): partial(ours, precision) for precision in PRECISIONS}
    if peers is None:
        return measure(own, {}, rehearsal)
    import torch

    from benchmarks.torch_training import captured
    from benchmarks.torch_twin import Twin, from_torch, to_torch

    place = torch.device("cpu" if rehearsal else "cuda")

    def peer(precision: str, mode: str) -> Callable[[], float]:
        layout = torch.contiguous_format if mode == "default" else torch.channels_last
        twin = Twin([conv], mode != "default").to(place)
        x, dy = (
            to_torch(a.read()).to(place).contiguous(memory_format=layout) for a in (conv.input, conv.output.gradient)
        )
        x.requires_grad_()

        def step() -> tuple[torch.Tensor, ...]:
            with torch.autocast(place.type, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
                y = twin(x)
            return torch.autograd.grad(y, [x, *twin.parameters()], dy.to(y.dtype))

        theirs, own = from_torch(with_tf32(precision != "float32", step)[0]), flows[precision]["conv"].input.gradient
        assert_close(own.read(), theirs, "the input's gradient", _CONV_TOLERANCES[precision])
        run = with_tf32(precision != "float32", partial(captured, step, place)) if "graph" in mode else step
        return partial(timed, run, (lambda: None) if rehearsal else torch.cuda.synchronize)

    modes = itertools.product(PRECISIONS, ["default", "channels_last", "channels_last+graph"])
    return measure(own, {key: partial(peer, *key) for key in modes}, rehearsal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("name", choices=[*ALL_NETS, "large-conv"])
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--peers", choices=["eager", "compiled"])
    options = parser.parse_args()
    versions = prepare_torch() if options.peers else {}
    step = convolution if options.name == "large-conv" else partial(net, options.name)
    for report in step(options.rehearsal, options.peers):
        replace_file(options.result, json.dumps(report | versions).encode())


if __name__ == "__main__":
    main()
