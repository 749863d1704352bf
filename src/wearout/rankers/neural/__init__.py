"""Neural rankers: FRec, its baselines, and the trainer that they share.

PyTorch trains the networks, and ONNX Runtime scores them. `ranker`, `baselines`, `settings` and `inference`
must not import PyTorch, so that a server can run without it. Nor may the modules of `training` that they
import.
"""
