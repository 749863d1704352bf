"""FRec's equations 1 to 9 made fast: Numba kernels for training on a CPU, and a graph for ONNX Runtime.

`models/frec.py` is the definition, and tests hold this package equal to it. The kernels work on tiles. A tile
is 16 histories of similar length, one in each lane of a SIMD vector, so that most padding is skipped and the
intermediate values stay in cache.
"""
