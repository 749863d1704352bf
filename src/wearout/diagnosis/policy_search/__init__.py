"""Finds the few rules that gain most over production, by replaying the end of the log under each."""
