"""Multi-head attention, and the transformer block."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from veles_lite import ops, settings
from veles_lite.errors import BadFormatError, blame
from veles_lite.ops import Value
from veles_lite.ops.graph import input_text
from veles_lite.units.layers.activations import gelu, gelu_tanh
from veles_lite.units.layers.holdings import uniform
from veles_lite.units.layers.layer import Layer
from veles_lite.units.layers.positions import require_sequences, rotated
from veles_lite.units.layers.randomness import dropped

ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu": lambda x: ops.maximum(x, 0),
}
_ROTARY_BASE = 10000.0


class AttentionBase(Layer):
    """Has the projections "query", "key", "value" and "output", each as NAME_weights and NAME_bias.

    The keys have no bias, since the softmax would cancel it.
    """

    NAME = "attention"
    _MAKES_WEIGHTS_LATE = True

    def __init__(self, heads: int, causal: bool, rotary: bool, name: str | None, force_numpy: bool) -> None:
        super().__init__(name=name, force_numpy=force_numpy)
        with blame(self):
            self.heads = settings.integer("heads", heads)
        self.causal, self.rotary = bool(causal), bool(rotary)

    def _attended(self, x: Value, context: Value, dropout: float) -> Value:
        features = require_sequences(x).shape[2]
        if features % self.heads:
            raise BadFormatError(f"the {features} features of its {input_text(x)} don't make {self.heads} heads.")
        q, k, v = (
            self._dense(name, source, features).reshape(*source.shape[:2], self.heads, -1).swapaxes(1, 2)
            for name, source in [("query", x), ("key", require_sequences(context)), ("value", context)]
        )
        if self.rotary:
            q, k = rotated(q, _ROTARY_BASE), rotated(k, _ROTARY_BASE)
        y = ops.attention(q, k, v, causal=self.causal, dropout=dropout * self.training)
        return self._dense("output", y.swapaxes(1, 2).reshape(x.shape), features)

    def _dense(self, name: str, x: Value, outputs: int) -> Value:
        weights = self.parameter(f"{name}_weights", (x.shape[2], outputs), init=uniform(1 / math.sqrt(x.shape[2])))
        return x @ weights if name == "key" else x @ weights + self.parameter(f"{name}_bias", outputs, init=0)


class MultiHeadAttention(AttentionBase):
    """Each step of (batch, time, features) attends to all steps, or with `causal` to those up to itself.

    `dropout` acts on the attention's weights. With `rotary`, queries and keys get `RotaryPositions`. The number of
    `heads` must divide the features.

    Examples:
        >>> MultiHeadAttention(heads=2, causal=True)(np.ones((2, 5, 8))).shape
        (2, 5, 8)
    """

    MAPPING = ("multi_head_attention",)

    def __init__(
        self,
        heads: int,
        *,
        causal: bool = False,
        rotary: bool = False,
        dropout: float = 0.0,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(heads, causal, rotary, name, force_numpy)
        with blame(self):
            self.dropout = settings.number("dropout", dropout, below=1)

    def forward(self, x: Value) -> Value:
        return self._attended(x, x, self.dropout)


class CrossAttention(AttentionBase):
    """It takes a dict. Each step of "x" attends to all steps of "context", whose length and features may differ.

    `heads` and `dropout` are as for `MultiHeadAttention`.

    Examples:
        >>> CrossAttention(heads=2)({"x": np.ones((2, 5, 8)), "context": np.ones((2, 9, 6))}).shape
        (2, 5, 8)
    """

    MAPPING = ("cross_attention",)

    def __init__(self, heads: int, *, dropout: float = 0.0, name: str | None = None, force_numpy: bool = False) -> None:
        super().__init__(heads, False, False, name, force_numpy)
        with blame(self):
            self.dropout = settings.number("dropout", dropout, below=1)

    def forward(self, x: Value, context: Value) -> Value:
        return self._attended(x, context, self.dropout)


class TransformerBlock(AttentionBase):
    """Self-attention, and then two dense layers, "up" to `hidden` features and "down". Each half adds to its input.

    `hidden` is four times the input's features by default. Each half has a layer norm, "attention_norm" and
    "dense_norm": with `norm="pre"` on its input, and with "post" on the sum. `dropout` acts on what a half adds, and
    `attention_dropout` on the attention's weights. With `layer_scale`, what a half adds is multiplied by trained
    factors that start at this number. `heads`, `causal` and `rotary` are as for `MultiHeadAttention`, and `epsilon` as
    for `LayerNorm`. The `activation` is "gelu", "gelu_tanh" or "relu".

    Examples:
        >>> TransformerBlock(heads=2, causal=True)(np.ones((2, 5, 8))).shape
        (2, 5, 8)
    """

    MAPPING = ("transformer_block",)
    NAME = "block"

    def __init__(
        self,
        heads: int,
        hidden: int | None = None,
        *,
        causal: bool = False,
        rotary: bool = False,
        norm: Literal["pre", "post"] = "pre",
        activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu",
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        layer_scale: float | None = None,
        epsilon: float = 1e-5,
        name: str | None = None,
        force_numpy: bool = False,
    ) -> None:
        super().__init__(heads, causal, rotary, name, force_numpy)
        with blame(self):
            self.hidden = None if hidden is None else settings.integer("hidden", hidden)
            self.norm = settings.choice("norm", norm, ("pre", "post"))
            self.activation = settings.choice("activation", activation, [*ACTIVATIONS])
            self.dropout = settings.number("dropout", dropout, below=1)
            self.attention_dropout = settings.number("attention_dropout", attention_dropout, below=1)
            self.layer_scale = None if layer_scale is None else settings.number("layer_scale", layer_scale)
            self.epsilon = settings.number("epsilon", epsilon, least=1e-30)

    def forward(self, x: Value) -> Value:
        x = self._half("attention", require_sequences(x), lambda x: self._attended(x, x, self.attention_dropout))
        return self._half("dense", x, self._feed_forward)

    def _feed_forward(self, x: Value) -> Value:
        hidden = ACTIVATIONS[self.activation](self._dense("up", x, self.hidden or 4 * x.shape[2]))
        return self._dense("down", hidden, x.shape[2])

    def _half(self, name: str, x: Value, branch: Callable[[Value], Value]) -> Value:
        def normalized(x: Value) -> Value:
            weights = self.parameter(f"{name}_norm_weights", x.shape[2], init=1)
            bias = self.parameter(f"{name}_norm_bias", x.shape[2], init=0)
            return ops.layer_norm(x, weights, bias, epsilon=self.epsilon)

        y = branch(normalized(x) if self.norm == "pre" else x)
        if self.layer_scale is not None:
            y = y * self.parameter(f"{name}_scale", x.shape[2], init=self.layer_scale)
        y = x + (dropped(y, self.dropout) if self.training and self.dropout else y)
        return y if self.norm == "pre" else normalized(y)
