"""MiniLM and the image nets as jobs, for the races of prediction and of precisions."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.races import peers
from benchmarks.races.model_files import minilm_tokenizer, sentences, text_of
from benchmarks.races.processes import token_feed
from benchmarks.races.race import Draw, Way, peer

TEXTS = "one", "batch", "sentences"
IMAGES = "one", "batch"
_BATCH = 16


def drawn_texts(draw: Draw, texts: str) -> tuple[list[str], str]:
    if texts == "sentences":
        chosen = draw.random.choice(sentences(), draw.near(64), replace=False).tolist()
        lengths = [*map(len, minilm_tokenizer().encode_batch(chosen))]
        return chosen, f"{len(chosen)} sentences of {min(lengths)} to {max(lengths)} tokens"
    count, tokens = (1, draw.near(32)) if texts == "one" else (draw.near(12), draw.near(128))
    return [text_of(draw.random, tokens) for _ in range(count)], f"{count} × {tokens} tokens"


def embedding(texts: list[str]) -> peers.Use:
    """What sentence-transformers does around a runtime: texts are sorted by length, and each batch is padded."""
    tokenizer = minilm_tokenizer()

    def embed(run: Callable[[peers.Feed], np.ndarray]) -> np.ndarray:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([-len(ids) for ids in tokens], kind="stable"), []
        for rows in np.split(order, range(_BATCH, len(order), _BATCH)):
            ids = np.array([*itertools.zip_longest(*(tokens[row] for row in rows), fillvalue=0)]).T.copy()
            sums += [*((ids > 0)[:, None].astype(np.float32) @ run(token_feed(ids)))[:, 0]]
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(order)]

    return embed


def drawn_images(draw: Draw, images: str) -> tuple[np.ndarray, str]:
    """Pixels from 0 to 1, with their channels first."""
    count = 1 if images == "one" else draw.near(8)
    return draw.random.random((count, 3, 224, 224), np.float32), f"{count} of 3×224×224"


@peer("PyTorch", "torch")
def pytorch(draw: Draw, name: str, x: np.ndarray) -> Iterator[Way]:
    """Both modes fold batch norm and pack the weights, as the other contenders do."""
    import torch

    from benchmarks.races.torch_nets import image_net

    net, batch = image_net(name), torch.tensor(x).contiguous(memory_format=torch.channels_last)
    net.to(memory_format=torch.channels_last)
    torch.set_grad_enabled(False)
    modes = {"frozen": torch.jit.freeze(torch.jit.trace(net, batch))}
    if draw.options.torch_compile:
        modes["compile"] = torch.compile(net, dynamic=False, options={"freezing": True})
    for mode, call in modes.items():
        call(batch), call(batch)  # a trace is optimized at its second call
        yield from peers.on_torch_threads(partial(lambda call: call(batch).numpy(), call), mode, peers.ALL_CORES)
