"""The timed steps of gpu_check.py: ours alone, or in turns with PyTorch. Each runs in a process of its own.

The processes compile side by side, and then each has the machine to itself for its timings.
"""

import argparse
import dataclasses
import fcntl
import itertools
import json
import logging.handlers
import math
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from benchmarks.gpu_attention import ATTENTIONS, attention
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
    times: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(turns):
        for key, contender in contenders.items():
            times[key].append(contender())
    return times


def measure(ours: Makers, peers: Makers, wait_for_quiet: Callable[[], None], turns: int) -> Report:
    """Median milliseconds, and in each precision how many times as fast we are as PyTorch's best mode.

    The keys are pairs of a precision and a mode. A contender that fails or disagrees is reported, and left out.
    """
    warnings, failures, contenders = logging.handlers.BufferingHandler(10**6), [], {}
    logging.getLogger("veles_lite.run").addHandler(warnings)

    def attempt(key: Key, work: Callable[[], object]) -> object:
        try:
            return with_tf32(key[0] != "float32", work) if key in peers else work()
        except (RuntimeError, VelesError) as error:
            failures.append(f"{', '.join(key)}: {str(error)[-500:]}")
            return None

    made = {key: attempt(key, make) for key, make in (ours | peers).items()}
    wait_for_quiet()
    if peers:
        let_cudnn_search(True)
    for key, contender in made.items():
        if contender and attempt(key, contender):  # a peer's graph is captured here
            contenders[key] = contender
    times = in_turns(contenders, turns)
    medians = {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}
    best = {key[0]: key for key in sorted(medians.keys() & peers.keys(), key=medians.get, reverse=True)}
    own = {precision: median for (precision, mode), median in medians.items() if mode == "veles-lite"}
    ratios = {kind: round(medians[best[kind]] / own[kind], 3) for kind in own if kind in best}
    texts = [f"{kind} {ms:.3f} ms" + (f" {ratios[kind]}x" if kind in ratios else "") for kind, ms in own.items()]
    return {
        "summary": ", ".join(texts),
        "median_ms": {", ".join(key): median for key, median in medians.items()},
        "range_ms": {", ".join(key): [1e3 * min(seconds), 1e3 * max(seconds)] for key, seconds in times.items()},
        "best_mode": dict(best.values()),
        "speed_ratio": ratios,
        "failures": failures,
        "our_warnings": [record.getMessage() for record in warnings.buffer],
    }


def let_cudnn_search(searching: bool) -> None:
    """Its search needs a quiet GPU. It remembers its choices apart for `deterministic`, so the earlier ones go."""
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic = searching, not searching


def prepare_torch() -> Report:
    import torch

    let_cudnn_search(False)
    torch.compiler.config.recompile_limit = 64  # past it, a peer would silently run uncompiled
    return {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}


def net(name: str, rehearsal: bool, peers: str | None) -> tuple[Makers, Makers]:
    """Compiling takes PyTorch long, so its compiled mode is a step of its own. That has the other modes too."""
    spec = dataclasses.replace(ALL_NETS[name], batch_size=1) if rehearsal else ALL_NETS[name]
    steps, pictures = 1 if rehearsal else min(100, 4 * spec.steps), load_dataset("digits").train
    device, place = open_device("cuda"), "cpu" if rehearsal else "cuda"
    if device.tuning:
        device.tuning.seconds = math.inf  # as after a few runs

    def initialized(precision: str, steps: int) -> Training:
        training = spec.training(pictures, steps)
        training.precision = precision
        training.initialize(device)
        return training

    def ours(precision: str) -> Callable[[], float]:
        (training := initialized(precision, steps)).run()
        return partial(step_seconds, training)

    own = {(precision, "veles-lite"): partial(ours, precision) for precision in PRECISIONS}
    if peers is None:
        return own, {}
    from benchmarks.torch_training import GRAPH_MODES, TorchTraining

    untrained = initialized("float32", steps)

    def peer(precision: str, mode: str) -> Callable[[], float]:
        if (precision, mode) == ("float32", GRAPH_MODES[0]):
            brief = initialized(precision, min(steps, 3))
            TorchTraining(brief, mode, place).check_same_training(brief)
        made = TorchTraining(untrained, mode, place, autocast=precision == "bfloat16")
        made.warm_up()
        return made.step_seconds

    left_out = [*([] if peers == "compiled" else ["compile"]), *([] if len(spec.sample) == 3 else ["channels_last"])]
    modes = [mode for mode in GRAPH_MODES if mode.removesuffix("+graph") not in left_out]
    return own, {key: partial(peer, *key) for key in itertools.product(PRECISIONS, modes)}


def convolution(rehearsal: bool, peers: str | None) -> tuple[Makers, Makers]:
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
        return own, {}
    import torch

    from benchmarks.torch_training import captured
    from benchmarks.torch_twin import Twin, from_torch, to_torch

    place = torch.device("cpu" if rehearsal else "cuda")

    def peer(precision: str, mode: str) -> Callable[[], float]:
        layout = torch.contiguous_format if mode == "default+graph" else torch.channels_last
        twin = Twin([conv], layout == torch.channels_last).to(place)
        x, dy = (
            to_torch(a.read()).to(place).contiguous(memory_format=layout) for a in (conv.input, conv.output.gradient)
        )
        x.requires_grad_()

        def step() -> tuple[torch.Tensor, ...]:
            with torch.autocast(place.type, torch.bfloat16, precision == "bfloat16", cache_enabled=False):
                y = twin(x)
            return torch.autograd.grad(y, [x, *twin.parameters()], dy.to(y.dtype))

        theirs, own = from_torch(step()[0]), flows[precision]["conv"].input.gradient
        assert_close(own.read(), theirs, "the input's gradient", _CONV_TOLERANCES[precision])
        graph = cache(partial(captured, step, place))
        return lambda: timed(graph(), (lambda: None) if rehearsal else torch.cuda.synchronize)

    modes = itertools.product(PRECISIONS, ["default+graph", "channels_last+graph"])
    return own, {key: partial(peer, *key) for key in modes}


STEPS = {
    **{name: partial(net, name) for name in ALL_NETS},
    "large-conv": convolution,
    **{name: partial(attention, name) for name in ATTENTIONS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("name", choices=STEPS)
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--peers", choices=["eager", "compiled"])
    options = parser.parse_args()
    with options.result.with_name("machine.lock").open("w") as machine:
        fcntl.flock(machine, fcntl.LOCK_SH)
        versions = prepare_torch() if options.peers else {}
        wait_for_quiet, turns = partial(fcntl.flock, machine, fcntl.LOCK_EX), 1 if options.rehearsal else 3
        report = measure(*STEPS[options.name](options.rehearsal, options.peers), wait_for_quiet, turns)
        replace_file(options.result, json.dumps(report | versions).encode())


if __name__ == "__main__":
    main()
