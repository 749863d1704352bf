"""The Poisson regressions that separate fatigue from position, user, item and taste. Start at `model`."""
