"""A U-Net on an image that is large enough to be cut into tiles."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Way, peer, race, require
from veles_lite import units as u

_LEVELS, _CLASSES, _CROP = 3, 3, 32


def _torch_unet(width: int) -> Any:
    import torch
    from torch import nn

    class Level(nn.Module):
        def __init__(self, channels: int, width: int, below: int) -> None:
            super().__init__()
            self.first = nn.Conv2d(channels, width, 3, padding=1)
            self.inner = Level(width, 2 * width, below - 1) if below else None
            self.up = nn.ConvTranspose2d(2 * width, width, 2, 2) if below else None
            self.last = nn.Conv2d(2 * width if below else width, width, 3, padding=1)

        def forward(self, x: Any) -> Any:
            x = self.first(x).relu()
            if self.inner is not None:
                x = torch.cat([x, self.up(self.inner(nn.functional.max_pool2d(x, 2)))], 1)
            return self.last(x).relu()

    torch.manual_seed(0)
    return nn.Sequential(Level(1, width, _LEVELS), nn.Conv2d(width, _CLASSES, 1)).eval()


def _snapshot_of(net: Any) -> Path:
    """The same network, as a training on crops would have stored it."""
    twins = {}

    def conv(module: Any) -> u.Conv:
        twins[module] = u.Conv(module.out_channels, module.kernel_size, padding=module.padding)
        return twins[module]

    def level(own: Any) -> list[Any]:
        layers = [conv(own.first), u.Relu()]
        if own.inner is not None:
            twins[own.up] = u.Deconv(own.up.out_channels, 2, stride=2)
            layers.append(u.Concat([], [u.MaxPooling(2), level(own.inner), twins[own.up]]))
        return [*layers, conv(own.last), u.Relu()]

    crops = np.zeros((2, _CROP, _CROP, 1), np.float32), np.zeros((2, _CROP, _CROP, _CLASSES), np.float32)
    training = u.Training(u.Dataset(crops, crops), [level(net[0]), conv(net[1])], u.MeanSquaredError())
    training.initialize("numpy")
    for module, layer in twins.items():
        layer.weights.write(module.weight.detach().numpy().transpose(2, 3, 1, 0))
        layer.bias.write(module.bias.detach().numpy())
    training.save(path := Path("unet.safetensors"))
    return path


@peer("PyTorch", "torch")
def pytorch(net: Any, x: np.ndarray) -> Iterator[Way]:
    import torch

    torch.set_grad_enabled(False)
    batch = torch.tensor(x).contiguous(memory_format=torch.channels_last)
    frozen = torch.jit.freeze(torch.jit.trace(net.to(memory_format=torch.channels_last), batch[..., :_CROP, :_CROP]))
    frozen(batch), frozen(batch)  # a trace is optimized at its second call
    yield from peers.on_torch_threads(lambda: frozen(batch).numpy(), "frozen", peers.ALL_CORES)


@race(interface=["snapshot", "onnx"])
def unet(draw: Draw, interface: str) -> Lineup:
    require("torch", "onnx")
    import torch

    width, file = 16, Path("unet.onnx")
    x, net = draw.floats(1, 1, draw.near(1400, 8), draw.near(1400, 8)), _torch_unet(width)
    example, free = torch.zeros(1, 1, _CROP, _CROP), {"x": {2: "rows", 3: "columns"}}
    torch.onnx.export(net, (example,), file, input_names=["x"], dynamic_axes=free, dynamo=False)
    if interface == "onnx":
        ours = Way(partial(u.load_model(file, "cpu").predict, x))
    else:
        work = partial(u.load_model(_snapshot_of(net), "cpu").predict, x.transpose(0, 2, 3, 1))
        ours = Way(work, answer=lambda: work().transpose(0, 3, 1, 2))
    rivals = [*peers.runtimes(file, {"x": x}, peers.ALL_CORES), pytorch(net, x)]
    return Lineup(f"{x.shape[2]}×{x.shape[3]}; {_LEVELS + 1} levels from {width} filters", ours, rivals, tolerance=1e-3)
