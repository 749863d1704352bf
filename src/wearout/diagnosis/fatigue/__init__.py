"""Reads the findings from the fitted click model: curves, verdicts, trends, costs and what wears out."""
