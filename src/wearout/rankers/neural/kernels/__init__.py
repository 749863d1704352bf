"""FRec made fast: equations 1 to 9 as compiled kernels for training on a CPU, and as a graph for scoring.

Histories of like length go through together, 16 to a *tile*, so that padding is skipped and a tile's work
stays in cache. `frec.py` is the definition; tests hold these kernels equal to it.
"""
