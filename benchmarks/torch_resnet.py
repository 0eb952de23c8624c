"""A plain ResNet in PyTorch, with the names that published weights have."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        plain = [(width, 3, stride), (width, 3, 1)]
        steps = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)] if bottleneck else plain
        self.steps, self.filters = len(steps), channels
        for number, (filters, kernel, step) in enumerate(steps, start=1):
            setattr(self, f"conv{number}", nn.Conv2d(self.filters, filters, kernel, step, kernel // 2, bias=False))
            setattr(self, f"bn{number}", nn.BatchNorm2d(filters))
            self.filters = filters
        shortcut = [nn.Conv2d(channels, self.filters, 1, stride, bias=False), nn.BatchNorm2d(self.filters)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 or channels != self.filters else [])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y = self.bn3(self.conv3(y.relu_())) if self.steps == 3 else y
        return y.add_(self.downsample(x)).relu_()


class ResNet(nn.Module):
    """By default, ResNet-18."""

    def __init__(self, width: int = 64, blocks: int = 2, bottleneck: bool = False, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1, channels = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), width
        for stage in range(4):
            setattr(self, f"layer{stage + 1}", layer := nn.Sequential())
            for number in range(blocks):
                layer.append(Block(channels, width << stage, 2 if stage and not number else 1, bottleneck))
                channels = layer[-1].filters
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))
