"""Scoring with a saved network in ONNX Runtime, without PyTorch."""
