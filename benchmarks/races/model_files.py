"""Published models, and the peers' files of them, which are kept in the user's cache folder between runs."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace
from typing import Any

import numpy as np
import platformdirs

from benchmarks.races.race import UnavailableError, require

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
IMAGE_MODELS = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


def kept(name: str, write: Callable[[Path], object]) -> Path:
    """The file or folder of this name, which is written if it isn't there. Other contents need another name."""
    path = platformdirs.user_cache_path("veles-lite-races", ensure_exists=True) / name
    if not path.exists():
        write(unfinished := path.with_name(f"{os.getpid()}-{name}"))
        unfinished.replace(path)
    return path


def from_the_hub(name: str, file: str) -> Path:
    require("huggingface_hub")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, file)
    try:
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, file))
    except OSError as error:
        raise UnavailableError(f"{file} of {name} couldn't be downloaded ({type(error).__name__}).") from error


def available(name: str) -> str:
    """The name of a pretrained model, once its weights are downloaded."""
    from_the_hub(name, "model.safetensors")
    return name


def minilm_onnx(variant: str = "model") -> Path:
    return from_the_hub("Xenova/all-MiniLM-L6-v2", f"onnx/{variant}.onnx")


def minilm_fused() -> Path:
    """After onnxruntime's own optimizer for transformers."""

    def write(path: Path) -> None:
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(str(minilm_onnx()), "bert").save_model_to_file(str(path))

    return kept("minilm-fused.onnx", write)


def minilm_quantized() -> Path:
    def write(path: Path) -> None:
        from onnxruntime.quantization import quantize_dynamic

        quantize_dynamic(minilm_fused(), path, per_channel=True, extra_options={"DefaultTensorType": 1})

    return kept("minilm-int8.onnx", write)


def minilm_tokenizer() -> Any:
    require("tokenizers")
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(from_the_hub(MINILM, "tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    return tokenizer


@cache
def sentences() -> list[str]:
    """From Python's language reference, which comes with the interpreter."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = (sentence for text in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
    return [*dict.fromkeys(text for text in found if re.fullmatch(r"[A-Z].{,400}\.", text))]


@cache
def words() -> list[str]:
    """Each is one of MiniLM's tokens."""
    known = minilm_tokenizer().get_vocab()
    return sorted({word for word in " ".join(sentences()).split() if word.isalpha() and word in known})


def text_of(random: Any, tokens: int) -> str:
    return " ".join(random.choice(words(), tokens - 2))


def resnet18_quantized() -> Path:
    """By onnxruntime's static quantization, calibrated on noise like the races' own."""

    def write(path: Path) -> None:
        from onnxruntime.quantization import QuantType, quantize_static

        feeds = ({"x": x} for x in np.random.default_rng(0).random((8, 1, 3, 224, 224), np.float32))
        reader = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantize_static(image_net("resnet18"), path, reader, per_channel=True, activation_type=QuantType.QUInt8)

    return kept("resnet18-int8.onnx", write)


def image_net(name: str) -> Path:
    """The ONNX file of a net in torch_nets.py, for any number of images of 3×224×224."""

    def write(path: Path) -> None:
        require("torch", "onnx", *(["transformers"] if name in IMAGE_MODELS else []))
        import torch

        from benchmarks.races import torch_nets

        net, x = torch_nets.image_net(name), torch.zeros(1, 3, 224, 224)
        torch.onnx.export(net, (x,), path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=False)

    return kept(f"{name}.onnx", write)
