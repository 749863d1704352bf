"""Raw sums by exposure to each key: the sample sizes and unadjusted rates that go beside the model's."""

from dataclasses import dataclass

import numpy as np

from wearout.data.log import DAY
from wearout.diagnosis.bins import GAPS, VIEWS
from wearout.diagnosis.exposure import STATE_GAPS, STATE_VIEWS
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.log_counts import SESSION_GAP
from wearout.metrics.fatigue import user_sums

NOT_RETURNING = "not_returning"
"""The name of an outcome that every log has: the user did not come again within `RETURN_DAYS`."""
RETURN_DAYS = 7


@dataclass(frozen=True, eq=False)
class SplitTallies:
    """For one key and one way to split the log, moments as `metrics.intervals` defines them."""

    by_views: np.ndarray
    """Of clicks: [segment, bin of earlier impressions, 6]."""
    repeats: np.ndarray
    """Of clicks on all repeats: [segment, 6]."""
    outcomes: dict[str, np.ndarray]
    """Of each outcome, in the shape of `by_views`. Only the whole log and its surfaces have them."""


@dataclass(frozen=True, eq=False)
class KeyTallies:
    whole: SplitTallies
    """The whole log, as a single segment."""
    by_user_group: SplitTallies
    by_segment: dict[str, SplitTallies]
    by_gap: np.ndarray
    """The moments of clicks on repeats, by bin of the time since the last impression."""


def tally_keys(rows: Impressions) -> dict[str, KeyTallies]:
    """One partition's tallies for each key."""
    segments = rows.plan.segments
    outcomes = {name: np.nan_to_num(column) for name, column in rows.log.outcomes.items()} | _not_returning(
        rows
    )
    codes = dict(zip(segments.axis_names, rows.segment_codes, strict=True)) | {"surface": rows.surface}

    def moments(
        segment: np.ndarray, count: int, views: np.ndarray, values: np.ndarray | None = None
    ) -> np.ndarray:
        """[user group, segment, bin, 6]. Rows without a value for the key or the outcome are left out."""
        cell = np.where(views < 0, views, segment * np.int16(len(VIEWS)) + views)
        if values is not None:
            cell[np.isnan(values)] = -1
        return rows.tally(cell, count * len(VIEWS), values).reshape(-1, count, len(VIEWS), 6)

    def split(segment: np.ndarray, count: int, views: np.ndarray, with_outcomes: bool) -> SplitTallies:
        """With a leading axis of user groups."""
        return SplitTallies(
            moments(segment, count, views),
            rows.tally(np.where(views > 0, segment, np.int16(-1)), count),
            {
                name: moments(segment, count, views, values)
                for name, values in outcomes.items()
                if with_outcomes
            },
        )

    tallies = {}
    for name, states in rows.states.items():
        views = STATE_VIEWS[states]
        whole = split(np.zeros_like(views), 1, views, with_outcomes=True)
        tallies[name] = KeyTallies(
            whole=_over_user_groups(whole),
            by_user_group=SplitTallies(whole.by_views[:, 0], whole.repeats[:, 0], {}),
            by_segment={
                column: _over_user_groups(split(codes[column], len(labels), views, column == "surface"))
                for column, labels in segments.reported().items()
            },
            by_gap=rows.tally(STATE_GAPS[states], len(GAPS)).sum(0),
        )
    return tallies


def _over_user_groups(split: SplitTallies) -> SplitTallies:
    outcomes = {name: moments.sum(0) for name, moments in split.outcomes.items()}
    return SplitTallies(split.by_views.sum(0), split.repeats.sum(0), outcomes)


def _not_returning(rows: Impressions) -> dict[str, np.ndarray]:
    """1 for a row whose user made no later visit in time, and NaN for one too near the log's end to tell."""
    start, end = rows.plan.span
    if end - start <= RETURN_DAYS * DAY:
        return {}
    firsts = rows.slate_offsets[:-1]
    time, user = rows.log.time[firsts], rows.log.user.codes[firsts]
    came = rows.plan.segments.visited[rows.surface[firsts]] | (
        user_sums(rows.slate_offsets, rows.log.clicked) > 0
    )
    # Users are laid end to end on one clock in minutes, so that one search finds every slate's next visit.
    minute, horizon = 60 * 10**6, RETURN_DAYS * 1440
    clock = user.astype(np.int64) * ((end - start) // minute + 2 * horizon) + (time - start) // minute
    visits = np.append(clock[came], np.iinfo(np.int64).max)
    wait = visits[np.searchsorted(visits, clock + SESSION_GAP // minute, "right")] - clock
    gone = np.where(time > end - RETURN_DAYS * DAY, np.nan, wait > horizon).astype(np.float32)
    return {NOT_RETURNING: rows.by_slate(gone)}
