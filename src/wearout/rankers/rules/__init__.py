"""Rankers that are simple rules, such as the click rate or a frequency cap."""
