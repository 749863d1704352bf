"""Comparing the arms of an A/B test, with users as the unit."""
