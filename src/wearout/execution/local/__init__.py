"""Partitions on one machine, in memory or spilled to disk."""
