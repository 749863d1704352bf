"""Fitting rankers by name, choosing among them, tuning and checkpoints."""
