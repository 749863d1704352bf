"""Everything that a diagnosis finds. The fields are the keys of `diagnosis.json`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from wearout.diagnosis.caps import CapAdvice
from wearout.diagnosis.fatigue.cost import OutcomePoint
from wearout.diagnosis.fatigue.curves import Curve, PositionCurve, Recovery
from wearout.diagnosis.fatigue.members import Wear, WearLists
from wearout.diagnosis.fatigue.trend import Trend
from wearout.diagnosis.log_counts import NearDuplicates
from wearout.diagnosis.policy_search.results import PolicyAdvice
from wearout.diagnosis.raw.breakdowns import Breakdown
from wearout.diagnosis.repetition import FatigueMetrics
from wearout.diagnosis.verdict import Verdict
from wearout.metrics.intervals import Estimate


@dataclass(frozen=True)
class Overview:
    """The size and span of the log."""

    rows: int
    users: int
    items: int
    impressions: int
    """The number of slates, that is, of distinct `impression_id`s."""
    clicks: int
    start: str | None
    """ISO 8601, UTC."""
    end: str | None
    has_non_clicks: bool
    retention_days: float
    outsized_users: int = 0
    """Outliers such as bots, who are left out of every figure because they would decide it alone."""
    outsized_rows: int = 0
    simulated: bool = False
    """Whether wearout's own simulator made the log."""
    forgotten_repeats: int = 0
    """Rows whose user last saw the item longer ago than the retention. They count as first impressions."""
    clock_minutes: float | None = None
    """The resolution of the log's times if it is coarse: 1440 for dates alone."""
    triggered_surfaces: tuple[str, ...] = ()
    """The surfaces whose slates mostly follow from a click, such as a related carousel."""
    share_fitted: float = 1.0
    """The share of users that the click model was fitted on. Counts and raw rates are always of all users."""


@dataclass(frozen=True)
class Fatigue(Curve):
    """One key's fatigue, in the whole log or in one segment: its curve, and what follows from it."""

    verdict: Verdict | None = None
    """None for a log of clicks alone."""
    repeats: int = 0
    repeat_clicks: int = 0
    repeat_users: int = 0
    pooled: Estimate | None = None
    """The clicks on all repeats, over those expected without this key's effect.

    The interval includes the doubt about selection."""
    across_users: Estimate | None = None
    """`pooled` by comparing across users alone. The feed's knowledge of taste biases it."""
    within_users: Estimate | None = None
    """`pooled` by comparing within each user's history of one value. None where that is not possible."""
    clicks_drive_exposure: bool = False
    """Whether clicks decide much of what is shown here, so that neither comparison can be fully trusted."""
    data_needed: float | None = None
    """With too little data: about how many times as many users would give a verdict, if any number would."""
    clicks_lost: Estimate | None = None
    """The number of clicks that the repeats would have had without this key's effect, less those they had."""
    outcomes_lost: dict[str, Estimate] = field(default_factory=dict)
    """The same for each outcome that follows a click, such as revenue."""
    outcomes_by_exposure: dict[str, tuple[OutcomePoint, ...]] = field(default_factory=dict, repr=False)
    """Associations only: each outcome, and `not_returning`, by exposure. For the log and its surfaces."""
    trend: Trend | None = None
    """This field and those below are for the whole log only."""
    fastest_wearing: tuple[Wear, ...] = ()
    """For the category and groups: the values whose other items tire users most."""
    wanted_again: tuple[Wear, ...] = ()
    by_user_group: dict[str, Curve] = field(default_factory=dict, repr=False)
    recovery: Recovery = field(default_factory=Recovery, repr=False)


@dataclass(frozen=True)
class ItemFatigue(Fatigue):
    """The whole log's fatigue with the same item."""

    adjusted_for: tuple[str, ...] = ()
    entangled: bool = False
    """Whether repeats come in step with the other keys, so that the curve holds their fatigue too."""
    reshow_ratio: Estimate | None = None
    """How much likelier an item is to be shown again if its first impression was clicked."""
    pooled_without_taste: float | None = None
    """If clicked items are withdrawn: `pooled`, had disliked items repeated no more than others."""
    understated: bool = False
    """Whether the feed repeats what users like, and the log is too thin to allow for it."""
    multipliers: tuple[tuple[float, ...], ...] = field(default=(), repr=False)
    """The fitted fatigue by bin of earlier impressions (from one) and bin of time since the last."""


@dataclass(frozen=True)
class SegmentResults:
    """The findings for one surface, week or `--by` value. Exposure is still counted over the whole log."""

    rows: int
    clicks: int
    item_fatigue: Fatigue
    category_fatigue: Fatigue | None
    volume_fatigue: Fatigue
    group_fatigue: dict[str, Fatigue]
    clicks_lost_to_all: Estimate | None
    position_bias: PositionCurve
    """For a surface only."""


@dataclass(frozen=True)
class DiagnosisResults:
    log: Overview
    item_fatigue: ItemFatigue
    metrics: FatigueMetrics
    analyses: dict[str, Breakdown] = field(repr=False)
    """The raw curves, by name."""
    category_fatigue: Fatigue | None = None
    """By earlier impressions of the category's other items; likewise each of `group_fatigue`."""
    group_fatigue: dict[str, Fatigue] = field(default_factory=dict)
    volume_fatigue: Fatigue | None = None
    """By the number of slates that the user had on the same surface in the last three days."""
    segments: dict[str, dict[str, SegmentResults]] = field(default_factory=dict)
    """By column (`surface`, each `--by`, and `week`), then by value."""
    clicks_lost: float | None = None
    """The number of clicks lost to item fatigue."""
    clicks_lost_to_all: Estimate | None = None
    """The number lost to all the keys whose interval lies under 1; None if there is no such key."""
    position_bias: PositionCurve = field(default_factory=PositionCurve)
    """On the surface that has most impressions."""
    policy: PolicyAdvice = field(default_factory=PolicyAdvice)
    """The rules that gain most, over all keys and segments."""
    caps: CapAdvice = field(default_factory=CapAdvice)
    """Plain caps on the item, for all surfaces."""
    fastest_wearing: WearLists = field(default_factory=WearLists)
    wanted_again: WearLists = field(default_factory=WearLists)
    """Favourites, whose repeats do clearly better than first impressions. `pooled` includes them."""
    near_duplicates: NearDuplicates | None = None
    """None unless the key `similar` comes from embeddings."""
    ranked_metrics: FatigueMetrics | None = None
    """Of the first `ranked_top` items in each of a ranker's slates, if some were given."""
    ranked_top: int | None = None
    sampled: str | None = None
    """A note, if the log has too many items for the memory and only a sample of its users was diagnosed."""


def by_key(results: DiagnosisResults | SegmentResults) -> dict[str, Fatigue]:
    """Each key's fatigue under the name that a policy rule gives the key. Volume is `user`."""
    named = {"item": results.item_fatigue, **results.group_fatigue}
    wider = {"category": results.category_fatigue, "user": results.volume_fatigue}
    return named | {name: fatigue for name, fatigue in wider.items() if fatigue}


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
