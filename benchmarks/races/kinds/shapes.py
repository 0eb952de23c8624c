"""Batch sizes and lengths that a model hasn't seen yet."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.races import peers
from benchmarks.races.model_files import MINILM, available, image_net, minilm_fused, minilm_onnx, text_of
from benchmarks.races.processes import (
    CACHES,
    CHANNELS_LAST,
    embedding_texts,
    onnxruntime_process,
    our_model,
    pickled,
    python,
    script,
    token_feed,
)
from benchmarks.races.race import Draw, Lineup, Target, Timed, race
from benchmarks.races.small_nets import SmallNet, channels_first
from veles_lite.units import load_model

_NO_STALL = Target(seconds=0.02)
_FIRST_CALLS = """
    import json, sys, time
    started = []
    sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.posix_spawn") and started.append(event))

    def seconds(x):
        start = time.perf_counter()
        predict(x)
        return time.perf_counter() - start

    time.sleep(0.2)  # the threads of numpy's BLAS spin after its import
    for _ in range(3):
        predict(inputs[0])
    started.clear()
    longest = max(map(seconds, inputs[1:]))
    answer = [value for x in inputs for value in predict(x).ravel()[-100:].tolist()]
    print(json.dumps([answer, longest, bool(started)]))
"""


def first_calls(code: list[str], checkout: Path | None = None, cache: str = "warm") -> Callable[[], Timed]:
    """Work whose time is that of the slowest first call on a new shape, in a new process."""
    process = python(code, checkout, cache)

    def work() -> Timed:
        answer, seconds, compiled = process().answer
        return Timed(answer, seconds, "a compiler ran" if compiled else "")

    return work


def new_shapes(
    draw: Draw, job: str, ours: str, inputs: list[object], file: Path, cache: str, adapter: str = ""
) -> Lineup:
    """The code `ours` defines `predict`, and `adapter` makes the peer's take our inputs. The first isn't timed."""
    reading = pickled(inputs)
    rival = onnxruntime_process(file, [adapter, reading, _FIRST_CALLS], first_calls)
    work = first_calls(script(ours, reading, _FIRST_CALLS), draw.options.checkout, cache)
    return Lineup(job, work, [rival], tolerance=1e-3)


def _sizes(draw: Draw, *ranges: tuple[int, int]) -> tuple[list[int], str]:
    """One from each range, in a drawn order."""
    sizes = draw.random.permutation([draw.between(*bounds) for bounds in ranges]).tolist()
    return sizes, f"{sizes[0]}, then {' and '.join(map(str, sizes[1:]))}"


def _batches_and_lengths(draw: Draw, new: str) -> tuple[list[tuple[int, int]], str]:
    if new == "length":
        lengths, text = _sizes(draw, (5, 16), (17, 48), (65, 128))
        return [(1, length) for length in lengths], f"Tokens: {text}"
    (batches, text), length = _sizes(draw, (1, 2), (3, 5), (6, 12)), draw.between(6, 12)
    return [(batch, length) for batch in batches], f"Texts of {length} tokens: {text}"


@race(_NO_STALL, new=["batch", "length"], cache=CACHES)
def minilm(draw: Draw, new: str, cache: str) -> Lineup:
    shapes, job = _batches_and_lengths(draw, new)
    inputs = [[text_of(draw.random, length) for _ in range(batch)] for batch, length in shapes]
    return new_shapes(draw, job, our_model(available(MINILM)), inputs, minilm_onnx(), cache, embedding_texts())


@race(_NO_STALL, new=["batch", "length"], cache=CACHES)
def minilm_onnx_(draw: Draw, new: str, cache: str) -> Lineup:
    shapes, job = _batches_and_lengths(draw, new)
    inputs = [token_feed(draw.random.integers(1000, 20_000, shape)) for shape in shapes]
    return new_shapes(draw, job, our_model(minilm_onnx()), inputs, minilm_onnx(), cache)


@race(_NO_STALL, cache=CACHES)
def mobilenetv2_onnx(draw: Draw, cache: str) -> Lineup:
    (batches, text), file = _sizes(draw, (1, 1), (2, 4)), image_net("mobilenetv2")
    inputs = [draw.random.random((batch, 3, 224, 224), np.float32) for batch in batches]
    return new_shapes(draw, f"Images: {text}", our_model(file), inputs, file, cache)


_JIT = """
    import numpy as np
    from veles_lite import jit, ops
    from veles_lite.units import load_model
    network = load_model("small.safetensors").network()
    function = jit(lambda x: ops.softmax(network(x)))
    predict = lambda x: np.asarray(function(x))
"""


@race(_NO_STALL, interface=["predict", "onnx-predict", "jit"], cache=CACHES)
def cnn(draw: Draw, interface: str, cache: str) -> Lineup:
    net, (batches, text) = SmallNet(draw, "cnn"), _sizes(draw, (1, 4), (5, 16), (17, 100))
    inputs, snapshot, file = [net.samples(batch) for batch in batches], net.snapshot(), net.onnx_file()
    job = f"Samples of {net}: {text}"
    if interface == "onnx-predict":
        return new_shapes(draw, job, our_model(file), [*map(channels_first, inputs)], file, cache)
    ours = _JIT if interface == "jit" else our_model(snapshot)
    return new_shapes(draw, job, ours, inputs, file, cache, CHANNELS_LAST)


@race(Target(1, "onnxruntime"), interface=["predict", "run"])
def any_lengths(draw: Draw, interface: str) -> Lineup:
    lengths = draw.random.choice(range(4, 48), 20, replace=False)
    feeds = [token_feed(draw.random.integers(1000, 20_000, (1, length))) for length in lengths]
    model = load_model(minilm_onnx(), "cpu")
    predict = model.predict if interface == "predict" else lambda feed: model.run(feed)["last_hidden_state"]

    def each(run: Callable[[peers.Feed], np.ndarray]) -> np.ndarray:
        return np.concatenate([run(feed)[0] for feed in feeds])

    rivals = [peers.onnxruntime(minilm_onnx(), each), peers.openvino(minilm_onnx(), each, threads=peers.ALL_CORES)]
    rivals.append(peers.onnxruntime(minilm_fused, each, "fused", peers.ALL_CORES))
    job = f"MiniLM's ONNX file, each of {len(feeds)} queries of {min(lengths)} to {max(lengths)} tokens"
    return Lineup(job, lambda: each(predict), rivals, per=len(feeds))
