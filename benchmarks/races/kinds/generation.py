"""distilgpt2 writes greedily, from a text to a text."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.races import peers
from benchmarks.races.model_files import GPT2, available, from_the_hub, kept
from benchmarks.races.race import Draw, Lineup, Way, peer, race, require
from veles_lite.units import load_model

PRECISIONS = "float32", "int8"
# Prompts repeat it, so that each next token is far likelier than any other, and no rounding picks it.
_PHRASE = "the quick brown fox jumps over a lazy dog while"


def _tokenizer() -> Any:
    require("tokenizers")
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(from_the_hub(GPT2, "tokenizer.json")))


@peer("CTranslate2", "ctranslate2 transformers torch")
def ctranslate2(prompt: str, tokens: int, precision: str) -> Iterator[Way]:
    import ctranslate2

    def convert(path: Path) -> None:
        ctranslate2.converters.TransformersConverter(GPT2).convert(str(path))

    folder, tokenizer = kept("distilgpt2-ctranslate2", convert), _tokenizer()
    generator = ctranslate2.Generator(str(folder), compute_type=precision, intra_threads=peers.CORES)

    def write() -> str:
        given = [tokenizer.encode(prompt).tokens]
        (result,) = generator.generate_batch(given, max_length=tokens, include_prompt_in_result=False)
        return tokenizer.decode(result.sequences_ids[0])

    yield Way(write, peers.mode_of(peers.CORES, precision))


@peer("transformers", "transformers torch")
def transformers(prompt: str, tokens: int) -> Iterator[Way]:
    import torch
    from transformers import GPT2LMHeadModel

    model, tokenizer = GPT2LMHeadModel.from_pretrained(GPT2).eval(), _tokenizer()

    def write(cache: str) -> str:
        given = torch.tensor([tokenizer.encode(prompt).ids])
        whole = model.generate(given, max_new_tokens=tokens, do_sample=False, cache_implementation=cache)
        return tokenizer.decode(whole[0, given.shape[1] :].tolist())

    for cache in "dynamic", "static":
        yield from peers.on_torch_threads(partial(write, cache), f"{cache} cache", peers.ALL_CORES)


def _lineup(length: int, tokens: int, precision: str) -> Lineup:
    prompt = " ".join(islice(cycle(_PHRASE.split()), length))
    model, rivals = load_model(available(GPT2), "cpu", precision=precision), [ctranslate2(prompt, tokens, precision)]
    if precision == "float32":
        rivals.append(transformers(prompt, tokens))
    job = f"{f'Each of {tokens} tokens' if tokens > 1 else 'One token'} after {length}"
    return Lineup(job, lambda: "".join(model.generate(prompt, tokens=tokens)), rivals, per=tokens)


@race(precision=PRECISIONS)
def tokens(draw: Draw, precision: str) -> Lineup:
    return _lineup(draw.near(32), draw.near(32), precision)


@race(precision=PRECISIONS)
def prompt(draw: Draw, precision: str) -> Lineup:
    return _lineup(draw.near(240), 1, precision)
