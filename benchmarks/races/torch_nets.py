"""The nets for images that races export to ONNX, each for 3×224×224."""

import json

import torch
from torch import nn

from benchmarks.races.model_files import IMAGE_MODELS, available, from_the_hub
from benchmarks.torch_resnet import ResNet

# Each stage's width, blocks, kernel and stride.
_STAGES = {
    "mobilenetv2": [(16, 1, 3, 1), (24, 2, 3, 2), (32, 3, 3, 2), (64, 4, 3, 2), (96, 3, 3, 1), (160, 3, 3, 2)],
    "efficientnet": [(16, 1, 3, 1), (24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2)],
}


class _Excitation(nn.Sequential):
    def __init__(self, channels: int, narrow: int) -> None:
        squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(channels, narrow, 1), nn.SiLU()
        super().__init__(*squeeze, nn.Conv2d(narrow, channels, 1), nn.Sigmoid())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


class _Inverted(nn.Sequential):
    """MobileNetV2's block, or with `excited` EfficientNet's."""

    def __init__(self, channels: int, width: int, kernel: int, stride: int, excited: bool) -> None:
        wide, activation = channels if width == 16 else 6 * channels, nn.SiLU if excited else nn.ReLU6
        layers = [*_normalized(channels, wide, 1), activation()] if wide > channels else []
        layers += [*_normalized(wide, wide, kernel, stride, wide), activation()]
        if excited:
            layers.append(_Excitation(wide, channels // 4))
        super().__init__(*layers, *_normalized(wide, width, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = super().forward(x)
        return x + y if self[0].in_channels == self[-1].num_features else y


class _Published(nn.Module):
    """A classifier from the Hub as `load_model` has it: from pixels between 0 and 1 to probabilities."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        self.net = AutoModelForImageClassification.from_pretrained(available(name))
        config = json.loads(from_the_hub(name, "preprocessor_config.json").read_text())
        self.mean, self.deviation = torch.tensor([config["image_mean"], config["image_std"]])[..., None, None]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net((x - self.mean) / self.deviation).logits.softmax(1)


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


def _mobile(name: str) -> nn.Module:
    excited = name == "efficientnet"
    activation = nn.SiLU if excited else nn.ReLU6
    layers, channels = [*_normalized(3, 32, 3, 2), activation()], 32
    for width, blocks, kernel, stride in [*_STAGES[name], (320, 1, 3, 1)]:
        for block in range(blocks):
            layers.append(_Inverted(channels, width, kernel, 1 if block else stride, excited))
            channels = width
    head = [*_normalized(320, 1280, 1), activation(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)


def image_net(name: str) -> nn.Module:
    """Those that aren't published have random weights, the same at each call."""
    torch.manual_seed(0)
    if name in IMAGE_MODELS:
        return _Published(IMAGE_MODELS[name]).eval()
    return _as_if_trained(ResNet() if name == "resnet18" else _mobile(name)).eval()
