"""Judging rankers against what a team serves today, in clicks."""
