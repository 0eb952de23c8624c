"""One sample and many samples through a small model, from numpy to numpy, by each interface."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from benchmarks.races import peers
from benchmarks.races.race import Draw, Lineup, Peer, Target, Way, Work, peer, race
from benchmarks.races.small_nets import NETS, SmallNet, channels_first, jax_logits, torch_logits
from veles_lite import jit
from veles_lite.units import Sequential, Softmax, load_model

INTERFACES = "predict", "onnx-predict", "onnx-run", "jit", "layer"


def ours(net: SmallNet, interface: str, x: np.ndarray) -> Work:
    if interface == "predict":
        return partial(load_model(net.snapshot(), "cpu").predict, x)
    if interface == "onnx-predict":
        return partial(load_model(net.onnx_file(), "cpu").predict, channels_first(x))
    if interface == "onnx-run":
        model, feed = load_model(net.onnx_file(), "cpu"), {"x": channels_first(x)}
        return lambda: next(iter(model.run(feed).values()))
    layers = net.layers()
    network = Sequential(*layers, Softmax())
    network(x[:1], "cpu")
    net.fill(layers)
    if interface == "layer":
        return partial(network, x)
    function = jit(lambda x: network(x), device="cpu")
    return lambda: np.asarray(function(x))


@peer("PyTorch", "torch")
def pytorch(net: SmallNet, pieces: list[np.ndarray]) -> Iterator[Way]:
    import torch

    torch.set_grad_enabled(False)
    weights = [tuple(map(torch.from_numpy, pair)) for pair in net.torch_weights()]
    pieces = [piece.transpose(0, 3, 1, 2) if piece.ndim == 4 else piece for piece in pieces]  # as channels_last
    traced = torch.jit.trace(lambda x: torch_logits(torch, weights, x).softmax(1), torch.from_numpy(pieces[0]))
    yield from peers.on_torch_threads(partial(joined, lambda x: traced(torch.from_numpy(x)).numpy(), pieces), "traced")


def joined(predict: Callable[[np.ndarray], np.ndarray], pieces: list[np.ndarray]) -> np.ndarray:
    return predict(pieces[0]) if len(pieces) == 1 else np.concatenate([*map(predict, pieces)])


def whole_batch_peers(net: SmallNet, x: np.ndarray) -> list[Peer]:
    in_jax = peers.jax(lambda jax, x: jax.nn.softmax(jax_logits(jax, net.weights, x)), x)
    return [*peers.runtimes(net.onnx_file(), {"x": channels_first(x)}), in_jax]


@race(Target(1, "onnxruntime"), net=NETS, interface=INTERFACES)
def one_sample(draw: Draw, net: str, interface: str) -> Lineup:
    small = SmallNet(draw, net)
    x = small.samples(1)
    return Lineup(str(small), ours(small, interface, x), [*whole_batch_peers(small, x), pytorch(small, [x])])


@race(Target(1.5), net=NETS, interface=INTERFACES)
def many_samples(draw: Draw, net: str, interface: str) -> Lineup:
    small = SmallNet(draw, net)
    count, size = (draw.near(100_000), 4096) if net == "mlp" else (draw.near(1000), 64)
    x, starts = small.samples(count), range(size, count, size)
    pieces = np.split(channels_first(x), starts)  # whose activations stay in the cache

    def in_pieces(run: Callable[[peers.Feed], np.ndarray]) -> np.ndarray:
        return joined(lambda piece: run({"x": piece}), pieces)

    file, mode = small.onnx_file(), f"batches of {size}"
    rivals = [runtime(file, in_pieces, mode, peers.ALL_CORES) for runtime in (peers.onnxruntime, peers.openvino)]
    rivals += [*whole_batch_peers(small, x), pytorch(small, np.split(x, starts))]
    return Lineup(f"{count:,} of {small}", ours(small, interface, x), rivals)
