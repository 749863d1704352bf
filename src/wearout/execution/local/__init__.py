"""Running on one machine: in memory, or with buckets spilled to disk."""
