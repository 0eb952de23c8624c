"""Writes the files beside it. It needs `pip install tensorflow-cpu tf2onnx`, which the tests don't."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from keras import layers


def attention(x):
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
    return layers.Dense(2)(layers.GlobalAveragePooling1D()(x))


def chain(*parts):
    return lambda x: keras.Sequential(parts)(x)


NETS = {
    "layer_norm": ((5,), chain(layers.Dense(6, "tanh"), layers.LayerNormalization(), layers.Dense(3, "softmax"))),
    "gru": ((None, 3), chain(layers.GRU(4, return_sequences=True), layers.GRU(3), layers.Dense(2))),
    "lstm": ((6, 3), chain(layers.Bidirectional(layers.LSTM(3)), layers.Dense(1, "sigmoid"))),
    "attention": ((5, 4), attention),
    "convnet": (
        (8, 8, 3),
        chain(
            layers.Rescaling(1 / 255),
            layers.Conv2D(4, 3, padding="same", activation="relu"),
            layers.LayerNormalization(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(3, "softmax"),
        ),
    ),
}

if __name__ == "__main__":
    random = np.random.default_rng(0)
    for name, (sample, body) in NETS.items():
        model = keras.Model(x := keras.Input(sample), body(x))
        model.set_weights([random.normal(0, 0.5, weights.shape) for weights in model.get_weights()])
        signature = [tf.TensorSpec((None, *sample), name="x")]
        path = Path(__file__).with_name(f"{name}.onnx")
        tf2onnx.convert.from_function(tf.function(model), signature, opset=15, output_path=str(path))
