"""An LSTM learns to continue a text file, character by character, and then writes a sample."""

from pathlib import Path

import numpy as np

from veles_lite import BadFormatError, Unit
from veles_lite.units import (
    LSTM, Adam, Cosine, Dataset, Embedding, FullyConnected, Sequential, SoftmaxCrossEntropy, Training,
)  # fmt: skip

STEPS = 64


class Writer(Unit):
    """Feeds the network its own choices. `carry` keeps its memory from one call to the next."""

    def __init__(self, network: Sequential, alphabet: list[str], opening: list[int], temperature: float) -> None:
        super().__init__()
        self.network, self.alphabet, self.opening, self.temperature = network, alphabet, opening, temperature

    def run(self) -> None:
        tokens, random = list(self.opening), self.random()
        for place in range(400):
            scores = self.network.one([tokens[place]], carry=place > 0)[0]
            if place + 1 == len(tokens):
                # The largest score plus Gumbel noise is a draw from their softmax.
                tokens.append(int(np.argmax(scores + self.temperature * random.gumbel(size=len(scores)))))
        print("".join(self.alphabet[token] for token in tokens))


def workflow(data: Path, epochs: int = 8, hidden: int = 256, rate: float = 1e-2, temperature: float = 0.6) -> Training:
    try:
        characters = data.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadFormatError(f"{data} can't be read as UTF-8 text: {error}") from None
    if len(characters) <= 10 * STEPS:
        raise BadFormatError(f"{data} has {len(characters)} characters. It needs more than {10 * STEPS}.")
    alphabet = sorted(set(characters))
    tokens = np.searchsorted(alphabet, list(characters))
    pieces = np.lib.stride_tricks.sliding_window_view(tokens, STEPS + 1)[::STEPS]
    network = Sequential(Embedding(len(alphabet), 32), LSTM(hidden), FullyConnected(len(alphabet)))
    training = Training(
        Dataset((pieces[:, :-1], pieces[:, 1:]), classes=alphabet), network, SoftmaxCrossEntropy(),
        Adam(Cosine(rate), clip_norm=1), epochs=epochs, monitor="validation_loss",
    )  # fmt: skip
    writer = Writer(network, alphabet, tokens[:16].tolist(), temperature).link_from(training.decision)
    writer.gate_block = ~training.decision.complete
    return training
