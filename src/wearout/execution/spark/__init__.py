"""Running on Spark, with the same buckets and passes as on one machine."""
