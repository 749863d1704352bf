"""The one validated log, and the readers that produce it."""
