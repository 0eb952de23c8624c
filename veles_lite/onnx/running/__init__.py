"""Any ONNX graph, traced in `veles_lite.ops` for the shapes that it is given."""
