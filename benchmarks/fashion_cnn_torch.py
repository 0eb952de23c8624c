"""The `fashion_cnn` workflow as a plain PyTorch script, in channels_last with fused Adam: whole_run.py's peer."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import nn

FOLDER = Path("/usr/share/datasets/fashion-mnist")
EPOCHS, BATCH_SIZE, VALIDATION = 8, 128, 6000


def read(prefix: str) -> tuple[torch.Tensor, torch.Tensor]:
    images = gzip.decompress((FOLDER / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((FOLDER / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    x = torch.tensor(np.frombuffer(images, np.uint8, offset=16)).reshape(-1, 1, 28, 28)
    return x, torch.tensor(np.frombuffer(labels, np.uint8, offset=8)).long()


@torch.no_grad()
def accuracy(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    return (torch.cat([net(batch / 255).argmax(1) for batch in x.split(BATCH_SIZE)]) == y).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    (x, y), test = read("train"), read("t10k")
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(inplace=True), nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # fmt: skip
    samples = len(x) - VALIDATION
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * -(-samples // BATCH_SIZE))
    for epoch in range(EPOCHS):
        for rows in torch.randperm(samples).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows] / 255), y[rows]).backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}  validation accuracy {accuracy(net, x[samples:], y[samples:]):.2%}")
    print(f"test accuracy {accuracy(net, *test):.2%}")


if __name__ == "__main__":
    main()
