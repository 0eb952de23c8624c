"""From an ONNX graph to layers."""
