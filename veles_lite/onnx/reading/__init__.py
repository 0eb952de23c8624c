"""An ONNX graph as a network of built-in layers, if it is made of nothing else."""
