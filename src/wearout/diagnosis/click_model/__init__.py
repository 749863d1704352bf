"""The Poisson regression that separates fatigue from position, user and item effects."""
