"""Models as people have them in PyTorch, in drawn sizes, each with a batch and the loop that trains it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.races.race import Draw


@dataclass
class Job:
    module: nn.Module
    """From `x` to scores, whose last axis is the classes'. In an image of scores, the second is."""
    x: Tensor
    y: Tensor
    text: str


def loss_of(scores: Tensor, y: Tensor) -> Tensor:
    if scores.ndim == 3:
        return functional.cross_entropy(scores.flatten(0, 1), y.flatten())
    return functional.cross_entropy(scores, y)


def stepper(module: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Callable[[], float]:
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = loss_of(forward(x), y)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


class Logits(nn.Module):
    def __init__(self, inner: nn.Module, **settings: Any) -> None:
        super().__init__()
        self.inner, self.settings = inner, settings

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x, **self.settings).logits


def _classifying(module: nn.Module, *shape: int) -> Job:
    return Job(
        module, torch.randn(shape), torch.randint(10, shape[:1]), f"{shape[0]} of {'×'.join(map(str, shape[1:]))}"
    )


def mlp(draw: Draw) -> Job:
    inputs, wide, narrow = draw.near(784), draw.near(256, 8), draw.near(64, 8)
    layers = nn.Linear(inputs, wide), nn.ReLU(), nn.Linear(wide, narrow), nn.ReLU(), nn.Linear(narrow, 10)
    return _classifying(nn.Sequential(*layers), draw.near(64), inputs)


class _LastState(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(inputs, width, 2, batch_first=True), nn.Linear(width, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def lstm(draw: Draw) -> Job:
    inputs = draw.near(32)
    return _classifying(_LastState(inputs, draw.near(128, 16)), draw.near(32), draw.near(50), inputs)


def cnn(draw: Draw) -> Job:
    side, first, second = draw.near(28, 4), draw.near(32, 16), draw.near(64, 16)
    layers = [nn.Conv2d(1, first, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(first, second, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    layers += [nn.Linear(second * (side // 4) ** 2, 128), nn.ReLU(), nn.Linear(128, 10)]
    return _classifying(nn.Sequential(*layers), draw.near(128), 1, side, side)


def _convolutions(channels: int, filters: int) -> nn.Module:
    layers = []
    for inputs in channels, filters:
        layers += [nn.Conv2d(inputs, filters, 3, padding=1, bias=False), nn.BatchNorm2d(filters), nn.ReLU(True)]
    return nn.Sequential(*layers)


class _UNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_convolutions, [3, *widths], widths))
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(_convolutions(2 * width, width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2) if levels else x)
            levels.append(x)
        for widen, block, level in zip(self.widen, self.up, levels[-2::-1], strict=True):
            x = block(torch.cat([level, widen(x)], dim=1))
        return self.head(x)


def unet(draw: Draw) -> Job:
    batch, side = draw.near(8), draw.near(64, 8)
    x, y = torch.randn(batch, 3, side, side), torch.randint(2, (batch, side, side))
    return Job(_UNet([16, 32, 64]), x, y, f"{batch} of 3×{side}×{side}")


def resnet18(draw: Draw) -> Job:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
    side = draw.near(128, 32)
    return _classifying(Logits(ResNetForImageClassification(config)), draw.near(16), 3, side, side)


def mobilenetv2(draw: Draw) -> Job:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config, side = MobileNetV2Config(num_labels=10, classifier_dropout_prob=0.0), draw.near(128, 32)
    return _classifying(Logits(MobileNetV2ForImageClassification(config)), draw.near(16), 3, side, side)


def _encoder(draw: Draw) -> dict[str, int]:
    heads = draw.between(3, 5)
    return dict(hidden_size=64 * heads, num_attention_heads=heads, num_hidden_layers=4, intermediate_size=256 * heads)


def vit(draw: Draw) -> Job:
    from transformers import ViTConfig, ViTForImageClassification

    side = draw.near(64, 8)
    config = ViTConfig(image_size=side, patch_size=8, num_labels=10, **_encoder(draw))
    return _classifying(Logits(ViTForImageClassification(config)), draw.near(16), 3, side, side)


def bert(draw: Draw) -> Job:
    """With its dropout."""
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig(vocab_size=8000, num_labels=10, **_encoder(draw)))
    x = torch.randint(8000, (draw.near(8), draw.near(128)))
    return Job(Logits(model), x, torch.randint(10, x.shape[:1]), f"{len(x)} of {x.shape[1]} tokens")


def llama(draw: Draw) -> Job:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = _encoder(draw)
    sizes["intermediate_size"] = 176 * sizes["num_attention_heads"]
    model = LlamaForCausalLM(LlamaConfig(vocab_size=2000, **sizes))
    x, y = torch.randint(2000, (2, draw.near(8), draw.near(128)))
    return Job(Logits(model, use_cache=False), x, y, f"{len(x)} of {x.shape[1]} tokens")


def drawn(draw: Draw, net: str) -> Job:
    """The same for all races of one seed."""
    torch.manual_seed(draw.options.seed)
    job = globals()[net](Draw(draw.options, net))
    job.text += f"; {sum(weights.numel() for weights in job.module.parameters()):,} weights"
    return job
