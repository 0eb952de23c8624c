"""A snapshot that holds a captured PyTorch module, with what PyTorch gives for it.

Run as a script, it wrote the folder torch-module. Never write that again.
"""

import json
from pathlib import Path

import numpy as np

from veles_lite import units as u

FOLDER = Path(__file__).with_name("torch-module")
SNAPSHOT = FOLDER / "reader.safetensors"
X = np.arange(24, dtype=np.int32).reshape(4, 6) ** 2 % 7
Y = np.sin(np.arange(8, dtype=np.float32)).reshape(4, 2)
RATE = 0.1


def module():
    """It has each part of the format: modes, variants, sizes, constants, writes, a decomposition and a Function."""
    import torch
    from torch import nn

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, dy: -dy / len(dy))

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv, self.norm = nn.Embedding(7, 4), nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4)
            self.block = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
            self.cell, self.head = nn.GRU(4, 3, batch_first=True), nn.Linear(3, 2)

        def forward(self, tokens):
            x = Reversed.apply(self.table(tokens)) * torch.tensor([1.0, 2, 3, 4]) / tokens.shape[1] ** 0.5
            x = nn.functional.softshrink(self.norm(self.conv(x.mT)), 0.1).mT
            return self.head(self.cell(self.block(x if tokens.shape[1] > 1 else -x))[0][:, -1])

    torch.manual_seed(0)
    return Reader()


def write():
    import torch

    reader, x = module(), torch.tensor(X)
    training = u.Training(u.Dataset((X, Y), (X, Y)), u.from_torch(reader, x), u.MeanSquaredError())
    training.initialize("numpy")
    FOLDER.mkdir()
    training.save(SNAPSHOT)
    answers = [reader.eval()(x).tolist(), reader(x[:1, :1]).tolist()]
    torch.nn.functional.mse_loss(reader.train()(x), torch.tensor(Y)).backward()
    torch.optim.SGD(reader.parameters(), RATE).step()
    (FOLDER / "expected.json").write_text(json.dumps([*answers, reader.eval()(x).tolist()]) + "\n")


def answers():
    """Ours, in the order of expected.json: two predictions, and one after a step of training."""
    model = u.load_model(SNAPSHOT, "numpy")
    (layer,) = model.network().layers
    found = [model.predict(X), layer(X[:1, :1], "numpy", training=False)]
    training = u.Training(u.Dataset((X, Y), (X, Y)), layer, u.MeanSquaredError(), u.SGD(RATE), epochs=1)
    training.fit("numpy", progress=False)
    return [y.tolist() for y in (*found, training.predict(X))]


if __name__ == "__main__":
    write()
