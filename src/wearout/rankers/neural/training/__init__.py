"""Training a network with PyTorch, and exporting it to ONNX."""
