"""The steps of gpu_check.py. Each runs in a process of its own, and writes its result as JSON."""

import argparse
import dataclasses
import itertools
import json
import logging.handlers
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from large_conv import SHAPE, large_conv
from turns import in_turns

from veles_lite import Device, DeviceError, open_device
from veles_lite.benchmark import ALL_NETS, step_seconds
from veles_lite.parity.cases import CASES
from veles_lite.testing import assert_close
from veles_lite.units import Training, load_dataset

Report = dict[str, object]
Makers = dict[tuple[str, str], Callable[[], Callable[[], float]]]
PRECISIONS = ("float32", "tf32", "bfloat16")
# cuDNN may go through Winograd, rounds to TF32 in its own way, and gives its results in bfloat16.
_CONV_TOLERANCES = {"float32": 1e-3, "tf32": 4e-3, "bfloat16": 2e-2}


def selftest(spec: str, part: bool) -> Report:
    """With `part`, one case of each unit."""
    try:
        device = open_device(spec)
    except DeviceError as error:
        return {"status": "failed" if spec == "cuda" else "absent", "reason": str(error)}
    cases = {case.unit: case for case in reversed(CASES)}.values() if part else CASES
    outcomes = [case.attempt(device) for case in cases]
    failures = [f"{outcome.unit}, {outcome.case}: {outcome.failure}" for outcome in outcomes if outcome.failure]
    return {
        "status": "failed" if failures else "ok",
        "device": str(device),
        "cases": len(outcomes),
        "worst_error": max((outcome.error for outcome in outcomes if not outcome.failure), default=None),
        "failures": failures,
    }


def with_tf32(allowed: bool, measure: Callable[[], object]) -> object:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
    return measure()


def compare(ours: Makers, peers: Makers, rehearsal: bool) -> Report:
    """Median milliseconds, and in each precision how many times as fast we are as PyTorch's best mode.

    The keys are pairs of a precision and a mode. A mode that PyTorch can't run is reported, and left out.
    """
    import torch

    torch.backends.cudnn.benchmark = True
    torch.compiler.config.recompile_limit = 64  # past it, a peer would silently run uncompiled
    warnings, failures = logging.handlers.BufferingHandler(10**6), {}
    logging.getLogger("veles_lite.run").addHandler(warnings)
    contenders = {key: make() for key, make in ours.items()}
    for key, make in peers.items():
        try:
            contenders[key] = partial(with_tf32, key[0] != "float32", make())
            contenders[key]()
        except RuntimeError as error:
            contenders.pop(key, None)
            failures[", ".join(key)] = str(error)[-500:]
    times = in_turns(contenders, turns=1 if rehearsal else 5, pause=0)
    medians = {key: 1e3 * statistics.median(seconds) for key, seconds in times.items()}
    best = {key[0]: key for key in sorted(medians.keys() & peers.keys(), key=medians.get, reverse=True)}
    return {
        "status": "ok",
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "median_ms": {", ".join(key): median for key, median in medians.items()},
        "range_ms": {", ".join(key): [1e3 * min(seconds), 1e3 * max(seconds)] for key, seconds in times.items()},
        "best_mode": dict(best.values()),
        "speed_ratio": {kind: round(medians[key] / medians[kind, "veles-lite"], 3) for kind, key in best.items()},
        "modes_that_failed": failures,
        "our_warnings": [record.getMessage() for record in warnings.buffer],
    }


def net(name: str, rehearsal: bool, compiled: bool) -> Report:
    """Compiling takes PyTorch long, so its modes are a step of their own. That has the other modes too."""
    from peer import GRAPH_MODES, MODES, Peer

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
        made = Peer(untrained, mode, "cpu" if rehearsal else "cuda", autocast=precision == "bfloat16")
        with_tf32(False, partial(made.check_same_loss, untrained))
        return made.step_seconds

    untrained, modes = initialized("float32"), [m for m in MODES + GRAPH_MODES if compiled or "compile" not in m]
    own = {(precision, "veles-lite"): partial(ours, precision) for precision in PRECISIONS}
    own["float32", "veles-lite, untuned"] = partial(ours, "float32", tune=False)
    return compare(own, {key: partial(peer, *key) for key in itertools.product(PRECISIONS, modes)}, rehearsal)


def convolution(rehearsal: bool) -> Report:
    import torch
    from peer import captured
    from torch_twin import Twin, from_torch, to_torch

    device: Device = open_device("cuda")
    shape, place, repeats = ((2, 4, 4, 8), torch.device("cpu"), 3) if rehearsal else (SHAPE, torch.device("cuda"), 20)
    flows = {precision: large_conv(shape) for precision in PRECISIONS}
    for precision, flow in flows.items():
        flow.precision = precision
        flow.initialize(device)
        flow.run()
    conv = flows["float32"]["conv"]

    def timed(step: Callable[[], object], synchronize: Callable[[], None]) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        return (time.perf_counter() - start) / repeats

    def ours(precision: str) -> Callable[[], float]:
        units = flows[precision]["conv"], flows[precision]["conv_backward"]
        return partial(timed, lambda: [unit.run() for unit in units], device.synchronize)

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
    own = {(precision, "veles-lite"): partial(ours, precision) for precision in PRECISIONS}
    return compare(own, {key: partial(peer, *key) for key in modes}, rehearsal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["cuda", "opencl", "part", *ALL_NETS, "large-conv"])
    parser.add_argument("result", type=Path)
    parser.add_argument("--rehearsal", action="store_true")
    parser.add_argument("--compiled", action="store_true")
    options = parser.parse_args()
    if options.step in ALL_NETS:
        report = net(options.step, options.rehearsal, options.compiled)
    elif options.step == "large-conv":
        report = convolution(options.rehearsal)
    else:
        spec = "opencl:gpu" if options.step == "opencl" else "cuda"
        report = selftest(spec, part=options.step == "part" or options.rehearsal)
    options.result.write_text(json.dumps(report))
    sys.exit(report["status"] == "failed")


if __name__ == "__main__":
    main()
