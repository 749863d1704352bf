"""Compares the arms of an A/B test with users as the unit, as in FRec's Table 6 and Figure 8."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl

from wearout.data.log import NEVER, Log
from wearout.diagnosis.log_counts import activity_of, histogram_of, impressions_of, label_table
from wearout.diagnosis.outliers import ActivityLimits
from wearout.diagnosis.raw.analyses import CATEGORY_CLICKS
from wearout.diagnosis.raw.breakdowns import Breakdown, Caption
from wearout.errors import InputError
from wearout.experiments.assignments import Assignments, check_arms
from wearout.experiments.statistics import ALARM, Change, MetricSums, compare, sample_ratio_p_value
from wearout.experiments.user_metrics import (
    BEFORE_ALL_EVENTS,
    METRICS,
    RATIO_METRICS,
    ExperimentDesign,
    PartitionTotals,
    partition_totals,
)
from wearout.metrics.intervals import Estimate, mean_of, rate_of, ratio_of
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

EFFECT = 0.05
"""By default, the relative change in clicks that a test should be able to detect."""

_FIGURE = Caption(
    name="arms",
    topic="Categories",
    title="Clicks on a much-clicked category",
    source="FRec fig. 8",
    x_title="Earlier clicks in the category",
    at="after {} clicks",
    caution="Earlier clicks depend on the arm, so the same point holds different users in each.",
)
_CONTROL_NAMES = ("control", "baseline", "ctrl", "holdout")
_MOST_CROSSING = 0.2
"""If a larger share of users appear in several arms, users cannot be what was randomised."""


@dataclass(frozen=True)
class ArmResult:
    """One arm's size and metrics, and how they differ from the control's."""

    users: int
    planned_share: float
    metrics: dict[str, Estimate | None]
    """Plain means and ratios, with no adjustment."""
    changes: dict[str, Change]
    """Empty for the control."""
    users_without_rows: int = 0
    """Those of `users` who were shown nothing in the test."""


@dataclass(frozen=True)
class Power:
    """Whether the test is large enough to find a change in clicks per user four times in five."""

    effect: float
    """The relative change that it should be able to find."""
    detectable: float
    """The smallest relative change that it can find in every arm."""
    large_enough: bool
    users_needed: int
    """In all arms together, if further users stay in the test as long as these did."""
    more_users: int


@dataclass(frozen=True)
class Experiment:
    """The result of an A/B test. Its fields are the keys of `abtest.json`."""

    control: str
    arms: dict[str, ArmResult]
    sizes_p_value: float
    """Of the chi-square test of the arms' users against their planned shares."""
    sizes_as_planned: bool
    users_in_several_arms: int
    """Such a user is counted in the first arm that they were in."""
    users_without_arm: int
    """Users of the log who are in no arm, and so are left out of every figure."""
    fatigue_curve: Breakdown
    """FRec's Figure 8: each arm's click rate by earlier clicks in the category."""
    outsized_users: int = 0
    """Outliers such as bots, left out of every figure because they would decide it alone."""
    outsized_rows: int = 0
    simulated: bool = False
    power: Power | None = None
    """None if there are too few users or clicks to tell."""
    counts_everyone_assigned: bool = False
    """False if the users were taken from the log, which lacks those who were shown nothing."""
    users_seem_missing: bool = False
    """Whether the log shows that some arm has lost users who were shown nothing."""
    shares_changed: bool = False
    """If so, each change compares only users who were assigned under the same shares."""
    results_expired: bool = False
    """Whether the test's first days had expired from the store, so that only later ones count."""
    clicks_without_impression: int = 0
    """Clicks of the whole log that belong to no impression, and so count in no arm."""


@dataclass(frozen=True, eq=False)
class _FirstPass:
    arms: Keyed | None
    """The `name` and `first` time of each value of the `arm` column, if the log has one."""
    activity: dict[str, Keyed]

    @classmethod
    def of(cls, log: Log) -> "_FirstPass":
        shown = impressions_of(log)
        activity = {name: histogram_of(counts) for name, counts in activity_of(shown).items()}
        if shown.arm is None:
            return cls(None, activity)
        first = np.full(len(shown.arm.vocabulary) + 1, NEVER)
        np.minimum.at(first, shown.arm.codes, shown.time)
        arms = label_table(shown.arm)
        codes = shown.arm.vocabulary.codes_of(arms.table["key"].to_numpy())
        return cls(
            Keyed(arms.table.with_columns(first=pl.Series(first[codes])), arms.keys, arms.sums), activity
        )


def compare_arms(
    log: Partitions[Log],
    assignments: Assignments | None = None,
    *,
    retention: int,
    control: str | None = None,
    planned: Mapping[str, float] | None = None,
    effect: float = EFFECT,
    start: int | None = None,
    end: int | None = None,
) -> Experiment:
    """Compare each arm with the control, and check that the test is sound and large enough.

    Args:
        log: The events, in partitions of whole users.
        assignments: Everyone who was assigned. Without them, the users are those whose rows have an arm.
        retention: How far back earlier activity counts, in microseconds.
        control: The arm to compare the others with.
        planned: Each arm's share of users, in any unit. By default the recorded shares, else equal ones.
        effect: The relative change in clicks that the test should be able to detect.
        start: When the test began, in microseconds. Earlier rows are earlier activity.
        end: When it ended. Later rows are ignored.
    """
    design = _design(log, assignments, retention, start, end)
    names, assignments = design.arms, design.assignments
    control, overall_shares = _control(names, control), _shares(names, planned)
    base = names.index(control)
    totals = log.reduce(partial(partition_totals, design=design))
    idle = _idle_users(design, totals)
    users = (totals.users + idle).reshape(-1, len(names))
    crossing = totals.users_in_several_arms + (assignments.in_several_arms if assignments else 0)
    if crossing > _MOST_CROSSING * users.sum():
        raise InputError(
            f"{crossing:,} of {users.sum():,} users appear in more than one arm, so users were not what was "
            "randomised. Give the experiment's own days with --start and --end, or name another column with "
            "--column arm=NAME."
        )

    shares = overall_shares[None] if assignments is None or assignments.shares is None else assignments.shares
    if assignments is not None and assignments.shares_are_planned and not planned:
        sizes_p_value = sample_ratio_p_value(users, shares)
        overall_shares = users.sum(axis=1) @ shares / users.sum()
    else:
        sizes_p_value = sample_ratio_p_value(users.sum(axis=0, keepdims=True), overall_shares[None])

    metrics = {
        name: sums if name in RATIO_METRICS else sums.with_idle_users(idle)
        for name, sums in totals.metrics.items()
        if name != "return_rate" or sums.sums[:, 0].any()  # Nobody can return in a test of under a day.
    }
    active = totals.active_users.reshape(users.shape).sum(axis=0)
    arms = {}
    for place, name in enumerate(names):
        own_cells = (np.arange(design.cells) % len(names) == place).astype(float)
        means = {metric: _level(metric, sums.pooled(own_cells)) for metric, sums in metrics.items()}
        changes = {} if place == base else changes_of(metrics, shares, place, base)
        size = int(users[:, place].sum())
        arms[name] = ArmResult(size, float(overall_shares[place]), means, changes, size - int(active[place]))
    return Experiment(
        control=control,
        arms={control: arms[control]} | arms,
        sizes_p_value=sizes_p_value,
        sizes_as_planned=sizes_p_value >= ALARM,
        users_in_several_arms=crossing,
        users_without_arm=totals.users_without_arm,
        fatigue_curve=_figure(names, totals),
        outsized_users=totals.outsized_users,
        outsized_rows=totals.outsized_rows,
        power=_power([arm for name, arm in arms.items() if name != control], int(users.sum()), effect),
        counts_everyone_assigned=assignments is not None,
        users_seem_missing=assignments is None and _users_seem_missing(totals.only_messaged, base),
        shares_changed=len(np.unique(shares[users.any(axis=1)].round(9), axis=0)) > 1,
    )


def _design(
    log: Partitions[Log], assignments: Assignments | None, retention: int, start: int | None, end: int | None
) -> ExperimentDesign:
    first_pass = log.reduce(_FirstPass.of)
    logged = None if first_pass.arms is None else first_pass.arms.table
    if assignments is not None:
        names = assignments.arms
        assignments = assignments if end is None else assignments.before(end)
    elif logged is not None:
        names = sorted(logged["name"])
        check_arms(names)
    else:
        raise InputError(
            "The log has no 'arm' column. Name it with --column arm=NAME, or give --assignments FILE."
        )
    if start is None and logged is not None and (assignments is None or assignments.time is None):
        # The test began with the first row that has an arm. A user's own first such row would be no fair
        # start, since the arm may decide when it comes.
        start = min(logged.filter(pl.col("name").is_in(names))["first"], default=None)
    return ExperimentDesign(
        arms=names,
        assignments=assignments,
        start=BEFORE_ALL_EVENTS if start is None else start,
        end=NEVER if end is None else end,
        retention=retention,
        # Outliers are found from all arms together, so that leaving them out biases no arm.
        limits=ActivityLimits.exceeded_in(first_pass.activity),
    )


def _idle_users(design: ExperimentDesign, totals: PartitionTotals) -> np.ndarray:
    """By cell, the assigned users who have no row in the log."""
    if not totals.active_users.any():
        raise InputError(
            "No user in an arm has an impression in the test. Check that the assignments and the log use the "
            "same user ids, and that the log goes on after the test's start."
        )
    if (assignments := design.assignments) is None:
        return np.zeros(design.cells, np.int64)
    assigned = np.bincount(assignments.period * len(design.arms) + assignments.arm, minlength=design.cells)
    return assigned - totals.users - totals.outliers


def usual_control(names: list[str]) -> str:
    """The arm whose name says that it is the control, or else the first."""
    usual = (name for word in _CONTROL_NAMES for name in sorted(names) if name.lower() == word)
    return next(usual, names[0])


def _control(names: list[str], control: str | None) -> str:
    if control is None:
        return usual_control(names)
    if control not in names:
        raise InputError(f"There is no arm '{control}' to be the control. The arms are {', '.join(names)}.")
    return control


def _shares(names: list[str], planned: Mapping[str, float] | None) -> np.ndarray:
    if not planned:
        return np.full(len(names), 1 / len(names))
    if sorted(planned) != sorted(names) or not all(0 < share < math.inf for share in planned.values()):
        raise InputError(f"Give a positive planned share for each arm, and no other: {', '.join(names)}.")
    shares = np.array([planned[name] for name in names], np.float64)
    return shares / shares.sum()


def _level(metric: str, sums: MetricSums) -> Estimate | None:
    if metric == "return_rate":
        return rate_of(sums.moments)
    return ratio_of(sums.moments) if metric not in METRICS and sums.negative_users else mean_of(sums.moments)


def changes_of(
    metrics: Mapping[str, MetricSums], shares: np.ndarray, arm: int, base: int
) -> dict[str, Change]:
    """Compare one arm with the control. `shares` is [periods, arms].

    Each user is weighted by the other arm's share in their period (overlap weights). So both arms have the
    same mix of periods, and a period in which either took no users counts for nothing.
    """
    is_shared = (shares[:, arm] > 0) & (shares[:, base] > 0)
    if not is_shared.any():
        return {}
    pair = shares[is_shared][:, [arm, base]]
    pair /= pair.sum(axis=1, keepdims=True)
    weights, of_both, drawn = np.zeros((3, 2, *shares.shape))
    for side, own in enumerate((arm, base)):
        overlap = pair[:, 1 - side] / pair[:, 1 - side].max()
        weights[side, is_shared, own] = overlap
        of_both[side, is_shared, arm] = of_both[side, is_shared, base] = overlap
        drawn[side, is_shared] = pair[:, [side]]
    changed = np.ptp(pair[:, 0]) > 1e-9

    changes = {}
    for name, sums in metrics.items():
        own_sums = [sums.pooled(each.ravel()) for each in weights]
        redrawn = [sums.pooled(of_both[side].ravel(), drawn[side].ravel()) for side in (0, 1) if changed]
        changes[name] = compare(own_sums[0], own_sums[1], shares.shape[1] - 1, redrawn)
    return {name: change for name, change in changes.items() if change is not None}


def _power(treatments: list[ArmResult], users: int, effect: float) -> Power | None:
    changes = [arm.changes.get("plays") for arm in treatments]
    limits = [change.detectable for change in changes if change and change.detectable is not None]
    if len(limits) < len(treatments):
        return None
    needed = math.ceil(users * (max(limits) / effect) ** 2)
    return Power(effect, max(limits), needed <= users, needed, max(needed - users, 0))


def _users_seem_missing(only_messaged: MetricSums, base: int) -> bool:
    """Whether users who were only sent messages are clearly rarer in one arm than in another.

    An arm that sends fewer messages leaves some such users without a row, and so out of the log.
    """
    arms = [only_messaged.pooled(weights) for weights in np.eye(len(only_messaged.sums))]
    if any(each.ratios[0] == 1 for each in arms):  # Such an arm's feed shows one item at a time.
        return False
    changes = [compare(each, arms[base], len(arms) - 1) for each in arms]
    return any(change and change.p_value is not None and change.p_value < ALARM for change in changes)


def _figure(names: list[str], totals: PartitionTotals) -> Breakdown:
    if totals.curve is not None:
        return Breakdown.of(_FIGURE, CATEGORY_CLICKS.labels, names, {"all": totals.curve})
    needs = (("clicked", "click_rate"), ("category", "concentration"))
    return Breakdown.lacking(
        _FIGURE, tuple(column for column, metric in needs if metric not in totals.metrics)
    )
