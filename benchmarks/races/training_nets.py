"""The nets that races train: each kind of `veles-lite bench`, and some more, in drawn sizes."""

from collections.abc import Callable

from benchmarks.races.race import Draw
from veles_lite import benchmark
from veles_lite import units as u
from veles_lite.benchmark import Net
from veles_lite.units.networks.network import LayerLike
from veles_lite.workflows import char_gpt, fashion_vae

Drawn = tuple[Net, str]
"""A net, and its widths in words."""
NETS: dict[str, Callable[["Sizes"], Drawn]] = {}


class Sizes:
    """Half of the nets draw widths that fill vectors, and the others awkward ones."""

    def __init__(self, draw: Draw) -> None:
        self.near, self.between, self._step = draw.near, draw.between, int(draw.random.choice([2, 16]))

    def widths(self, *usual: int) -> list[int]:
        return [self.near(width, self._step) for width in usual]

    def image(self, side: int, channels: int, step: int = 1) -> tuple[int, int, int]:
        return self.near(side, step), self.near(side, step), channels


def drawn(draw: Draw, name: str) -> Drawn:
    """With all its sizes in words. A seed gives every race of this net the same sizes."""
    net, widths = NETS[name](Sizes(Draw(draw.options, name)))
    return net, f"{net.batch_size} of {'×'.join(map(str, net.sample))}; {widths}"


def _entered(function: Callable[[Sizes], Drawn]) -> Callable[[Sizes], Drawn]:
    NETS[function.__name__.replace("_", "-")] = function
    return function


def _text(widths: list[int]) -> str:
    return f"width{'s' if len(widths) > 1 else ''} {', '.join(map(str, widths))}"


@_entered
def mlp(sizes: Sizes) -> Drawn:
    widths = sizes.widths(512, 128, 32)
    return Net(sizes.near(32), (sizes.near(784, 28),), lambda: benchmark._perceptron(*widths), 100), _text(widths)


@_entered
def lenet(sizes: Sizes) -> Drawn:
    first, second, hidden = widths = sizes.widths(10, 16, 80)
    net = Net(sizes.near(64), sizes.image(28, 1), lambda: benchmark._classifier(first, second, 5, 0, hidden), 25)
    return net, _text(widths)


@_entered
def cnn(sizes: Sizes) -> Drawn:
    first, second, hidden = widths = sizes.widths(32, 64, 128)
    net = Net(sizes.near(128), sizes.image(28, 1), lambda: benchmark._classifier(first, second, 3, 1, hidden), 6)
    return net, _text(widths)


@_entered
def autoencoder(sizes: Sizes) -> Drawn:
    widths, batch = sizes.widths(16, 32), sizes.near(128)
    net = Net(batch, sizes.image(28, 1, 4), lambda: benchmark._autoencoder(*widths, 3, 1), 6, u.MeanSquaredError)
    return net, _text(widths)


@_entered
def vae(sizes: Sizes) -> Drawn:
    widths = sizes.widths(400, 20)
    net = Net(sizes.near(128), (784,), lambda: [*fashion_vae.layers(*widths)], 30, fashion_vae.Bernoulli)
    return net, _text(widths)


@_entered
def resnet(sizes: Sizes) -> Drawn:
    widths = sizes.widths(32, 64, 128)
    return Net(sizes.near(48), sizes.image(32, 3), lambda: benchmark._resnet(*widths), 2), _text(widths)


@_entered
def resnet18(sizes: Sizes) -> Drawn:
    return Net(sizes.between(4, 6), sizes.image(192, 3), benchmark._resnet18, 2), "ResNet-18"


@_entered
def unet(sizes: Sizes) -> Drawn:
    (width,), image = sizes.widths(32), sizes.image(112, 3, 16)
    return Net(2, image, lambda: [*benchmark._unet(width, 5), u.Conv(11, 1)], 2, per_pixel=True), _text([width])


@_entered
def separable(sizes: Sizes) -> Drawn:
    first, second, third = widths = sizes.widths(32, 64, 128)
    net = Net(sizes.near(64), sizes.image(32, 3), lambda: benchmark._separable(first, second, second, third, third), 5)
    return net, _text(widths)


def _three_blocks(sizes: Sizes, block: Callable[[int], LayerLike]) -> Drawn:
    (width,) = sizes.widths(64)

    def layers() -> list[LayerLike]:
        blocks = (block(width) for _ in range(3))
        return [u.Conv(width, 3, 2, 1), u.Relu(), *blocks, u.GlobalAvgPooling(), u.FullyConnected(10)]

    return Net(sizes.near(32), sizes.image(32, 3), layers, 3), _text([width])


def _normalized(filters: int, kernel: int = 1, groups: int = 1) -> LayerLike:
    return [u.Conv(filters, kernel, padding=kernel // 2, groups=groups, bias=False), u.BatchNorm()]


@_entered
def resnext(sizes: Sizes) -> Drawn:
    def block(width: int) -> LayerLike:
        grouped = _normalized(2 * width, 3, groups=width // 2)
        return [u.Residual(_normalized(2 * width), u.Relu(), grouped, u.Relu(), _normalized(width)), u.Relu()]

    return _three_blocks(sizes, block)


@_entered
def convnext(sizes: Sizes) -> Drawn:
    def block(width: int) -> LayerLike:
        depthwise = u.Conv(width, 7, padding=3, groups=width)
        return u.Residual(depthwise, u.LayerNorm(), u.Conv(4 * width, 1), u.Gelu(), u.Conv(width, 1))

    return _three_blocks(sizes, block)


@_entered
def mbconv(sizes: Sizes) -> Drawn:
    def block(width: int) -> LayerLike:
        depthwise = _normalized(4 * width, 5, groups=4 * width)
        return u.Residual(_normalized(4 * width), u.Silu(), depthwise, u.Silu(), _normalized(width))

    return _three_blocks(sizes, block)


def _on_sequences(sizes: Sizes, widths: list[int], layer: Callable[[int, int], LayerLike], steps: int) -> Drawn:
    """`layer` takes its place and its width."""
    time, features = sizes.near(50), sizes.near(40)

    def layers() -> list[LayerLike]:
        return [*(layer(place, width) for place, width in enumerate(widths)), u.FullyConnected(features)]

    return Net(sizes.near(64), (time, features), layers, steps), _text(widths)


@_entered
def lstm(sizes: Sizes) -> Drawn:
    return _on_sequences(sizes, sizes.widths(80, 40), lambda _, width: u.LSTM(width), 10)


@_entered
def wide_lstm(sizes: Sizes) -> Drawn:
    return _on_sequences(sizes, sizes.widths(512), lambda _, width: u.LSTM(width), 2)


@_entered
def gru(sizes: Sizes) -> Drawn:
    return _on_sequences(sizes, sizes.widths(128), lambda _, width: u.GRU(width), 8)


@_entered
def tcn(sizes: Sizes) -> Drawn:
    def dilated(place: int, width: int) -> LayerLike:
        return [u.Conv(width, 3, padding=2**place, dilation=2**place), u.Relu()]

    return _on_sequences(sizes, sizes.widths(64, 64, 64, 64), dilated, 12)


def _language_model(sizes: Sizes, batch: int, time: int, blocks: int) -> Drawn:
    tokens, width = sizes.near(65), 4 * sizes.widths(32)[0]
    net = Net(batch, (time,), lambda: [*char_gpt.layers(tokens, time, width, blocks, heads=4)], 2, tokens=tokens)
    return net, _text([width])


@_entered
def gpt(sizes: Sizes) -> Drawn:
    return _language_model(sizes, sizes.near(16), sizes.near(128), blocks=4)


@_entered
def long_gpt(sizes: Sizes) -> Drawn:
    return _language_model(sizes, 2, sizes.near(1024), blocks=2)


@_entered
def longest_gpt(sizes: Sizes) -> Drawn:
    return _language_model(sizes, sizes.between(1, 2), sizes.between(1920, 2048), blocks=2)


@_entered
def llama(sizes: Sizes) -> Drawn:
    tokens, head, hidden = sizes.near(65), *sizes.widths(32, 344)

    def block() -> LayerLike:
        gated = u.Merge([u.FullyConnected(hidden), u.Silu()], u.FullyConnected(hidden), mode="product")
        attention = u.Residual(u.RMSNorm(), u.MultiHeadAttention(4, causal=True, rotary=True))
        return [attention, u.Residual(u.RMSNorm(), gated, u.FullyConnected(4 * head))]

    def layers() -> list[LayerLike]:
        return [u.Embedding(tokens, 4 * head), *(block() for _ in range(3)), u.RMSNorm(), u.FullyConnected(tokens)]

    return Net(sizes.near(16), (sizes.near(128),), layers, 2, tokens=tokens), _text([4 * head, hidden])


@_entered
def vit(sizes: Sizes) -> Drawn:
    image, width = sizes.image(32, 3, 4), 4 * sizes.widths(32)[0]

    def layers() -> list[LayerLike]:
        patches = [u.Conv(width, 4, 4), u.Reshape((-1, width)), u.LearnedPositions(image[0] * image[1] // 16)]
        blocks = (u.TransformerBlock(4) for _ in range(4))
        return [*patches, *blocks, u.LayerNorm(), u.GlobalAvgPooling(), u.FullyConnected(10)]

    return Net(sizes.near(32), image, layers, 2), _text([width])
