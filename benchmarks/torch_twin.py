"""PyTorch modules with the same settings and weights as our layers: the tests' oracle and the benchmarks' peer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from veles_lite import units
from veles_lite.units import (
    AvgPooling,
    Conv,
    Deconv,
    Depooling,
    FullyConnected,
    Layer,
    MaxPooling,
    MinPooling,
    Relu,
)


def to_torch(values: np.ndarray) -> torch.Tensor:
    """Images go from NHWC to NCHW."""
    tensor = torch.tensor(np.asarray(values))
    return tensor.permute(0, 3, 1, 2).contiguous() if tensor.ndim == 4 else tensor


def from_torch(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).detach().cpu().numpy()


class Twin(nn.Module):
    """Mirrors initialized layers. Images are flattened in the order that they lie in memory, which copies nothing."""

    def __init__(self, layers: Sequence[Layer], channels_last: bool = False) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.layers = list(layers)
        depooled = {layer.output_offset.owner for layer in layers if isinstance(layer, Depooling)}
        self.steps = nn.ModuleList(self._module(layer, layer in depooled) for layer in layers)
        # For each depooling, the place of its pool.
        self.pools = [
            self.layers.index(layer.output_offset.owner) if isinstance(layer, Depooling) else None for layer in layers
        ]
        for layer, module in zip(layers, self.steps, strict=True):
            if layer.parameters():
                module.weight = nn.Parameter(self._weights(layer, layer.weights.read()))
                module.bias = None if layer.bias is None else nn.Parameter(torch.tensor(layer.bias.read()))
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        chosen = {}
        for place, (module, pool) in enumerate(zip(self.steps, self.pools, strict=True)):
            if isinstance(module, nn.Linear) and x.ndim == 4:
                x = (x.permute(0, 2, 3, 1) if self.channels_last else x).flatten(1)
            if pool is not None:
                x = module(x, *chosen[pool])
            elif getattr(module, "return_indices", False):
                size = x.shape[2:]
                x, indices = module(x)
                chosen[place] = indices, size
            else:
                x = module(x)
        return x

    def gradient_pairs(self) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        """For each parameter: a label, our gradient in PyTorch's layout, and PyTorch's."""
        pairs = []
        for layer, module in zip(self.layers, self.steps, strict=True):
            if layer.parameters():
                pairs.append(
                    (
                        f"{layer} weights",
                        self._weights(layer, layer.weights.gradient.read()),
                        module.weight.grad,
                    )
                )
                if layer.bias is not None:
                    pairs.append((f"{layer} bias", torch.tensor(layer.bias.gradient.read()), module.bias.grad))
        return pairs

    def _weights(self, layer: Layer, values: np.ndarray) -> torch.Tensor:
        weights = torch.tensor(values)
        if not isinstance(layer, FullyConnected):
            return weights.permute(3, 2, 0, 1).contiguous()
        if len(layer.input.shape) == 4 and not self.channels_last:
            weights = weights.reshape(*layer.input.shape[1:], -1).permute(2, 0, 1, 3).flatten(0, 2)
        return weights.T.contiguous()

    def _module(self, layer: Any, depooled: bool) -> nn.Module:
        if isinstance(layer, Relu):
            return nn.ReLU(inplace=layer is not self.layers[0])
        if type(layer) in _ACTIVATIONS:
            return _ACTIVATIONS[type(layer)](layer)
        if isinstance(layer, FullyConnected):
            return nn.Linear(layer.inputs, layer.outputs)
        if isinstance(layer, Depooling):
            return nn.MaxUnpool2d(**_window(layer.output_offset.owner))
        window, dilation = _window(layer), layer.sliding.dilation
        if isinstance(layer, Conv | Deconv):
            window |= {"dilation": dilation, "groups": layer.groups}
            if isinstance(layer, Deconv):
                return nn.ConvTranspose2d(
                    layer.input.shape[3], layer.filters, output_padding=layer.output_padding, **window
                )
            return nn.Conv2d(layer.input.shape[3], layer.filters, **window)
        if isinstance(layer, AvgPooling):
            return nn.AvgPool2d(ceil_mode=layer.ceil_mode, count_include_pad=layer.count_padding, **window)
        kind = {MaxPooling: nn.MaxPool2d, MinPooling: _MinPool2d}[type(layer)]
        return kind(dilation=dilation, ceil_mode=layer.ceil_mode, return_indices=depooled, **window)


class _Sine(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sin(x)


_ACTIVATIONS = {
    units.LeakyRelu: lambda layer: nn.LeakyReLU(layer.leak),
    units.Elu: lambda layer: nn.ELU(layer.alpha),
    units.Sigmoid: lambda _: nn.Sigmoid(),
    units.Tanh: lambda _: nn.Tanh(),
    units.Softplus: lambda _: nn.Softplus(),
    units.Gelu: lambda _: nn.GELU(),
    units.Sinusoid: lambda _: _Sine(),
}


class _MinPool2d(nn.MaxPool2d):
    def forward(self, x: torch.Tensor) -> Any:
        result = super().forward(-x)
        return (-result[0], result[1]) if self.return_indices else -result


def _window(layer: Any) -> dict[str, Any]:
    axes = layer.window.y, layer.window.x
    if any(axis.before != axis.after for axis in axes):
        raise ValueError(f"PyTorch has no uneven padding, which {layer} uses.")
    return {
        "kernel_size": layer.sliding.kernel,
        "stride": layer.sliding.stride,
        "padding": [axis.before for axis in axes],
    }


def loss_of(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (
        functional.mse_loss(output, target) if target.is_floating_point() else functional.cross_entropy(output, target)
    )
