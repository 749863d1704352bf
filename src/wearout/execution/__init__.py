"""Running jobs on logs of any size, by cutting them into buckets of whole users on disk or on Spark."""
