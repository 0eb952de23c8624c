"""An operation graph as an ONNX graph."""
