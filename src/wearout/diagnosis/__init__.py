"""Finds whether users tire, of what, where, and what it costs. `pipeline` is the way in."""
