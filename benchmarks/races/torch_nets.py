"""The nets for images that races export to ONNX."""

import torch
from torch import nn

from benchmarks.races.model_files import RESNET50
from benchmarks.torch_resnet import ResNet


class _Inverted(nn.Sequential):
    def __init__(self, channels: int, width: int, stride: int, expansion: int) -> None:
        wide = channels * expansion
        widen = [*_normalized(channels, wide, 1), nn.ReLU6()] if expansion > 1 else []
        super().__init__(*widen, *_normalized(wide, wide, 3, stride, wide), nn.ReLU6(), *_normalized(wide, width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return x + y if self[0].in_channels == self[-1].num_features else y


class _Published(nn.Module):
    """A classifier from the Hub as `load_model` has it: from pixels between 0 and 1 to probabilities."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return self.net((x - mean) / deviation).logits.softmax(1)


def _normalized(channels: int, width: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(width)]


def _as_if_trained(net: nn.Module) -> nn.Module:
    """Gives the norms real statistics, without which the activations fade away, and no two equal weights."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1
            nn.init.normal_(norm.bias, 0.5, 0.1)
    with torch.no_grad():
        net(torch.rand(2, 3, 224, 224))
    return net


def mobilenetv2() -> nn.Module:
    layers, channels = [*_normalized(3, 32, 3, 2), nn.ReLU6()], 32
    for width, blocks, stride in (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        for block in range(blocks):
            layers.append(_Inverted(channels, width, 1 if block else stride, 1 if width == 16 else 6))
            channels = width
    head = [*_normalized(320, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return _as_if_trained(nn.Sequential(*layers, *head))


def resnet18() -> nn.Module:
    return _as_if_trained(ResNet())


def resnet50() -> nn.Module:
    return _Published(RESNET50)
