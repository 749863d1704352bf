"""The metrics of an A/B test for each user of one partition, in the test and before it."""

from dataclasses import dataclass

import numpy as np

from wearout.data.labels import Labels, keys_of
from wearout.data.log import DAY, NEVER, Log
from wearout.data.schema import MESSAGE_SURFACES
from wearout.diagnosis.log_counts import activity_of
from wearout.diagnosis.outliers import ActivityLimits
from wearout.diagnosis.raw.analyses import CATEGORY_CLICKS
from wearout.diagnosis.repetition import user_totals
from wearout.experiments.assignments import Assignments
from wearout.experiments.statistics import MetricSums
from wearout.features.batch import Batch
from wearout.features.sweep import BASIC, exposure
from wearout.metrics.fatigue import user_sums
from wearout.metrics.intervals import tally

METRICS = {
    "plays": "Clicks (plays) per user",
    "return_rate": "Return rate",
    "usage": "Usage: dwell per user",
    "lists": "Lists seen per user",
    "click_rate": "Click rate",
    "categories_clicked": "#Category: categories clicked per user",
    "concentration": "Concentration",
    "repeat_rate": "Repeat rate",
}
"""Each metric's title. The first is the primary metric, which decides the test."""
RATIO_METRICS = ("click_rate", "concentration", "repeat_rate")
"""These are ratios of two totals. All other metrics, and the outcomes, are means per user."""

BEFORE_ALL_EVENTS = np.iinfo(np.int64).min // 2


@dataclass(frozen=True, eq=False)
class ExperimentDesign:
    """What every partition must know about the test. Times are in microseconds."""

    arms: list[str]
    assignments: Assignments | None
    """None if the users are those whose rows have an arm."""
    start: int
    """Nothing before this time is a result."""
    end: int
    retention: int
    """How far back earlier activity counts."""
    limits: ActivityLimits | None

    @property
    def cells(self) -> int:
        """Users are summed by cell, which is `period * len(arms) + arm`."""
        return len(self.arms) * (self.assignments.periods if self.assignments else 1)


@dataclass(frozen=True, eq=False)
class PartitionTotals:
    """What the users of one partition contribute. Partitions are summed field by field."""

    metrics: dict[str, MetricSums]
    """Each metric and outcome, by cell. Assigned users who are not in the log are not included."""
    only_messaged: MetricSums
    """By cell: whether all of a user's impressions came without a visit, as pushes do."""
    users: np.ndarray
    """By cell: the users who are included."""
    active_users: np.ndarray
    """By cell: those of them who have an impression in the test."""
    outliers: np.ndarray
    """By cell: the assigned users who are left out as outsized."""
    curve: np.ndarray | None
    """The moments of clicks, by arm and by earlier clicks in the category."""
    users_in_several_arms: int
    users_without_arm: int
    outsized_users: int
    outsized_rows: int


def partition_totals(log: Log, design: ExperimentDesign) -> PartitionTotals:
    """Sum the metrics of a partition's users."""
    offsets, cells, arms = log.user_offsets, design.cells, len(design.arms)
    owner = np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets))
    row_arm = np.full(len(log), -1) if log.arm is None else _arm_indices(log.arm, design.arms)
    cell, start, in_test = _enrolment(log, owner, row_arm, design)

    activity, outsized = activity_of(log), np.zeros(len(cell), bool)
    if limits := design.limits:
        outsized = (activity["user_rows"] > limits.rows) | (activity["user_clicks"] > limits.clicks)
    included = (cell >= 0) & ~outsized
    in_test &= included[owner] & (log.time < design.end)
    earlier = included[owner] & (log.time < start[owner]) & (log.time >= start[owner] - design.retention)

    during = _Period(log, in_test, owner, len(cell))
    totals = during.totals(log.clicked, design.retention)
    before = {}
    if earlier.any():  # A click that came after the assignment may be the arm's doing.
        before = _Period(log, earlier, owner, len(cell)).totals(
            log.click_time < start[owner], design.retention
        )

    ones = np.ones(len(cell))
    for name, amounts in log.outcomes.items():
        happened, is_result = log.outcome_time(name), in_test
        if name in log.outcome_times:  # An event of its own counts by its time, whatever row it followed.
            is_result = (happened >= start[owner]) & (happened < design.end)
        for period, rows in ((totals, is_result), (before, earlier & (happened < start[owner]))):
            period[name] = np.array([np.bincount(owner[rows], np.nan_to_num(amounts[rows]), len(cell)), ones])

    def summed(values: np.ndarray, earlier_values: np.ndarray | None = None) -> MetricSums:
        both = np.vstack([values, np.zeros_like(values) if earlier_values is None else earlier_values])
        return MetricSums.of(both[:, included], cell[included], cells)

    active = during.by_user(np.ones(len(during.users))) > 0
    idle = np.array([np.zeros(len(cell)), ones])
    has_other_arm = in_test & (row_arm >= 0) & (row_arm != (cell % arms)[owner])
    return PartitionTotals(
        metrics={
            name: summed(values, before.get(name, None if name in RATIO_METRICS else idle))
            for name, values in totals.items()
        },
        only_messaged=summed(np.array([active & (during.by_user(during.sum(during.visits)) == 0), ones])),
        users=np.bincount(cell[included], minlength=cells),
        active_users=np.bincount(cell[active], minlength=cells),
        outliers=np.bincount(cell[outsized & (cell >= 0)], minlength=cells),
        curve=during.category_curve(cell % arms, arms, design.retention),
        users_in_several_arms=len(np.unique(owner[has_other_arm])),
        users_without_arm=int(np.count_nonzero((cell < 0) & ~outsized & (activity["user_rows"] > 0))),
        outsized_users=int(outsized.sum()),
        outsized_rows=int(activity["user_rows"][outsized].sum()),
    )


def _arm_indices(labels: Labels, arms: list[str]) -> np.ndarray:
    """Each row's index among `arms`, or -1."""
    indices = np.full(len(labels.vocabulary) + 1, -1, np.int8)
    indices[labels.vocabulary.codes_of(keys_of(arms))] = np.arange(len(arms))
    indices[-1] = -1
    return indices[labels.codes]


def _enrolment(
    log: Log, owner: np.ndarray, row_arm: np.ndarray, design: ExperimentDesign
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each user's cell (-1 outside the test) and start, and a mask of the rows from the start on."""
    users, assignments = len(log.user_offsets) - 1, design.assignments
    cell, start = np.full(users, -1), np.full(users, design.start)
    if assignments is None:
        # A user is in their first arm. An impression without an arm is outside the test.
        has_arm = (row_arm >= 0) & (log.time >= design.start) & (log.time < design.end)
        rows = np.flatnonzero(has_arm & log.shown)
        first_rows = rows[np.diff(owner[rows], prepend=-1) > 0]
        cell[owner[first_rows]] = row_arm[first_rows]
        return cell, start, has_arm | (~log.shown & (log.time >= design.start))
    places = assignments.find(log.user.vocabulary.keys[log.user.codes[log.user_offsets[:-1]]])
    assigned, places = places >= 0, places[places >= 0]
    cell[assigned] = assignments.period[places] * len(design.arms) + assignments.arm[places]
    if assignments.time is not None:
        start[assigned] = np.maximum(assignments.time[places], design.start)
    return cell, start, log.time >= start[owner]


class _Period:
    """Some rows of a partition: those in the test, or those before it.

    Attributes:
        shown: The impressions among the rows.
        users: The users who have such an impression, as indices among the partition's users.
        visits: For each impression, whether the user came for it. A push or an email arrives by itself, and
            so may any slate of one item.
    """

    def __init__(self, log: Log, rows: np.ndarray, owner: np.ndarray, user_count: int):
        self._user_count = user_count
        self._impressions = rows & log.shown
        self.shown = shown = log if self._impressions.all() else log.take(self._impressions)
        self.users = owner[self._impressions][shown.user_offsets[:-1]]
        self._batch = Batch.between(log, shown)
        self._slate_offsets = shown.slate_offsets()
        sizes = np.diff(self._slate_offsets)
        self.visits = np.repeat(sizes > 1, sizes)
        if (surface := shown.segments.get("surface")) is not None:
            is_message = surface.vocabulary.names.str.contains(MESSAGE_SURFACES).to_numpy()
            self.visits &= ~np.append(is_message, False)[surface.codes]

    def sum(self, values: np.ndarray) -> np.ndarray:
        """The sum of the impressions' values for each of `users`."""
        return user_sums(self.shown.user_offsets, values)

    def by_user(self, values: np.ndarray) -> np.ndarray:
        """A value for each of `users`, as one for each user of the partition. The others get 0."""
        spread = np.zeros(self._user_count)
        spread[self.users] = values
        return spread

    def totals(self, clicked: np.ndarray, retention: int) -> dict[str, np.ndarray]:
        """Each metric's totals and counts, [2, users]. `clicked` masks the partition's clicks that count."""
        shown, batch, offsets = self.shown, self._batch, self.shown.user_offsets
        clicked = clicked[self._impressions]
        seen = exposure(batch, batch.past.item, batch.candidates.item, retention)
        pairs = user_totals(shown, seen[:, BASIC.index("views_before")])
        means = {name: total for name, (total, _) in pairs.items() if name not in RATIO_METRICS}
        means["plays"] = self.sum(clicked)
        means["return_rate"] = self._returned(self.visits | clicked)
        means["lists"] = np.diff(np.searchsorted(self._slate_offsets, offsets))
        if shown.dwell is not None:
            means["usage"] = self.sum(np.nan_to_num(shown.dwell))
        if shown.has_non_clicks:
            pairs["click_rate"] = means["plays"], np.diff(offsets)

        totals, ones = {}, np.ones(self._user_count)
        for name in METRICS:
            if name in means:
                totals[name] = np.array([self.by_user(means[name]), ones])
            elif name in pairs:
                totals[name] = np.array([self.by_user(column) for column in pairs[name]])
        return totals

    def _returned(self, present: np.ndarray) -> np.ndarray:
        """For each of `users`, whether they were present again a day or more after they first were."""
        time, starts = self.shown.time, self.shown.user_offsets[:-1]
        if not len(starts):
            return np.zeros(0)
        first = np.minimum.reduceat(np.where(present, time, NEVER), starts)
        last = np.maximum.reduceat(np.where(present, time, BEFORE_ALL_EVENTS), starts)
        return last - DAY >= first

    def category_curve(self, arm: np.ndarray, arms: int, retention: int) -> np.ndarray | None:
        """The moments behind FRec's Figure 8, if the log has the columns. `arm` is each user's."""
        shown, batch = self.shown, self._batch
        if not shown.has_non_clicks or shown.category is None:
            return None
        seen = exposure(batch, batch.past.category, batch.candidates.category, retention)
        bins = CATEGORY_CLICKS(seen[:, BASIC.index("clicks_before")])
        return tally(shown.user_offsets, arm[self.users], arms, bins, len(CATEGORY_CLICKS), shown.clicked)
