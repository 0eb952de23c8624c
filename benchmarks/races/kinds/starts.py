"""Whole processes, from their launch to their end after a first result."""

from pathlib import Path

import numpy as np

from benchmarks.races.model_files import IMAGE_MODELS, MINILM, available, image_net, minilm_onnx, text_of
from benchmarks.races.processes import (
    CACHES,
    CHANNELS_LAST,
    embedding_texts,
    onnxruntime_process,
    openvino_model,
    our_model,
    pickled,
    python,
    script,
    token_feed,
)
from benchmarks.races.race import Draw, Lineup, Peer, Target, race
from benchmarks.races.small_nets import SmallNet

_PRINT = "print(predict(inputs).ravel()[:1000].tolist())"
_WARM, _COLD = Target(1 / 1.3, "onnxruntime"), Target(1 / 5, "onnxruntime")


def started(draw: Draw, job: str, code: list[str], rivals: list[Peer], cache: str, target: Target) -> Lineup:
    if cache == "cold" and (older := draw.options.older):
        rivals, target = [Peer("the older checkout", "", lambda: [python(code, older, cache)])], Target(2)
    return Lineup(job, python(code, draw.options.checkout, cache), rivals, tolerance=1e-3, target=target)


def first_prediction(
    draw: Draw, job: str, source: object, inputs: object, file: Path, cache: str, adapter: str = ""
) -> Lineup:
    """The peers run `file`, and then the code `adapter` makes their `predict` take our inputs."""
    reading = pickled(inputs)
    rivals = [
        onnxruntime_process(file, [adapter, reading, _PRINT]),
        Peer("OpenVINO", "openvino", lambda: [python(script(openvino_model(file), adapter, reading, _PRINT))]),
    ]
    code = script(our_model(source), reading, _PRINT)
    return started(draw, job, code, rivals, cache, _WARM if cache == "warm" else _COLD)


@race(cache=CACHES)
def minilm(draw: Draw, cache: str) -> Lineup:
    texts = [text_of(draw.random, tokens := draw.between(8, 40))]
    job = f"By name, {tokens} tokens"
    return first_prediction(draw, job, available(MINILM), texts, minilm_onnx(), cache, embedding_texts())


@race(cache=CACHES)
def minilm_onnx_(draw: Draw, cache: str) -> Lineup:
    ids = draw.random.integers(1000, 20_000, (1, draw.between(8, 40)))
    return first_prediction(draw, f"{ids.size} tokens", minilm_onnx(), token_feed(ids), minilm_onnx(), cache)


@race(cache=CACHES)
def resnet50(draw: Draw, cache: str) -> Lineup:
    image = draw.random.random((1, 224, 224, 3), np.float32)
    name = available(IMAGE_MODELS["resnet50"])
    return first_prediction(draw, "By name, one image", name, image, image_net("resnet50"), cache, CHANNELS_LAST)


@race(cache=CACHES)
def mobilenetv2_onnx(draw: Draw, cache: str) -> Lineup:
    file = image_net("mobilenetv2")
    return first_prediction(draw, "One image", file, draw.random.random((1, 3, 224, 224), np.float32), file, cache)


_OUR_TRAINING = """
    from veles_lite.units import Adam, Conv, Dataset, FullyConnected, MaxPooling, Relu, SoftmaxCrossEntropy, Training
    x, y, weights, _ = inputs
    first, second, hidden, last = (len(bias) for _, bias in weights)
    layers = [Conv(first, 3, padding=1), Relu(), MaxPooling(2), Conv(second, 3, padding=1), Relu(), MaxPooling(2)]
    layers += [FullyConnected(hidden), Relu(), FullyConnected(last)]
    data = Dataset((x, y), (x[:32], y[:32]))
    training = Training(data, layers, SoftmaxCrossEntropy(), Adam(1e-3), epochs=1, shuffle=False)
    training.initialize("auto")
    for place, (matrix, bias) in zip((0, 3, 6, 8), weights):
        layers[place].weights.write(matrix)
        layers[place].bias.write(bias)
    training.run()
    print(training.decision.history[-1]["validation_loss"])
"""
_TORCH_TRAINING = """
    import torch
    from torch.nn import functional as f
    x, y = torch.tensor(inputs[0]).permute(0, 3, 1, 2), torch.tensor(inputs[1]).long()
    w = [torch.tensor(values, requires_grad=True) for pair in inputs[3] for values in pair]
    optimizer = torch.optim.Adam(w, 1e-3, fused=True)

    def loss(x, y):
        for place in 0, 2:
            x = f.max_pool2d(f.conv2d(x, w[place], w[place + 1], padding=1), 2).relu()
        return f.cross_entropy(f.linear(f.linear(x.flatten(1), w[4], w[5]).relu(), w[6], w[7]), y)

    for batch in zip(x.split(32), y.split(32)):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    print(loss(x[:32], y[:32]).item())
"""


@race(cache=CACHES)
def training(draw: Draw, cache: str) -> Lineup:
    net, count = SmallNet(draw, "cnn"), draw.near(400)
    reading = pickled((net.samples(count), np.arange(count) % net.classes, net.weights, net.torch_weights()))
    rival = Peer("PyTorch", "torch", lambda: [python(script(reading, _TORCH_TRAINING))])
    return started(draw, f"An epoch on {count} of {net}", script(reading, _OUR_TRAINING), [rival], cache, Target())


def _imports(draw: Draw, job: str, arguments: list[str]) -> Lineup:
    rival = Peer("onnxruntime", "onnxruntime", lambda: [python(script("import onnxruntime"), read=lambda _: None)])
    return Lineup(job, python(arguments, draw.options.checkout, read=lambda _: None), [rival])


@race(Target(seconds=0.2))
def import_(draw: Draw) -> Lineup:
    return _imports(draw, "`import veles_lite`", script("import veles_lite"))


@race(Target(seconds=0.2))
def help_(draw: Draw) -> Lineup:
    return _imports(draw, "`veles-lite --help`, beside the peer's import", ["-m", "veles_lite", "--help"])
