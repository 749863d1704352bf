"""Switching a live `Reranker` to new models, except for those that rank recent events clearly worse."""
