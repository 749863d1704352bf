"""One partition's impressions as the click model reads them: small integer codes, kept for every pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import MINUTE
from wearout.diagnosis.click_model.design import Design
from wearout.diagnosis.click_model.factors import ITEM_AGES, TENURES, adjustment_sizes
from wearout.diagnosis.exposure import Histories, Timeline
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.plan import Plan
from wearout.runtime.draws import sampled
from wearout.runtime.partitions import Partitions

PERIODS_JOINED = 6
"""Fits within users' histories have fewer clicks to go on, so each of their periods joins this many."""


@dataclass(frozen=True, eq=False)
class ModelRows:
    """The arrays have one entry for each impression, in the order of a `Log`, unless noted."""

    timeline: Timeline
    user_keys: np.ndarray
    """One for each user."""
    clicked: np.ndarray
    surface: np.ndarray
    combination: np.ndarray
    """The flat index in the plan's grid of segments."""
    period: np.ndarray
    """The index among the plan's item periods."""
    adjustments: dict[str, np.ndarray]
    """The level of each factor that is only held equal, counted across surfaces."""
    long_period: np.ndarray
    """A number that `PERIODS_JOINED` consecutive periods of an item share."""
    histories: dict[str, Histories]
    """By the key's name; so are `states`."""
    states: dict[str, np.ndarray]
    outcomes: dict[str, np.ndarray]

    @classmethod
    def of(cls, rows: Impressions) -> "ModelRows":
        log, plan = rows.log, rows.plan
        sizes, period = adjustment_sizes(plan), plan.periods.find(rows.item_index, log.time)

        def on_surface(codes: np.ndarray, size: int) -> np.ndarray:
            return rows.surface * np.int16(size) + np.where(codes < 0, np.int16(size - 1), codes)

        codes = _adjustment_codes(rows)
        return cls(
            timeline=rows.timeline,
            user_keys=log.user[rows.offsets[:-1]].keys(),
            clicked=log.clicked,
            surface=rows.surface,
            combination=np.ravel_multi_index(rows.segment_codes, plan.segments.shape).astype(np.int16),
            period=period,
            adjustments={name: on_surface(codes[name], size) for name, size in sizes.items()},
            long_period=plan.periods.joined(PERIODS_JOINED)[period],
            histories=rows.histories,
            states=rows.states,
            outcomes={name: np.nan_to_num(column) for name, column in log.outcomes.items()},
        )

    def __len__(self) -> int:
        return len(self.clicked)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        """One value for each user, repeated for each of their rows."""
        return np.repeat(values, np.diff(self.timeline.user_offsets))

    def users_of(self, histories: Histories) -> np.ndarray:
        """The key of each history's user."""
        first_rows = histories.rows[histories.offsets[:-1]]
        return self.user_keys[np.searchsorted(self.timeline.user_offsets, first_rows, "right") - 1]

    def of_users(self, users: np.ndarray) -> "ModelRows":
        """The rows of the masked users."""
        if users.all():
            return self
        kept, timeline = self.by_user(users), self.timeline
        rows, renumbered = np.flatnonzero(kept), np.cumsum(kept, dtype=np.int32) - np.int32(1)
        histories = {name: each.take(kept[each.rows]) for name, each in self.histories.items()}
        offsets = np.append(0, np.cumsum(np.diff(timeline.user_offsets)[users]))

        def picked(columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            return {name: column[rows] for name, column in columns.items()}

        return ModelRows(
            timeline=Timeline(
                offsets, timeline.time[rows], timeline.slate[rows], timeline.item[rows], timeline.coarse_clock
            ),
            user_keys=self.user_keys[users],
            clicked=self.clicked[rows],
            surface=self.surface[rows],
            combination=self.combination[rows],
            period=self.period[rows],
            adjustments=picked(self.adjustments),
            long_period=self.long_period[rows],
            histories={name: replace(each, rows=renumbered[each.rows]) for name, each in histories.items()},
            states=picked(self.states),
            outcomes=picked(self.outcomes),
        )

    def design(
        self,
        strata: Histories,
        events: np.ndarray,
        factors: Sequence[tuple[np.ndarray, int]],
        cell: np.ndarray,
    ) -> Design:
        """A design with one stratum for each history. The other arguments have one value for each entry."""
        return Design.of(self.users_of(strata), strata.offsets, events, factors, cell)


def smaller_sample(rows: Partitions[ModelRows], share: float, size: int) -> Partitions[ModelRows]:
    """About `size` rows, and at least 100 users, from those of a `sampled` share of the log's users."""
    counts = rows.reduce(lambda part: np.array([len(part), len(part.user_keys)]))
    kept = float((np.array([size, 100]) / np.maximum(counts, 1)).max())
    return rows.map(lambda part: part.of_users(sampled(part.user_keys, share * kept))) if kept < 0.7 else rows


def adjustment_levels(
    plan: Plan, adjustments: dict[str, np.ndarray], rows: np.ndarray
) -> list[tuple[np.ndarray, int]]:
    """Some rows' levels of each adjustment, and how many levels it has."""
    surfaces = len(plan.segments.surfaces)
    return [(adjustments[name][rows], surfaces * size) for name, size in adjustment_sizes(plan).items()]


def _minutes(durations: np.ndarray) -> np.ndarray:
    return durations.astype(np.float32) / np.float32(MINUTE)


def _adjustment_codes(rows: Impressions) -> dict[str, np.ndarray]:
    log, plan = rows.log, rows.plan
    codes = {
        "item age": ITEM_AGES(rows.item_age),
        "slate size": rows.by_slate(plan.slate_sizes(rows.slate_sizes)),
        "time since the user's first visit": TENURES(
            _minutes(log.time - rows.by_user(log.time[rows.offsets[:-1]]))
        ),
    }
    if log.position is not None:
        codes["position"] = plan.positions(log.position)
    if log.base_score is not None:
        codes["base_score"] = np.empty(len(log), np.int16)
        for surface, bins in enumerate(plan.base_scores):
            on_surface = rows.surface == surface
            codes["base_score"][on_surface] = bins(log.base_score[on_surface])
    return codes
