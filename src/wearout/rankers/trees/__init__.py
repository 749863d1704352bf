"""Rankers made of gradient-boosted trees."""
