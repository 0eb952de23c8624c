"""The steps of gpu_check.py. Each runs in a process of its own, and writes its result as JSON."""

import argparse
import dataclasses
import json
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from large_conv import SHAPE, large_conv
from turns import in_turns

from veles_lite import Device, DeviceError, open_device
from veles_lite.benchmark import NETS, step_seconds
from veles_lite.parity.cases import CASES
from veles_lite.testing import assert_close
from veles_lite.units import load_dataset

Report = dict[str, object]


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


def with_tf32(allowed: bool, measure: Callable[[], float]) -> float:
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
    return measure()


def compare(ours: dict[str, Callable[[], float]], peers: dict[str, Callable[[], float]], rehearsal: bool) -> Report:
    """Median milliseconds, and how many times as fast we are as PyTorch's best mode, with TF32 off and on."""
    import torch

    torch.backends.cudnn.benchmark = True
    settings = {"float32": False, "tf32": True}
    theirs = {f"torch {m} {s}": partial(with_tf32, settings[s], peer) for m, peer in peers.items() for s in settings}
    times = in_turns(ours | theirs, turns=1 if rehearsal else 7, pause=0)
    medians = {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}
    best = {s: min(medians[f"torch {mode} {s}"] for mode in peers) for s in settings}
    return {
        "status": "ok",
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
        "median_ms": medians,
        "range_ms": {name: [1e3 * min(seconds), 1e3 * max(seconds)] for name, seconds in times.items()},
        "speed_ratio": {setting: best[setting] / medians["veles-lite"] for setting in settings},
    }


def net(name: str, rehearsal: bool) -> Report:
    from peer import Peer

    spec = dataclasses.replace(NETS[name], batch_size=1) if rehearsal else NETS[name]
    devices = {"veles-lite": open_device("cuda"), "veles-lite without replay": open_device("cuda", replay=False)}
    trainings = {label: spec.training(load_dataset("digits").train, 1 if rehearsal else 200) for label in devices}
    for label, training in trainings.items():
        training.initialize(devices[label])
    training = trainings["veles-lite"]
    peers = {mode: Peer(training, mode, "cpu" if rehearsal else "cuda") for mode in ("default", "channels_last")}
    for peer in peers.values():
        with_tf32(False, partial(peer.check_same_loss, training))
    ours = {label: partial(step_seconds, training) for label, training in trainings.items()}
    return compare(ours, {mode: peer.step_seconds for mode, peer in peers.items()}, rehearsal)


def convolution(rehearsal: bool) -> Report:
    import torch
    from torch_twin import Twin, from_torch, to_torch

    device: Device = open_device("cuda")
    flow, place, repeats = (large_conv((2, 4, 4, 8)), "cpu", 3) if rehearsal else (large_conv(SHAPE), "cuda", 20)
    flow.initialize(device)
    flow.run()
    conv, backward = flow["conv"], flow["conv_backward"]

    def timed(step: Callable[[], object], synchronize: Callable[[], None]) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        return (time.perf_counter() - start) / repeats

    peers = {}
    for mode, layout in {"default": torch.contiguous_format, "channels_last": torch.channels_last}.items():
        twin = Twin([conv], mode == "channels_last").to(place)
        x, dy = (
            to_torch(a.read()).to(place).contiguous(memory_format=layout) for a in (conv.input, conv.output.gradient)
        )
        x.requires_grad_()

        def step(twin: Twin = twin, x: torch.Tensor = x, dy: torch.Tensor = dy) -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(twin(x), [x, *twin.parameters()], dy)

        # cuDNN may go through Winograd.
        assert_close(conv.input.gradient.read(), from_torch(with_tf32(False, step)[0]), "the input's gradient", 1e-3)
        peers[mode] = partial(timed, step, (lambda: None) if rehearsal else torch.cuda.synchronize)
    ours = partial(timed, lambda: (conv.run(), backward.run()), device.synchronize)
    return compare({"veles-lite": ours}, peers, rehearsal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["cuda", "opencl", "sanitized", *NETS, "large-conv"])
    parser.add_argument("result", type=Path)
    parser.add_argument("--rehearsal", action="store_true")
    options = parser.parse_args()
    if options.step in NETS:
        report = net(options.step, options.rehearsal)
    elif options.step == "large-conv":
        report = convolution(options.rehearsal)
    else:
        spec = "opencl:gpu" if options.step == "opencl" else "cuda"
        report = selftest(spec, part=options.step == "sanitized" or options.rehearsal)
    options.result.write_text(json.dumps(report))
    sys.exit(report["status"] == "failed")


if __name__ == "__main__":
    main()
