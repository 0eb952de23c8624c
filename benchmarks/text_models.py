"""Times pretrained transformers beside onnxruntime and transformers, in turns, on the same CPU cores."""

import argparse
import itertools
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from benchmarks.kernel_times import print_launch_times
from benchmarks.turns import in_turns, milliseconds, seconds
from veles_lite import Device, open_device
from veles_lite.testing import assert_close
from veles_lite.units import Model, load_model

MINILM, MINILM_ONNX, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2", "distilbert/distilgpt2"
_BATCH, _SENTENCES, _NEW_TOKENS = 32, 256, 64
_PROMPT = "The history of the city begins with"


def sentences() -> list[str]:
    """From Python's language reference, which comes with the interpreter, in its order."""
    paragraphs = (" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    found = (sentence for text in paragraphs for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
    return [*dict.fromkeys(text for text in found if re.fullmatch(r"[A-Z].*\.", text))][:_SENTENCES]


def equally_long(tokenizer: Tokenizer, count: int, tokens: int) -> list[str]:
    known = tokenizer.get_vocab()
    words = itertools.cycle(word for word in " ".join(sentences()).split() if word.isalpha() and word in known)
    return [" ".join(itertools.islice(words, tokens - 2)) for _ in range(count)]


def sessions() -> dict[str, onnxruntime.InferenceSession]:
    """Of the file as it is published, and after onnxruntime's own optimizer for transformers."""
    options, published = onnxruntime.SessionOptions(), hf_hub_download(MINILM_ONNX, "onnx/model.onnx")
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        optimize_model(published, "bert").save_model_to_file(fused := str(Path(folder, "fused.onnx")))
        files = {"default": published, "fused": fused}
        return {mode: onnxruntime.InferenceSession(file, options) for mode, file in files.items()}


def embed(session: onnxruntime.InferenceSession, tokenizer: Tokenizer, texts: list[str], sort: bool) -> np.ndarray:
    """What sentence-transformers does around a runtime. Each batch is padded to its longest text."""
    tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order, means = np.argsort([-len(ids) * sort for ids in tokens], kind="stable"), []
    for rows in np.split(order, range(_BATCH, len(order), _BATCH)):
        ids = np.array([*itertools.zip_longest(*(tokens[row] for row in rows), fillvalue=0)]).T.copy()
        mask = (ids > 0).astype(np.int64)
        (states,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        means += [*(mask[:, None].astype(np.float32) @ states)[:, 0]]
    return (means / np.linalg.norm(means, axis=1, keepdims=True))[np.argsort(order)]


def report(work: str, times: dict[str, list[float]], modes: list[str]) -> None:
    best = min(modes, key=lambda mode: statistics.median(times[mode]))
    ratio = statistics.median(times[best]) / statistics.median(times["ours"])
    print(
        f"| {work} | {milliseconds(times['ours'])} | {milliseconds(times[best])} | {best} | {ratio:.2f}× |", flush=True
    )


def show_launches(model: Model, work: Callable[[], object]) -> None:
    work()
    latest, *_ = model.predictor.function.programs
    print_launch_times([("", program) for program in latest.executable.programs([0])], work)


def embeddings(device: Device, turns: int, launches: bool) -> None:
    model, peers, tokenizer = load_model(MINILM, device), sessions(), Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding(), tokenizer.enable_truncation(256)
    lengths = [len(encoding) for encoding in tokenizer.encode_batch(sentences())]
    cases = {
        "1 × 32 tokens": (equally_long(tokenizer, 1, 32), 40),
        "16 × 128 tokens": (equally_long(tokenizer, 16, 128), 2),
        f"{len(lengths)} sentences of {min(lengths)} to {max(lengths)} tokens": (sentences(), 1),
    }
    for work, (texts, repeats) in cases.items():
        ways = {"ours": partial(model.predict, texts)}
        for (mode, session), sort in itertools.product(peers.items(), (False, True)[: 1 + (len(texts) > _BATCH)]):
            ways[mode + ", sorted" * sort] = partial(embed, session, tokenizer, texts, sort)
        for name, way in ways.items():
            assert_close(way(), ways["ours"](), name)
        times = in_turns({name: partial(seconds, way, repeats) for name, way in ways.items()}, turns)
        report(f"MiniLM, {work}", times, [*ways][1:])
        if len(texts) > _BATCH:
            report("The same, if the peer doesn't sort them by length", times, [*peers])
        if launches:
            show_launches(model, ways["ours"])


def generation(device: Device, turns: int, launches: bool) -> None:
    model, peer = load_model(GPT2, device), transformers.AutoModelForCausalLM.from_pretrained(GPT2).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)

    def theirs(cache: str) -> str:
        given = tokenizer(_PROMPT, return_tensors="pt")
        tokens = peer.generate(**given, max_new_tokens=_NEW_TOKENS, do_sample=False, cache_implementation=cache)
        written = tokens[0, given.input_ids.shape[1] :]
        assert len(written) == _NEW_TOKENS
        return tokenizer.decode(written, clean_up_tokenization_spaces=False)

    def per_token(way: Callable[[], str]) -> float:
        start = time.perf_counter()
        way()
        return (time.perf_counter() - start) / _NEW_TOKENS

    ways = {"ours": lambda: "".join(model.generate(_PROMPT, tokens=_NEW_TOKENS))}
    ways |= {f"{cache} cache": partial(theirs, cache) for cache in ("dynamic", "static")}
    assert len({way() for way in ways.values()}) == 1, "All must write the same text."
    times = in_turns({name: partial(per_token, way) for name, way in ways.items()}, turns)
    report(f"distilgpt2, each of {_NEW_TOKENS} tokens", times, [*ways][1:])
    if launches:
        show_launches(model, ways["ours"])


def main() -> None:
    parts = {"embeddings": embeddings, "generation": generation}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--launches", action="store_true", help="also time each launch of our latest program")
    options = parser.parse_args()
    device = open_device(options.device, replay=not options.launches)
    transformers.logging.set_verbosity_error()
    print(f"{device}; onnxruntime {onnxruntime.__version__}; transformers {transformers.__version__}\n")
    print("| Work | veles-lite, ms | Peer, ms | Its best mode | Ratio |\n" + "|---" * 5 + "|")
    for part in options.parts:
        parts[part](device, options.turns, options.launches)


if __name__ == "__main__":
    main()
