"""The names of the negative samplers, apart from NumPy so that the command's options can use them."""

from typing import Literal

Sampler = Literal["popularity", "uniform", "unseen-popularity", "unseen-uniform"]
"""Items are drawn by their number of clicks, or all alike. `unseen-` leaves out the user's own items."""
