"""A PyTorch module with the same graph and weights as our layers: the tests' oracle and the benchmarks' peer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.torch_layers import Sampler, counterpart
from veles_lite.units import BatchNorm, Conv, Deconv, Depooling, FullyConnected, Layer, Loss
from veles_lite.units.layers.holdings import input_arrays
from veles_lite.units.layers.joins import MergeJoin
from veles_lite.workflows.fashion_vae import Bernoulli


def to_torch(values: np.ndarray) -> torch.Tensor:
    """Images go from NHWC to NCHW."""
    tensor = torch.tensor(np.asarray(values))
    return tensor.permute(0, 3, 1, 2).contiguous() if tensor.ndim == 4 else tensor


def from_torch(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).detach().cpu().numpy()


class Twin(nn.Module):
    """Mirrors initialized layers. Images are flattened in the order that they lie in memory, which copies nothing.

    Layers that aren't linked to each other are taken as a chain.
    """

    def __init__(self, layers: Sequence[Layer], channels_last: bool = False) -> None:
        super().__init__()
        self.layers = list(layers)
        places = {layer.output: place for place, layer in enumerate(layers)}
        linked = any(array in places for layer in layers for array in input_arrays(layer))
        self.sources = [
            [places.get(array, -1) for array in input_arrays(layer)] if linked else [place - 1]
            for place, layer in enumerate(layers)
        ]
        # For each depooling, the place of its pool.
        self.pools = [
            places[layer.output_offset.owner.output] if isinstance(layer, Depooling) else None for layer in layers
        ]
        self.steps, self.parameter_of = nn.ModuleList(), {}
        for place, layer in enumerate(layers):
            module, weights = counterpart(layer, channels_last, place in self.pools, self._may_overwrite(place))
            for tensor, owner, name, convert in weights:
                if tensor not in self.parameter_of:
                    parameter = nn.Parameter(convert(torch.tensor(tensor.read())).contiguous(), not layer.frozen)
                    self.parameter_of[tensor] = parameter, convert
                setattr(owner, name, self.parameter_of[tensor][0])
            self.steps.append(module.to(torch.from_numpy(np.zeros(0, layer.dtype)).dtype))
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        outputs, chosen = {-1: x}, {}
        for place, (module, sources, pool) in enumerate(zip(self.steps, self.sources, self.pools, strict=True)):
            inputs = [outputs[source] for source in sources]
            x = module(*inputs, *chosen.get(pool, ()))
            if place in self.pools:
                x, indices = x
                chosen[place] = indices, inputs[0].shape[2:]
            outputs[place] = x
        return x

    def loss(self, kind: Loss, x: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """As ours of this kind gives it, with those that layers add."""
        output = self(x)
        if isinstance(kind, Bernoulli):
            loss = functional.binary_cross_entropy_with_logits(output, target, reduction="sum") / len(x)
            return loss + sum(step.added_loss for step in self.steps if isinstance(step, Sampler))
        return loss_of(output, target)

    def gradient_pairs(self) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
        """For each trained parameter: a label, our gradient in PyTorch's layout, and PyTorch's."""
        return [
            (f"{tensor.owner}: {tensor}", convert(torch.tensor(tensor.gradient.read())), parameter.grad)
            for tensor, (parameter, convert) in self.parameter_of.items()
            if parameter.requires_grad
        ]

    def _may_overwrite(self, place: int) -> bool:
        """Whether a layer may work in place: nobody else reads its input, not even a backward pass."""
        source = self.sources[place][0]
        spare = source >= 0 and isinstance(self.layers[source], Conv | Deconv | FullyConnected | BatchNorm | MergeJoin)
        return spare and sum(source in sources for sources in self.sources) == 1


def loss_of(output: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    if target.is_floating_point():
        return functional.mse_loss(output, target)
    if output.ndim == 3:
        output, target = output.flatten(0, 1), target.flatten()
    return functional.cross_entropy(output, target)
