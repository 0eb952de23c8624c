"""A tiny MLP and a small CNN of drawn sizes, with the same weights as our layers, an ONNX file, PyTorch and JAX."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.races.race import Draw, require
from veles_lite.units import Conv, Dataset, FullyConnected, Layer, MaxPooling, Relu, SoftmaxCrossEntropy, Training

NETS = "mlp", "cnn"


class SmallNet:
    """Convolutions of 3×3, each with ReLU and pooling, and then dense layers with ReLU between them."""

    def __init__(self, draw: Draw, kind: str) -> None:
        self._draw, self.classes = draw, draw.between(3, 10)
        if kind == "mlp":
            self.sample, self.filters = (draw.between(8, 40),), []
            self.widths = [draw.between(16, 64) for _ in range(draw.between(1, 2))]
        else:
            self.sample = draw.between(20, 32), draw.between(20, 32), int(draw.random.choice([1, 3]))
            self.filters, self.widths = [draw.between(6, 16), draw.between(12, 32)], [draw.between(32, 64)]
        self.weights: list[tuple[np.ndarray, np.ndarray]] = []
        """Each layer's weights and bias, in our layout."""
        shape = self.sample
        for filters in self.filters:
            self._draw_weights(3, 3, shape[2], filters)
            shape = shape[0] // 2, shape[1] // 2, filters
        self._pooled = shape
        for width in [*self.widths, self.classes]:
            self._draw_weights(int(np.prod(shape)), width)
            shape = (width,)

    def __str__(self) -> str:
        sizes = (
            "×".join(map(str, self.sample)),
            *(f"conv {count}" for count in self.filters),
            *self.widths,
            self.classes,
        )
        return " → ".join(map(str, sizes))

    def samples(self, count: int) -> np.ndarray:
        return self._draw.floats(count, *self.sample)

    def layers(self) -> list[Layer]:
        """New ones, which give logits. They have no weights yet."""
        layers: list[Layer] = []
        for filters in self.filters:
            layers += [Conv(filters, 3, padding=1), Relu(), MaxPooling(2)]
        for width in self.widths:
            layers += [FullyConnected(width), Relu()]
        return [*layers, FullyConnected(self.classes)]

    def fill(self, layers: list[Layer]) -> None:
        weighted = (layer for layer in layers if isinstance(layer, Conv | FullyConnected))
        for layer, (weights, bias) in zip(weighted, self.weights, strict=True):
            layer.weights.write(weights)
            layer.bias.write(bias)

    def snapshot(self) -> Path:
        data, layers = (self.samples(64), np.arange(64) % self.classes), self.layers()
        training = Training(Dataset(data, data), layers, SoftmaxCrossEntropy())
        training.initialize("numpy")
        self.fill(layers)
        training.save(path := Path("small.safetensors").resolve())
        return path

    def onnx_file(self) -> Path:
        """As PyTorch would export it, with a softmax. Its input, x, has the channels first."""
        require("onnx")
        import onnx
        from onnx import helper, numpy_helper

        nodes, constants = [], []

        def add(operator: str, *weights: np.ndarray, **attributes: Any) -> None:
            names = [f"weights{len(constants) + place}" for place in range(len(weights))]
            constants.extend(map(numpy_helper.from_array, weights, names))
            source = nodes[-1].output[0] if nodes else "x"
            nodes.append(helper.make_node(operator, [source, *names], [f"value{len(nodes)}"], **attributes))

        for place, (weights, bias) in enumerate(self.torch_weights()):
            if weights.ndim == 4:
                add("Conv", weights, bias, pads=[1] * 4)
                add("Relu")
                add("MaxPool", kernel_shape=[2, 2], strides=[2, 2])
                continue
            if self.filters and place == len(self.filters):
                add("Flatten")
            add("Gemm", weights, bias, transB=1)
            add("Relu" if place < len(self.weights) - 1 else "Softmax")
        x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", *self.sample[2:], *self.sample[:2]])
        y = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, ["batch", self.classes])
        graph = helper.make_graph(nodes, "small", [x], [y], constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        onnx.save(model, path := Path("small.onnx").resolve())
        return path

    def torch_weights(self) -> list[tuple[np.ndarray, np.ndarray]]:
        pairs = []
        for place, (weights, bias) in enumerate(self.weights):
            if self.filters and place == len(self.filters):  # it flattens with the channels first
                weights = weights.reshape(*self._pooled, -1).transpose(2, 0, 1, 3).reshape(weights.shape)
            pairs.append(((weights.transpose(3, 2, 0, 1) if weights.ndim == 4 else weights.T).copy(), bias.copy()))
        return pairs

    def _draw_weights(self, *shape: int) -> None:
        scale = float(np.prod(shape[:-1])) ** -0.5
        self.weights.append((scale * self._draw.floats(*shape), 0.1 * self._draw.floats(shape[-1])))


def channels_first(x: np.ndarray) -> np.ndarray:
    return x.transpose(0, 3, 1, 2).copy() if x.ndim == 4 else x


def torch_logits(torch: Any, weights: list[Any], x: Any) -> Any:
    functional = torch.nn.functional
    for matrix, bias in weights[:-1]:
        if matrix.ndim == 4:
            x = functional.max_pool2d(functional.conv2d(x, matrix, bias, padding=1), 2).relu()
        else:
            x = functional.linear(x.flatten(1), matrix, bias).relu_()
    return functional.linear(x, *weights[-1])


def jax_logits(jax: Any, weights: list[Any], x: Any) -> Any:
    for matrix, bias in weights[:-1]:
        if matrix.ndim == 4:
            x = jax.lax.conv_general_dilated(x, matrix, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.lax.reduce_window(x + bias, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        else:
            x = x.reshape(len(x), -1) @ matrix + bias
        x = jax.nn.relu(x)
    return x @ weights[-1][0] + weights[-1][1]
