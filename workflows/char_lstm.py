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


def read_characters(file: Path, more_than: int) -> str:
    try:
        characters = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BadFormatError(f"{file} can't be read as UTF-8 text: {error}") from None
    if len(characters) <= more_than:
        raise BadFormatError(f"{file} has {len(characters)} characters. It needs more than {more_than}.")
    return characters


def pieces_of(characters: str, steps: int) -> Dataset:
    """Each step's target is the next character."""
    alphabet = sorted(set(characters))
    pieces = np.lib.stride_tricks.sliding_window_view(np.searchsorted(alphabet, list(characters)), steps + 1)[::steps]
    return Dataset((pieces[:, :-1], pieces[:, 1:]), classes=alphabet)


def workflow(data: Path, epochs: int = 8, hidden: int = 256, rate: float = 1e-2, temperature: float = 0.6) -> Training:
    pieces = pieces_of(characters := read_characters(data, 10 * STEPS), STEPS)
    alphabet = list(pieces.classes or ())
    network = Sequential(Embedding(len(alphabet), 32), LSTM(hidden), FullyConnected(len(alphabet)))
    training = Training(
        pieces,
        network,
        SoftmaxCrossEntropy(),
        Adam(Cosine(rate), clip_norm=1),
        epochs=epochs,
        monitor="validation_loss",
    )
    opening = [alphabet.index(character) for character in characters[:16]]
    writer = Writer(network, alphabet, opening, temperature).link_from(training.decision)
    writer.gate_block = ~training.decision.complete
    return training
