"""Files and in-memory tables as batches of raw columns. Nothing here knows what a column means."""
