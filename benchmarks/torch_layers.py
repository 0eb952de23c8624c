"""For each of our layers, the PyTorch module that does the same. Its images are NCHW, and sequences are as ours."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from veles_lite import ops, units
from veles_lite.ops.window import sides_of, window_onto, window_over
from veles_lite.units.layers.holdings import tensors
from veles_lite.units.layers.joins import ConcatJoin, MergeJoin
from veles_lite.workflows.fashion_vae import Latent

Convert = Callable[[torch.Tensor], torch.Tensor]
Weights = list[tuple[units.Tensor, nn.Module, str, Convert]]
"""Each of our tensors: the module and the attribute that it goes into, and how its layout changes."""


class Apply(nn.Module):
    def __init__(self, function: Callable[..., Any], inner: nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs) if self.inner is None else self.function(self.inner, *inputs)


class Sampler(nn.Module):
    """A VAE's latent layer. It leaves its KL divergence in `added_loss`."""

    def __init__(self, moments: nn.Module) -> None:
        super().__init__()
        self.moments, self.noise = moments, torch.randn_like

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, log_variance = self.moments(x).chunk(2, -1)
        self.added_loss = 0.5 * (mean**2 + log_variance.exp() - 1 - log_variance).sum(-1).mean()
        return mean + (log_variance / 2).exp() * self.noise(mean) if self.training else mean


class Attention(nn.Module):
    """Self-attention as nanoGPT-like code has it: one product for queries, keys and values."""

    def __init__(self, heads: int, causal: bool, rotary: bool = False) -> None:
        super().__init__()
        self.heads, self.causal, self.rotary = heads, causal, rotary

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights = torch.cat([self.query_weights, self.key_weights, self.value_weights])
        bias = torch.cat([self.query_bias, torch.zeros_like(self.query_bias), self.value_bias])
        y = functional.linear(x, weights, bias)
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in y.chunk(3, 2))
        if self.rotary:
            q, k = _rotated(q), _rotated(k)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self._dense("output", y.transpose(1, 2).flatten(2))

    def _dense(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, getattr(self, f"{name}_weights"), getattr(self, f"{name}_bias"))


class Block(Attention):
    """A pre-norm transformer block."""

    def __init__(self, heads: int, causal: bool, epsilon: float) -> None:
        super().__init__(heads, causal)
        self.epsilon = epsilon

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + super().forward(self._normalized("attention", x))
        return x + self._dense("down", functional.gelu(self._dense("up", self._normalized("dense", x))))

    def _normalized(self, name: str, x: torch.Tensor) -> torch.Tensor:
        weights, bias = getattr(self, f"{name}_norm_weights"), getattr(self, f"{name}_norm_bias")
        return functional.layer_norm(x, x.shape[2:], weights, bias, self.epsilon)


def _rotated(x: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    steps, pairs = (torch.arange(size, device=x.device) for size in first.shape[-2:])
    angles = steps[:, None] * 10000 ** -(pairs / len(pairs))
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


def counterpart(layer: Any, channels_last: bool, depooled: bool, in_place: bool) -> tuple[nn.Module, Weights]:
    match layer:
        case units.Relu():
            return nn.ReLU(inplace=in_place), []
        case units.FullyConnected():
            return _dense(layer, channels_last)
        case units.Conv() | units.Deconv():
            module = _convolution(layer)
            axes = (3, 2, 0, 1) if len(layer.input.shape) == 4 else (2, 1, 0)
            return _channels_first(layer, module), _weights(layer, module, lambda weights: weights.permute(axes))
        case units.BatchNorm():
            module = (nn.BatchNorm2d if _images(layer) else nn.BatchNorm1d)(
                layer.input.shape[-1], layer.epsilon, layer.momentum
            )
            module.running_mean = torch.tensor(layer.running_mean.read())
            module.running_var = torch.tensor(layer.running_variance.read())
            return _channels_first(layer, module.train(not layer.frozen)), _weights(layer, module)
        case units.LayerNorm():
            module = nn.LayerNorm(layer.input.shape[-1], layer.epsilon)
            return _channels_last(layer, module), _weights(layer, module)
        case units.GroupNorm():
            module = nn.GroupNorm(layer.groups, layer.input.shape[-1], layer.epsilon)
            return _channels_first(layer, module), _weights(layer, module)
        case units.RMSNorm():
            module = nn.RMSNorm(layer.input.shape[-1], layer.epsilon)
            return _channels_last(layer, module), [(layer.weights, module, "weight", _same)]
        case units.PRelu():
            module = nn.PReLU(layer.weights.size)
            return _channels_first(layer, module), [(layer.weights, module, "weight", _same)]
        case Latent():
            module = nn.Linear(*layer.moments.weights.shape)
            return Sampler(module), _weights(layer.moments, module, torch.t)
        case units.Embedding():
            module = nn.Embedding(layer.tokens, layer.features)
            return Apply(lambda inner, x: inner(x.long()), module), [(layer.weights, module, "weight", _same)]
        case units.LearnedPositions():
            module = nn.Embedding(*layer.weights.shape)
            added = Apply(lambda inner, x: x + inner.weight[: x.shape[1]], module)
            return added, [(layer.weights, module, "weight", _same)]
        case units.TransformerBlock(norm="pre", activation="gelu", rotary=False, layer_scale=None):
            module = Block(layer.heads, layer.causal, layer.epsilon)
            return module, [(tensor, module, name, torch.t) for name, tensor in layer.state().items()]
        case units.MultiHeadAttention():
            module = Attention(layer.heads, layer.causal, layer.rotary)
            return module, [(tensor, module, name, torch.t) for name, tensor in layer.state().items()]
        case units.Recurrent() | units.LSTM() | units.GRU():
            return _recurrent(layer)
        case units.AvgPooling() | units.MaxPooling() | units.MinPooling():
            return _channels_first(layer, _pooling(layer, depooled)), []
    return _PLAIN[type(layer)](layer), []


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _images(layer: Any) -> bool:
    return len(layer.input.shape) == 4


def _weights(layer: Any, module: nn.Module, convert: Convert = _same) -> Weights:
    bias = [] if layer.bias is None else [(layer.bias, module, "bias", _same)]
    return [(layer.weights, module, "weight", convert), *bias]


def _channels_first(layer: Any, module: nn.Module) -> nn.Module:
    return Apply(lambda inner, x: inner(x.mT).mT, module) if len(layer.input.shape) == 3 else module


def _channels_last(layer: Any, module: nn.Module) -> nn.Module:
    def apply(inner: nn.Module, x: torch.Tensor) -> torch.Tensor:
        y = inner(x.movedim(1, -1) if x.ndim == 4 else x)
        return y.movedim(-1, 1) if y.ndim == 4 else y

    return Apply(apply, module)


def _dense(layer: Any, channels_last: bool) -> tuple[nn.Module, Weights]:
    module = nn.Linear(*layer.weights.shape, layer.bias is not None)

    def convert(weights: torch.Tensor) -> torch.Tensor:
        if _images(layer) and not channels_last:
            weights = weights.reshape(*layer.input.shape[1:], -1).permute(2, 0, 1, 3).flatten(0, 2)
        return weights.T

    def flattened(inner: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return inner((x.permute(0, 2, 3, 1) if channels_last else x).flatten(1))

    return Apply(flattened, module) if _images(layer) else module, _weights(layer, module, convert)


def _window(layer: Any, *names: str) -> dict[str, Any]:
    settings = ops.zeros(layer.input.shape), layer.kernel, layer.stride, layer.padding, layer.dilation
    window, _ = window_onto(*settings, 0) if isinstance(layer, units.Deconv) else window_over(*settings, True)
    axes = (window.y, window.x) if _images(layer) else (window.x,)
    if any(axis.before != axis.after for axis in axes):
        raise ValueError(f"PyTorch has no uneven padding, which {layer} uses.")
    fields = {"kernel_size": "kernel", "stride": "stride", "padding": "before"} | {name: name for name in names}
    return {theirs: tuple(getattr(axis, ours) for axis in axes) for theirs, ours in fields.items()}


def _of_rank(layer: Any, stem: str) -> Callable[..., nn.Module]:
    return getattr(nn, f"{stem}{len(layer.input.shape) - 2}d")


def _convolution(layer: Any) -> nn.Module:
    settings = _window(layer, "dilation") | {"groups": layer.groups, "bias": layer.bias is not None}
    if isinstance(layer, units.Deconv):
        settings["output_padding"] = layer.output_padding[: len(layer.input.shape) - 2]
    kind = _of_rank(layer, "ConvTranspose" if isinstance(layer, units.Deconv) else "Conv")
    return kind(layer.input.shape[-1], layer.filters, **settings)


def _pooling(layer: Any, depooled: bool) -> nn.Module:
    if isinstance(layer, units.AvgPooling):
        kind = _of_rank(layer, "AvgPool")
        return kind(ceil_mode=layer.ceil_mode, count_include_pad=layer.count_padding, **_window(layer))
    pool = _of_rank(layer, "MaxPool")(ceil_mode=layer.ceil_mode, return_indices=depooled, **_window(layer, "dilation"))

    def lowest(inner: nn.Module, x: torch.Tensor) -> Any:
        result = inner(-x)
        return (-result[0], result[1]) if depooled else -result

    return Apply(lowest, pool) if isinstance(layer, units.MinPooling) else pool


def _recurrent(layer: Any) -> tuple[nn.Module, Weights]:
    kind = {units.Recurrent: nn.RNN, units.LSTM: nn.LSTM, units.GRU: nn.GRU}[type(layer)]
    module = kind(layer.input.shape[2], layer.outputs, batch_first=True)
    module.bias_hh_l0 = nn.Parameter(torch.zeros_like(module.bias_hh_l0), requires_grad=False)
    names = zip(tensors(layer), ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"), strict=False)
    reverse, last = layer.reverse, layer.steps == "last"

    def apply(inner: nn.Module, x: torch.Tensor) -> torch.Tensor:
        y = inner(x.flip(1) if reverse else x)[0]
        return y[:, -1] if last else y.flip(1) if reverse else y

    return Apply(apply, module), [(tensor, module, name, torch.t) for tensor, name in names]


def _pad(layer: Any, sides: Any, sign: int = 1, mode: str = "constant") -> nn.Module:
    rows, columns = sides_of(ops.zeros(layer.input.shape), "", sides)
    amounts = [sign * amount for amount in (columns + rows if _images(layer) else columns)]
    value = getattr(layer, "value", 0) if mode == "constant" else None
    return _channels_first(layer, Apply(lambda x: functional.pad(x, amounts, mode.replace("edge", "replicate"), value)))


def _upsample(layer: Any) -> nn.Module:
    mode = layer.mode if _images(layer) else layer.mode.removeprefix("bi")
    corners = None if mode == "nearest" else layer.align_corners
    return _channels_first(layer, nn.Upsample(layer.output.shape[1:-1], mode=mode, align_corners=corners))


def _reshape(layer: Any) -> nn.Module:
    return _channels_last(layer, Apply(lambda x: x.reshape(len(x), *layer.output.shape[1:])))


def _global(reduce: Callable[..., torch.Tensor]) -> Callable[[Any], nn.Module]:
    return lambda _: Apply(lambda x: reduce(x, (2, 3) if x.ndim == 4 else 1))


def _local_response(layer: Any) -> nn.Module:
    return _channels_first(layer, nn.LocalResponseNorm(layer.size, layer.alpha, layer.beta, layer.k))


def _merge(combine: Callable[..., torch.Tensor], *parts: torch.Tensor) -> torch.Tensor:
    return functools.reduce(combine, parts)


_PLAIN: dict[type, Callable[[Any], nn.Module]] = {
    units.LeakyRelu: lambda layer: nn.LeakyReLU(layer.leak),
    units.Elu: lambda layer: nn.ELU(layer.alpha),
    units.Sigmoid: lambda _: nn.Sigmoid(),
    units.Tanh: lambda _: nn.Tanh(),
    units.Softplus: lambda _: nn.Softplus(),
    units.Silu: lambda _: nn.SiLU(),
    units.Mish: lambda _: nn.Mish(),
    units.Gelu: lambda _: nn.GELU(),
    units.Sinusoid: lambda _: Apply(torch.sin),
    units.Softmax: lambda layer: nn.Softmax(1 if _images(layer) else -1),
    units.Depooling: lambda layer: nn.MaxUnpool2d(**_window(layer.output_offset.owner)),
    units.Identity: _reshape,
    units.Flatten: _reshape,
    units.Reshape: _reshape,
    units.Pad: lambda layer: _pad(layer, layer.padding, mode=layer.mode),
    units.Crop: lambda layer: _pad(layer, layer.margin, -1),
    units.Upsample: _upsample,
    units.GlobalAvgPooling: _global(torch.mean),
    units.GlobalMaxPooling: _global(torch.amax),
    units.GlobalMinPooling: _global(torch.amin),
    units.LocalResponseNorm: _local_response,
    ConcatJoin: lambda layer: Apply(lambda *parts: torch.cat(parts, 1 if parts[0].ndim == 4 else -1)),
    MergeJoin: lambda layer: Apply(functools.partial(_merge, torch.add if layer.mode == "sum" else torch.mul)),
}
