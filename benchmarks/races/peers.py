"""The peers that many races share, each in its modes and numbers of threads."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races.race import Peer, Way, Work, peer

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS, ALL_CORES = sorted({1, CORES}), [CORES]
Feed = Mapping[str, np.ndarray]
Use = Callable[[Callable[[Feed], np.ndarray]], Any]
"""Does the job with a function that runs an ONNX file, and gives its first output."""

sys.modules["openvino_telemetry"] = None  # importing OpenVINO would report to its makers


def mode_of(threads: int, mode: str = "") -> str:
    return ", ".join(filter(None, [mode, "1 thread" if threads == 1 else f"{threads} threads"]))


def session_of(file: Path, threads: int) -> Callable[[Feed], np.ndarray]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    first = [session.get_outputs()[0].name]
    return lambda feed: session.run(first, feed)[0]


@peer("onnxruntime", "onnxruntime")
def onnxruntime(
    file: Path | Callable[[], Path], use: Use, mode: str = "", threads: list[int] = THREADS
) -> Iterator[Way]:
    """A file that onnxruntime's own tools make is given as the function that makes it."""
    for count in threads:
        yield Way(partial(use, session_of(file() if callable(file) else file, count)), mode_of(count, mode))


@peer("OpenVINO", "openvino")
def openvino(
    file: Path, use: Use, mode: str = "", threads: list[int] = THREADS, like: Feed | None = None, precision: str = "f32"
) -> Iterator[Way]:
    """With `like`, it compiles for the shapes of those inputs."""
    import openvino

    def first_output(request: Any, feed: Feed) -> np.ndarray:
        return request.infer(feed, share_inputs=True)[0]

    core = openvino.Core()
    model = core.read_model(file)
    if like:
        model.reshape({name: list(values.shape) for name, values in like.items()})
    for count in threads:
        # It would take bfloat16 where the processor has it, and pin the thread that the other contenders run on.
        settings = dict(INFERENCE_PRECISION_HINT=precision, INFERENCE_NUM_THREADS=count, ENABLE_CPU_PINNING=False)
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        yield Way(partial(use, partial(first_output, request)), mode_of(count, mode))


def runtimes(file: Path, feed: Feed, threads: list[int] = THREADS) -> list[Peer]:
    """The peers that run an ONNX file, on one set of inputs."""
    return [
        onnxruntime(file, lambda run: run(feed), threads=threads),
        openvino(file, lambda run: run(feed), threads=threads, like=feed),
    ]


def on_torch_threads(
    work: Work, mode: str = "", threads: list[int] = THREADS, answer: Work | None = None
) -> Iterator[Way]:
    import torch

    for count in threads:
        yield Way(work, mode_of(count, mode), answer, partial(torch.set_num_threads, count))


@peer("PyTorch", "torch")
def pytorch(function: Callable[..., Any], *arrays: np.ndarray, compiled: bool = False) -> Iterator[Way]:
    """`function` takes the torch module and tensors. The work goes from numpy to numpy."""
    import torch

    def work(call: Callable[..., Any]) -> np.ndarray:
        return call(*map(torch.from_numpy, arrays)).contiguous().numpy()

    torch.set_grad_enabled(False)
    yield from on_torch_threads(partial(work, partial(function, torch)), "eager")
    if compiled:
        call = torch.compile(lambda *tensors: function(torch, *tensors), dynamic=False)
        yield from on_torch_threads(partial(work, call), "compiled", ALL_CORES)


def import_jax() -> Any:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)  # every race waits for the result, and this is faster
    return jax


@peer("JAX", "jax")
def jax(function: Callable[..., Any], *arrays: np.ndarray) -> Iterator[Way]:
    """`function` takes the jax module and arrays. The work goes from numpy to numpy."""
    module = import_jax()
    compiled = module.jit(partial(function, module))
    yield Way(lambda: np.asarray(compiled(*arrays)), "jit")
