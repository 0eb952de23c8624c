"""bfloat16 and int8, against the peers' own lower precisions, and beside our float32."""

from functools import partial
from pathlib import Path

from benchmarks.races import peers, steps
from benchmarks.races.model_files import MINILM, available, image_net, minilm_onnx, minilm_quantized, resnet18_quantized
from benchmarks.races.predictions import IMAGES, drawn_images, drawn_texts, embedding
from benchmarks.races.race import Draw, Lineup, Peer, Way, race
from benchmarks.races.training_nets import drawn
from veles_lite.units import load_model

PRECISIONS = "bfloat16", "int8"


def _lineup(job: str, source: str | Path, inputs: object, precision: str, rival: Peer, tolerance: float) -> Lineup:
    ours, exact = (partial(load_model(source, "cpu", precision=one).predict, inputs) for one in (precision, "float32"))
    return Lineup(job, ours, [rival], tolerance=tolerance, beside=[Way(exact, "float32")])


@race(precision=PRECISIONS, texts=["one", "batch"])
def minilm(draw: Draw, precision: str, texts: str) -> Lineup:
    inputs, job = drawn_texts(draw, texts)
    if precision == "int8":
        rival = peers.onnxruntime(minilm_quantized, embedding(inputs), "int8", peers.ALL_CORES)
    else:
        rival = peers.openvino(minilm_onnx(), embedding(inputs), "bfloat16", peers.ALL_CORES, precision="bf16")
    tolerance = 0.25 if precision == "int8" else 0.02  # onnxruntime's int8 strays by about 0.1
    return _lineup(f"By name, {job}", available(MINILM), inputs, precision, rival, tolerance)


@race(precision=PRECISIONS, images=IMAGES)
def resnet18_onnx(draw: Draw, precision: str, images: str) -> Lineup:
    (x, job), file = drawn_images(draw, images), image_net("resnet18")
    feed = {"x": x}
    if precision == "int8":
        rival = peers.onnxruntime(resnet18_quantized, lambda run: run(feed), "int8, calibrated", peers.ALL_CORES)
    else:
        rival = peers.openvino(file, lambda run: run(feed), "bfloat16", peers.ALL_CORES, feed, "bf16")
    return _lineup(job, file, x, precision, rival, 0.1 if precision == "int8" else 0.02)


@race(net=["gpt", "resnet"])
def bfloat16_step(draw: Draw, net: str) -> Lineup:
    spec, job = drawn(draw, net)
    ours, exact = steps.initialized(spec, precision="bfloat16"), steps.initialized(spec)
    rival = steps.pytorch(draw, exact, autocast=True)
    return Lineup(job, steps.ours(ours), [rival], tolerance=2e-2, beside=[steps.ours(exact, "float32")])
