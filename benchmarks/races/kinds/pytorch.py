"""PyTorch's own models in the user's own loop, where only the backend of `torch.compile` differs."""

from __future__ import annotations

import copy
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.races import peers
from benchmarks.races.processes import python, script
from benchmarks.races.race import Draw, Lineup, Peer, Target, Timed, Way, race, require

if TYPE_CHECKING:
    from benchmarks.races.torch_models import Job

TARGETS = {"mlp": 1, "lstm": 1, "cnn": 2, "unet": 2, "resnet18": 2, "mobilenetv2": 2}
TARGETS |= {"vit": 1.3, "bert": 1.3, "llama": 1.3}
Use = Callable[["Job", Callable[..., Any]], Way]
"""Gives the way to do a job with this in the place of its module."""


def _training(job: Job, forward: Callable[..., Any]) -> Way:
    import torch

    from benchmarks.races.torch_models import loss_of, stepper

    dropouts = [part for part in job.module.modules() if isinstance(part, torch.nn.Dropout) and part.p]
    step = stepper(job.module, forward, job.x, job.y)

    def answer() -> list[float]:
        """The first loss and its gradient's norm. Adam would blow up the rounding in gradients that should be zero."""
        job.module.train(not dropouts)  # each backend draws its own masks
        loss = loss_of(forward(job.x), job.y)
        loss.backward()
        size = torch.nn.utils.get_total_norm([weights.grad for weights in job.module.parameters()])
        job.module.train()
        step()
        return [loss.item(), size.log().item()]

    return Way(step, answer=answer)


def _predicting(job: Job, forward: Callable[..., Any]) -> Way:
    import torch

    job.module.eval()
    return Way(torch.inference_mode()(lambda: forward(job.x).numpy()))


def _way(job: Job, use: Use, backend: str | None, layout: str = "", threads: int = peers.CORES) -> Way:
    import torch

    job = replace(job, module=copy.deepcopy(job.module))
    if layout:
        job = replace(job, x=job.x.contiguous(memory_format=torch.channels_last))
        job.module.to(memory_format=torch.channels_last)
    # With `fullgraph`, it raises where it would otherwise time PyTorch in our name.
    settings = {"options": {"device": "cpu"}, "fullgraph": True} if backend == "veles" else {}
    forward = torch.compile(job.module, backend=backend, **settings) if backend else job.module
    mode = "" if backend == "veles" else peers.mode_of(threads, layout)
    return replace(use(job, forward), mode=mode, before=lambda: torch.set_num_threads(threads))


def _lineup(draw: Draw, net: str, use: Use) -> Lineup:
    require("torch", "transformers")
    from benchmarks.races.torch_models import drawn

    job = drawn(draw, net)
    layouts = ["", "channels_last"] if job.x.ndim == 4 else [""]

    def eager() -> Iterator[Way]:
        threads = peers.THREADS if TARGETS[net] == 1 else peers.ALL_CORES
        return (_way(job, use, None, layout, count) for layout in layouts for count in threads)

    def inductor() -> Iterator[Way]:
        yield _way(job, use, "inductor", layouts[-1])

    rivals = [Peer("PyTorch", "torch", eager)]
    if net != "lstm":  # Inductor leaves it all to PyTorch, and Dynamo then skips that `forward` for our backend too
        rivals.append(Peer("Inductor", "torch", inductor))
    return Lineup(job.text, _way(job, use, "veles"), rivals, tolerance=5e-3, target=Target(TARGETS[net]))


@race(net=TARGETS)
def step(draw: Draw, net: str) -> Lineup:
    return _lineup(draw, net, _training)


@race(net=TARGETS)
def predict(draw: Draw, net: str) -> Lineup:
    return _lineup(draw, net, _predicting)


_FIRST_STEP = """
    import sys, time, torch
    sys.path.append({root!r})
    from benchmarks.races.race import Draw, Options
    from benchmarks.races.torch_models import drawn, stepper
    job = drawn(Draw(Options({seed}), ""), {net!r})
    start = time.perf_counter()
    loss = stepper(job.module, torch.compile(job.module, backend={backend!r}), job.x, job.y)()
    print([loss, time.perf_counter() - start])
"""


@race(Target(3), long=["resnet18", "llama"], net=["cnn", "resnet18", "llama"])
def first_step(draw: Draw, net: str) -> Lineup:
    require("torch", "transformers")
    from benchmarks.races.torch_models import drawn

    def cold(backend: str) -> Timed:
        code = _FIRST_STEP.format(root=str(Path(__file__).parents[3]), seed=draw.options.seed, net=net, backend=backend)
        with tempfile.TemporaryDirectory(dir=".") as empty:
            folder = os.path.abspath(empty)  # Inductor keeps its compiled headers among the temporary files
            setup = f"import os; os.environ.update(TMPDIR={folder!r}, TORCHINDUCTOR_CACHE_DIR={folder!r})"
            return Timed(*python(script(setup, code), draw.options.checkout, "cold")().answer)

    job = f"From `torch.compile` to the end of a step, with empty caches: {drawn(draw, net).text}"
    return Lineup(job, lambda: cold("veles"), [Peer("Inductor", "torch", lambda: [lambda: cold("inductor")])])
