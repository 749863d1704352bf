"""The click model: which effects it has, and which of them apply to each row.

    click rate = user x item in a stretch of time x item age x position x list size x upstream score
                 x the user's earlier lists x item fatigue x category fatigue x the fatigue of each group

A fatigue factor has one level for a first view, then one for each user group, number of earlier views and
recency, and a last one for rows that lack the label. An item's recency is the time since its last view. That
of a category or a group also tells how many views it had in the last two hours.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.bins import GAPS, VIEWS, WIDER_VIEWS, counts, durations
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.prior import LowRank
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.plan import Plan
from wearout.metrics.groups import GROUP_NAMES

VIEW_LEVELS = len(VIEWS) - 1

_RECENT_MINUTES, _RECENT_VIEWS = 120, counts(1, 2, 3, 5, 8, 13, 21)
_SHORT_GAPS = GAPS.starts.index(_RECENT_MINUTES)
ITEM_GAPS = np.arange(len(GAPS))
WIDER_GAPS = np.concatenate([np.repeat(np.arange(_SHORT_GAPS), len(_RECENT_VIEWS)), ITEM_GAPS[_SHORT_GAPS:]])
"""The bin of `GAPS` that each recency lies in."""

# A cell's own effect holds the item's age at its start. What is left is ageing within a long cell.
_AGES_AT_START = durations(120, 720, 2880, 10_080)
_TIMES_INTO_CELL = durations(*(30 * 2**step for step in range(11)))
# Users who click less as a visit wears on, or once they are no longer new, tire of no item in particular.
_EARLIER_LISTS, _LISTS_IN_VISIT = counts(0, 1, 2, 4, 10, 30), counts(0, 1, 2, 3, 5, 9, 17)
_VISIT_GAP_MINUTES = 30
_ADJUSTMENTS = {
    "position": "position",
    "list_size": "list size",
    "base_score": "base_score",
    "age": "item age",
    "visit": "the user's earlier lists",
}


@dataclass(frozen=True, eq=False)
class Exposures:
    """What later passes keep of a bucket: the click model's rows, and how they follow one another."""

    design: Design
    time: np.ndarray
    previous: np.ndarray
    """The row of the item's last view, or -1."""
    clicked_before: np.ndarray

    def of_users(self, users: np.ndarray) -> "Exposures":
        """The rows of the masked users."""
        if users.all():
            return self
        rows = self.design.by_user(users)
        renumbered = np.append(np.cumsum(rows, dtype=np.int32), np.int32(0)) - np.int32(1)
        previous = renumbered[self.previous[rows]]
        return Exposures(self.design.take(rows), self.time[rows], previous, self.clicked_before[rows])


@dataclass(frozen=True, eq=False)
class ClickModel:
    plan: Plan
    rivals: bool = True
    """Whether the fatigue of categories and groups, and the user's earlier lists, may explain a fall."""

    @cached_property
    def wider(self) -> tuple[str, ...]:
        """The columns, besides the item, that users may tire of."""
        contents = self.plan.contents
        return tuple(dict.fromkeys((*({"category"} & contents.columns), *contents.groups)))

    @cached_property
    def adjustments(self) -> dict[str, int]:
        """The factors that are only held equal, and their levels. The last level is for missing values."""
        plan = self.plan
        sizes = (
            *map(len, (plan.positions, plan.list_sizes, plan.base_scores)),
            len(_AGES_AT_START) * len(_TIMES_INTO_CELL),
            len(_EARLIER_LISTS) * len(_LISTS_IN_VISIT),
        )
        return {name: size + 1 for name, size in zip(_ADJUSTMENTS, sizes, strict=True) if size > 1}

    @property
    def adjusted_for(self) -> tuple[str, ...]:
        return (
            "user",
            "item and time",
            *(_ADJUSTMENTS[name] for name in self.adjustments if self.rivals or name != "visit"),
        )

    @cached_property
    def covariances(self) -> list[LowRank]:
        """Weak priors on the log effects. They steady thin levels, and count for a few clicks at most."""
        rival = 1 if self.rivals else 1e-8
        wider = [_fatigue_covariance(WIDER_GAPS).times(rival)] * len(self.wider)
        adjustments = (
            LowRank.covariance(np.full(size, 0.1 * rival if name == "visit" else 1.0))
            for name, size in self.adjustments.items()
        )
        return [_fatigue_covariance(ITEM_GAPS), *wider, *adjustments]

    def column(self, adjustment: str) -> int:
        """An adjustment's place among the factors. The item's fatigue comes first, then the `wider` ones."""
        return 1 + len(self.wider) + list(self.adjustments).index(adjustment)

    def levels(self, column: int) -> slice:
        """The numbers of a factor's effects."""
        start = sum(map(len, self.covariances[:column]))
        return slice(start, start + len(self.covariances[column]))

    def exposures(self, rows: Impressions) -> tuple[Exposures, tuple[np.ndarray, ...]]:
        """A bucket's rows for the model, and for each fatigue factor the `_tallies` of its raw clicks."""
        log, group = rows.log, rows.by_user(rows.user_group.astype(np.int16))
        states = [(rows.views, rows.gap)]
        columns = [_fatigue_level(group, rows.views, rows.gap, len(ITEM_GAPS))]
        for name in self.wider:
            # Without the item's own views, so that a category of one item is no rival to the item's fatigue.
            past = rows.wider(name)
            views = WIDER_VIEWS(np.maximum(past["views_before"] - rows.item["views_before"], 0))
            gap = GAPS(past["time_since_last_view"])
            recent = np.maximum(_RECENT_VIEWS(rows.recent_views(name, _RECENT_MINUTES)), 0) * (
                gap < _SHORT_GAPS
            )
            recency = np.searchsorted(WIDER_GAPS, ITEM_GAPS).astype(np.int16)[gap] + recent
            states.append((views, gap))
            columns.append(_fatigue_level(group, views, recency, len(WIDER_GAPS)))
        plan = self.plan
        cell = plan.cells.find(rows.item_place, log.time)
        into_cell = (log.time - plan.cells.start_time(cell)).astype(np.float32) / np.float32(MINUTE)
        age_at_start = _AGES_AT_START(np.maximum(rows.item_age - into_cell, 0))
        codes = {
            "list_size": rows.by_list(plan.list_sizes(rows.list_sizes)),
            "visit": rows.by_list(_visit_levels(rows)),
            "age": age_at_start * len(_TIMES_INTO_CELL) + _TIMES_INTO_CELL(into_cell),
        }
        for name, bins in (("position", plan.positions), ("base_score", plan.base_scores)):
            if name in self.adjustments:
                codes[name] = bins(getattr(log, name))
        columns += [
            np.where(codes[name] < 0, np.int16(size - 1), codes[name])
            for name, size in self.adjustments.items()
        ]
        factors = list(zip(columns, map(len, self.covariances), strict=True))
        design = Design.of(log.user[rows.offsets[:-1]].keys(), rows.offsets, log.clicked, factors, cell)
        kept = Exposures(design, log.time, rows.previous, rows.item["clicks_before"] > 0)
        return kept, tuple(_tallies(rows, views, gap) for views, gap in states)


def _visit_levels(rows: Impressions) -> np.ndarray:
    """One for each list."""
    lists = np.arange(len(rows.list_sizes))
    earlier, in_visit = (
        lists - np.maximum.accumulate(lists * starts)
        for starts in (np.isnan(rows.list_gaps), ~(rows.list_gaps < _VISIT_GAP_MINUTES))
    )
    return _EARLIER_LISTS(earlier) * len(_LISTS_IN_VISIT) + _LISTS_IN_VISIT(in_visit)


def _fatigue_level(group: np.ndarray, views: np.ndarray, recency: np.ndarray, recencies: int) -> np.ndarray:
    """The level for a user group, a bin of earlier views (-1 without a label) and a recency."""
    level = 1 + (group * VIEW_LEVELS + views - 1) * recencies + recency
    return np.where(views > 0, level, (views < 0) * np.int16(len(GROUP_NAMES) * VIEW_LEVELS * recencies + 1))


def _tallies(rows: Impressions, views: np.ndarray, gap: np.ndarray) -> np.ndarray:
    """Moments [user group, cell, 6]. The cells are the bins of views, those of `GAPS`, then all repeats."""
    first = views <= 0
    cuts = (
        (views, len(VIEWS)),
        (np.where(first, np.int16(-1), gap), len(GAPS)),
        (-first.astype(np.int16), 1),
    )
    return np.concatenate([rows.tally(*cut) for cut in cuts], axis=1)


def _fatigue_covariance(gaps: np.ndarray) -> LowRank:
    """Levels that share a user group, a number of views or a recency are expected to be alike."""
    shape = len(GROUP_NAMES), VIEW_LEVELS, len(gaps)
    group, views, recency = (
        np.eye(n)[axis.ravel()] for n, axis in zip(shape, np.indices(shape), strict=True)
    )
    shared = np.column_stack([np.full(len(group), 2.0), views, recency / 2, group / 2])
    # The first level and the last stand alone.
    variances = np.pad(np.full(len(group), 0.05), 1, constant_values=4)
    return LowRank.covariance(variances, np.pad(shared, ((1, 1), (0, 0))))
