"""Logs larger than memory: buckets of whole users, and the passes that need all of them."""
