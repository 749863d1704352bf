"""Choosing the ranker that stands for production."""

from dataclasses import dataclass
from typing import Self

from wearout.data.log import Log
from wearout.evaluation.results import BaselineRole
from wearout.metrics.ranking import has_slates


@dataclass(frozen=True)
class Baseline:
    """The model that every gain is stated against."""

    label: str
    role: BaselineRole

    @classmethod
    def of(cls, log: Log, named: str | None = None) -> Self:
        """The `named` model, else `upstream`, else the logged order, else a stand-in."""
        if named is not None:
            return cls(named, "production")
        if not log.has_non_clicks:
            return cls("popular", "stand-in")
        if log.base_score is not None:
            return cls("upstream", "production")
        if log.position is not None and has_slates(log):
            return cls("logged", "production")
        return cls("ctr", "stand-in")
