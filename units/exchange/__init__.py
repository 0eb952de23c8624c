"""Models from and for other programs: ONNX, and pretrained weights."""
