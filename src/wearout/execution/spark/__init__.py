"""The same buckets and passes as in `spill`, on Spark."""
