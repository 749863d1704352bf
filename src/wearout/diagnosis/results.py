"""Everything that a diagnosis finds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from wearout.diagnosis.caps import CapAdvice
from wearout.diagnosis.curves import Curve, PositionCurve, Recovery
from wearout.diagnosis.item_fatigue import FastestWearing
from wearout.diagnosis.raw.breakdowns import Breakdown
from wearout.diagnosis.repetition import FatigueMetrics
from wearout.diagnosis.verdict import Verdict
from wearout.metrics.intervals import Estimate


@dataclass(frozen=True)
class Overview:
    rows: int
    users: int
    items: int
    impressions: int
    """Lists."""
    clicks: int
    start: str | None
    """ISO 8601, UTC."""
    end: str | None
    has_non_clicks: bool
    retention_days: float
    outsized_users: int = 0
    """Users who are left out of every figure, since they would decide it alone."""
    outsized_rows: int = 0
    simulated: bool = False
    """Whether wearout's own simulator made the log."""


@dataclass(frozen=True)
class Fatigue(Curve):
    """The curve of all users, and what follows from it."""

    verdict: Verdict | None = None
    """None for a log of clicks alone."""
    repeats: int = 0
    repeat_clicks: int = 0
    repeat_users: int = 0
    pooled: Estimate | None = None
    """The adjusted click rate of all repeats together, relative to a first view."""
    data_needed: float | None = None
    """With too little data: about how many times as many users would give a verdict."""
    by_user_group: dict[str, Curve] = field(default_factory=dict, repr=False)
    recovery: Recovery = field(default_factory=Recovery, repr=False)


@dataclass(frozen=True)
class ItemFatigue(Fatigue):
    adjusted_for: tuple[str, ...] = ()
    entangled: bool = False
    """Repeats come in step with the user's lists and categories, so the curve holds their fatigue too."""
    reshow_ratio: Estimate | None = None
    """R: how much likelier an item is to be shown again if its first view was clicked."""
    pooled_without_taste: float | None = None
    """If confounded: `pooled`, had the items that users dislike repeated no more than others."""
    understated: bool = False
    """The feed repeats what users like, and no `base_score` allows for it."""
    multipliers: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
    """The fitted fatigue by bin of earlier views (from one) and bin of time since the last."""


@dataclass(frozen=True)
class DiagnosisResults:
    log: Overview
    item_fatigue: ItemFatigue
    metrics: FatigueMetrics
    analyses: dict[str, Breakdown]
    """The raw curves, by name."""
    category_fatigue: Fatigue | None = None
    """By earlier views of the category's other items; likewise each of `group_fatigue`."""
    group_fatigue: dict[str, Fatigue] = field(default_factory=dict)
    clicks_lost: float | None = None
    """`metrics.clicks_lost` as a number of clicks."""
    position_bias: PositionCurve = field(default_factory=PositionCurve)
    caps: CapAdvice = field(default_factory=CapAdvice)
    fastest_wearing: FastestWearing = field(default_factory=FastestWearing)
    ranked_metrics: FatigueMetrics | None = None
    """Of the first `ranked_top` items in each of a ranker's lists, if some were given."""
    ranked_top: int | None = None
    sampled: str | None = None
    """Says so if it rests on a sample of the users, because the log has too many items for the memory."""


def plain(result: Any) -> Any:
    """A result as JSON data. A number that is not finite becomes null."""
    if is_dataclass(result):
        return {each.name: plain(getattr(result, each.name)) for each in fields(result)}
    if isinstance(result, Mapping):
        return {key: plain(value) for key, value in result.items()}
    if isinstance(result, tuple | list):
        return [plain(value) for value in result]
    if isinstance(result, float):
        return float(result) if math.isfinite(result) else None
    return result
