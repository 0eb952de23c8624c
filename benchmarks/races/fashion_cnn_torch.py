"""The `fashion_cnn` workflow as a plain PyTorch script: fashion_cnn_torch.py DATA.npz EPOCHS."""

import sys

import numpy as np
import torch
from torch import nn

BATCH_SIZE = 128


def read(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    with np.load(sys.argv[1]) as data:
        return torch.from_numpy(data[f"x_{split}"]).permute(0, 3, 1, 2), torch.from_numpy(data[f"y_{split}"]).long()


@torch.no_grad()
def accuracy(net: nn.Module, x: torch.Tensor, y: torch.Tensor) -> float:
    return (torch.cat([net(batch / 255).argmax(1) for batch in x.split(BATCH_SIZE)]) == y).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    (x, y), validation, test, epochs = read("train"), read("validation"), read("test"), int(sys.argv[2])
    net = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(3136, 128), nn.ReLU(inplace=True), nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)  # fmt: skip
    optimizer = torch.optim.Adam(net.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * -(-len(x) // BATCH_SIZE))
    for epoch in range(epochs):
        for rows in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x[rows] / 255), y[rows]).backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}  validation accuracy {accuracy(net, *validation):.2%}")
    print(f"test accuracy {accuracy(net, *test):.2%}")


if __name__ == "__main__":
    main()
