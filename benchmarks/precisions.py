"""bfloat16 and int8 beside float32: their speed in turns, how far their answers agree, and their memory."""

import argparse
import gc
import statistics
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from benchmarks.text_models import MINILM, MINILM_ONNX, embed, equally_long, sentences, show_launches
from benchmarks.turns import in_turns, milliseconds, seconds
from veles_lite import Device, open_device
from veles_lite.benchmark import NETS, step_seconds
from veles_lite.units import Model, load_dataset, load_model

RESNET, PRECISIONS = "timm/resnet18.a1_in1k", ("float32", "bfloat16", "int8")


def report(work: str, contenders: dict[str, Callable[[], float]], turns: int) -> None:
    times = in_turns(contenders, turns)
    for name, own in times.items():
        ratio = statistics.median(times["float32"]) / statistics.median(own)
        print(f"| {work} | {name} | {milliseconds(own)} | {ratio:.2f}× |", flush=True)


def measured(name: str, device: Device, precision: str, x: object) -> Model:
    """It prints what the model holds after one prediction: its weights, their packed copies, and activations."""
    tracemalloc.start()
    model = load_model(name, device, precision=precision)
    model.predict(x)
    gc.collect()
    print(f"{name} in {precision} holds {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB.")
    tracemalloc.stop()
    return model


def steps(device: Device, options: argparse.Namespace) -> None:
    pictures = load_dataset("fashion-mnist").train
    for name in ("gpt", "resnet"):
        trainings = {precision: NETS[name].training(pictures) for precision in PRECISIONS[:2]}
        for precision, training in trainings.items():
            training.precision = precision
            training.initialize(device)
        report(f"A step of `{name}`", {key: partial(step_seconds, t) for key, t in trainings.items()}, options.turns)


def quantized_session() -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        fused, quantized = (str(Path(folder, name)) for name in ("fused.onnx", "int8.onnx"))
        optimize_model(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), "bert").save_model_to_file(fused)
        quantize_dynamic(fused, quantized, per_channel=True, extra_options={"DefaultTensorType": 1})
        return onnxruntime.InferenceSession(quantized, options)


def embeddings(device: Device, options: argparse.Namespace) -> None:
    load_model(MINILM, device).predict("Imports and caches are no part of a model.")
    models = {precision: measured(MINILM, device, precision, "A text.") for precision in PRECISIONS}
    tokenizer = Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding(), tokenizer.enable_truncation(256)
    ways = {precision: model.predict for precision, model in models.items()}
    ways["onnxruntime's int8"] = partial(embed, quantized_session(), tokenizer, sort=True)
    exact = ways["float32"](sentences())
    for name, way in [*ways.items()][1:]:
        cosines = (way(sentences()) * exact).sum(axis=1)
        print(f"{name}: cosines to float32 average {cosines.mean():.4f}, and the least is {cosines.min():.4f}.")
    for count, tokens, repeats in ((1, 32, 30), (16, 128, 1)):
        texts = equally_long(tokenizer, count, tokens)
        timed = {name: partial(seconds, partial(way, texts), repeats) for name, way in ways.items()}
        report(f"MiniLM, {count} × {tokens} tokens", timed, options.turns)
        if options.launches:
            show_launches(models["int8"], partial(ways["int8"], texts))


def pictures(device: Device, options: argparse.Namespace) -> None:
    x = np.random.default_rng(0).integers(256, size=(8, 224, 224, 3), dtype=np.uint8)
    load_model(RESNET, device).predict(x[:1])
    models = {precision: measured(RESNET, device, precision, x[:1]) for precision in PRECISIONS}
    if options.pictures:
        exact, *others = (model.predict(options.pictures).argmax(axis=1) for model in models.values())
        for precision, classes in zip(PRECISIONS[1:], others, strict=True):
            print(f"{precision}: the same top class on {np.mean(classes == exact):.1%} of {len(exact)} pictures.")
    for batch, repeats in ((1, 8), (8, 1)):
        timed = {name: partial(seconds, partial(model.predict, x[:batch]), repeats) for name, model in models.items()}
        report(f"ResNet-18, batch {batch}", timed, options.turns)
        if options.launches:
            show_launches(models["int8"], partial(models["int8"].predict, x[:batch]))


def main() -> None:
    parts = {"steps": steps, "embeddings": embeddings, "pictures": pictures}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--pictures", type=Path, help="a folder of real ones, to compare the top classes on")
    parser.add_argument("--launches", action="store_true", help="also time each launch in int8")
    options = parser.parse_args()
    device = open_device("cpu", replay=not options.launches)
    print(f"{device}, with dot products for {', '.join(sorted(device.target.dot_types)) or 'nothing but float32'}\n")
    print("| Work | In | ms | Beside float32 |\n" + "|---" * 4 + "|")
    for part in options.parts:
        parts[part](device, options)


if __name__ == "__main__":
    main()
