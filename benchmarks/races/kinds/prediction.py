"""Predictions of full-sized models, by name and from ONNX files."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.races import peers
from benchmarks.races.model_files import (
    IMAGE_MODELS,
    MINILM,
    available,
    image_net,
    minilm_fused,
    minilm_onnx,
    resnet18_quantized,
)
from benchmarks.races.predictions import IMAGES, TEXTS, drawn_images, drawn_texts, embedding, pytorch
from benchmarks.races.processes import token_feed
from benchmarks.races.race import Draw, Lineup, Target, race, require
from veles_lite.units import load_model

FLOOR = Target(1.05)


@race(FLOOR, texts=TEXTS)
def minilm(draw: Draw, texts: str) -> Lineup:
    inputs, job = drawn_texts(draw, texts)
    embed = embedding(inputs)
    rivals = [runtime(minilm_onnx(), embed, threads=peers.ALL_CORES) for runtime in (peers.onnxruntime, peers.openvino)]
    rivals.append(peers.onnxruntime(minilm_fused, embed, "fused", peers.ALL_CORES))
    return Lineup(f"By name, {job}", partial(load_model(available(MINILM), "cpu").predict, inputs), rivals)


@race(FLOOR, file=["float32", "int8"])
def minilm_onnx_(draw: Draw, file: str) -> Lineup:
    ids = draw.random.integers(1000, 20_000, (draw.near(8), draw.near(64)))
    path, feed = minilm_onnx("model" if file == "float32" else "model_quantized"), token_feed(ids)
    ours, rivals = partial(load_model(path, "cpu").predict, feed), peers.runtimes(path, feed, peers.ALL_CORES)
    # In int8, a last bit decides which way an activation rounds.
    return Lineup(f"{len(ids)} × {ids.shape[1]} tokens", ours, rivals, tolerance=1e-4 if file == "float32" else 0.2)


@race(FLOOR, model=IMAGE_MODELS)
def by_name(draw: Draw, model: str) -> Lineup:
    x, job = drawn_images(draw, "one")
    ours = partial(load_model(available(IMAGE_MODELS[model]), "cpu").predict, x.transpose(0, 2, 3, 1).copy())
    return Lineup(job, ours, peers.runtimes(image_net(model), {"x": x}, peers.ALL_CORES), tolerance=1e-3)


@race(FLOOR, net=["resnet18", "mobilenetv2", "efficientnet"], images=IMAGES)
def onnx(draw: Draw, net: str, images: str) -> Lineup:
    (x, job), file = drawn_images(draw, images), image_net(net)
    rivals = peers.runtimes(file, {"x": x}, peers.ALL_CORES)
    if net == "resnet18":
        rivals.append(pytorch(draw, net, x))
    return Lineup(job, partial(load_model(file, "cpu").predict, x), rivals, tolerance=1e-3)


@race(FLOOR, images=IMAGES)
def quantized_resnet18(draw: Draw, images: str) -> Lineup:
    (x, job), file = drawn_images(draw, images), resnet18_quantized()
    rivals = peers.runtimes(file, {"x": x}, peers.ALL_CORES)
    return Lineup(job, partial(load_model(file, "cpu").predict, x), rivals, tolerance=0.1)


@race(FLOOR, samples=["one", "batch"])
def bilstm_onnx(draw: Draw, samples: str) -> Lineup:
    require("torch", "onnx")
    import torch

    time, features, width = draw.near(100), draw.near(64), draw.near(128, 8)
    x = draw.floats(1 if samples == "one" else draw.near(16), time, features)
    torch.manual_seed(0)
    file = Path("bilstm.onnx")
    net = torch.nn.LSTM(features, width, 2, batch_first=True, bidirectional=True)
    torch.onnx.export(net, (torch.tensor(x),), file, input_names=["x"], dynamo=False)
    model, feed = load_model(file, "cpu"), {"x": x}

    def first_output() -> np.ndarray:
        return next(iter(model.run(feed).values()))

    job = f"{len(x)} of {time}×{features}; two layers of {width}"
    return Lineup(job, first_output, peers.runtimes(file, feed))
