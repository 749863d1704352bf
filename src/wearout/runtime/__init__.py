"""Building blocks for every layer: compiled kernels, threads, partitions, progress and safe outputs."""
