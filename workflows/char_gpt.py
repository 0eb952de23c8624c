"""A small GPT learns to continue a text file, character by character. `veles-lite generate` then lets it write."""

from pathlib import Path

from veles_lite.units import (
    AdamW, Cosine, Embedding, FullyConnected, Layer, LayerNorm, LearnedPositions, SoftmaxCrossEntropy, Training,
    TransformerBlock, Warmup,
)  # fmt: skip
from veles_lite.workflows.char_lstm import pieces_of, read_characters


def layers(tokens: int, steps: int, width: int, blocks: int, heads: int, dropout: float = 0.0) -> list[Layer]:
    stack = [TransformerBlock(heads, causal=True, dropout=dropout) for _ in range(blocks)]
    return [Embedding(tokens, width), LearnedPositions(steps), *stack, LayerNorm(), FullyConnected(tokens)]


def workflow(
    data: Path,
    epochs: int = 8,
    steps: int = 128,
    width: int = 128,
    blocks: int = 4,
    heads: int = 4,
    dropout: float = 0.0,
    rate: float = 4e-3,
    batch_size: int = 16,
) -> Training:
    pieces = pieces_of(read_characters(data, 10 * steps), steps)
    return Training(
        pieces, layers(len(pieces.classes or ()), steps, width, blocks, heads, dropout), SoftmaxCrossEntropy(),
        AdamW(Warmup(Cosine(rate)), clip_norm=1), epochs=epochs, batch_size=batch_size, monitor="validation_loss",
    )  # fmt: skip
