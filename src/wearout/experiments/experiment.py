"""Compares the arms of an A/B test with users as the unit, as in FRec's Table 6 and Figure 8."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from wearout.data.log import Log
from wearout.diagnosis.impressions import places
from wearout.diagnosis.log_counts import activity_of, histogram_of, impressions_of, label_table
from wearout.diagnosis.outliers import ActivityLimits
from wearout.diagnosis.raw.analyses import CATEGORY_CLICKS
from wearout.diagnosis.raw.breakdowns import Breakdown, Caption
from wearout.diagnosis.repetition import user_totals
from wearout.errors import InputError
from wearout.features.batch import Batch
from wearout.features.sweep import BASIC, exposure
from wearout.metrics.fatigue import user_sums
from wearout.metrics.intervals import (
    COUNT,
    FEWEST_USERS,
    TOTAL,
    USERS,
    Estimate,
    effective_users,
    mean_of,
    moments_of,
    t_quantile,
    t_test,
    tally,
    variance_of,
)
from wearout.runtime.partitions import Partitions
from wearout.runtime.sums import Keyed

METRICS = {
    "plays": "Clicks (plays) per user",
    "usage": "Usage: dwell per user",
    "lists": "Lists seen per user",
    "click_rate": "Click rate",
    "categories_clicked": "#Category: categories clicked per user",
    "concentration": "Concentration",
    "repeat_rate": "Repeat rate",
}
"""Each metric's title. The first is the primary metric, which decides the test."""

_FIGURE = Caption(
    name="arms",
    topic="Categories",
    title="Clicks on a much-clicked category",
    source="FRec fig. 8",
    x_title="Earlier clicks in the category",
    at="after {} clicks",
    caution="Earlier clicks depend on the arm, so the same point holds different users in each.",
)

MOST_ARMS = 20
_MOST_CROSSING = 0.2
"""If a larger share of users appear in several arms, users cannot be what was randomised."""
_SIZE_ALARM = 0.001
"""The p-value under which the arms' sizes count as a sample ratio mismatch."""


@dataclass(frozen=True)
class Change:
    """An arm's metric against the control's, by Welch's t-test. Intervals allow for the number of arms."""

    difference: Estimate
    relative: Estimate | None
    """None where the control's value is 0."""
    p_value: float | None
    significant: bool


@dataclass(frozen=True)
class ArmResult:
    """One arm's size and metrics, and how they differ from the control's."""

    users: int
    planned_share: float
    metrics: dict[str, Estimate | None]
    changes: dict[str, Change]
    """Empty for the control."""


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
    """Users with no arm on any row, who are left out of every figure."""
    fatigue_curve: Breakdown
    """FRec's Figure 8: each arm's click rate by earlier clicks in the category."""
    outsized_users: int = 0
    """Outliers such as bots, left out of every figure because they would decide it alone."""
    outsized_rows: int = 0
    simulated: bool = False


@dataclass(frozen=True, eq=False)
class _ArmTotals:
    """What one partition of users contributes. Partitions are summed field by field."""

    moments: dict[str, np.ndarray]
    """For each metric, the moments [arm, 6] that `metrics.intervals` defines."""
    curve: np.ndarray | None
    """The moments of clicks, by arm and by earlier clicks in the category."""
    users_in_several_arms: int
    users_without_arm: int
    outsized_users: int
    outsized_rows: int


def compare_arms(
    buckets: Partitions[Log],
    retention: int,
    control: str | None = None,
    planned: Mapping[str, float] | None = None,
    *,
    simulated: bool = False,
) -> Experiment:
    """Compare each arm with the control, and test the arms' sizes against the plan.

    `planned` gives each arm's share of users, in any unit; by default the shares are equal.
    """
    labels, activity = buckets.reduce(_arms_and_activity)
    table, limits = labels.table.sort("name"), ActivityLimits.exceeded_in(activity)
    names, keys = table["name"].to_list(), table["key"].to_numpy()
    if not 2 <= len(names) <= MOST_ARMS:
        raise InputError(
            f"An A/B test needs 2 to {MOST_ARMS} arms, but the 'arm' column has {len(names):,}"
            f"{': ' + ', '.join(names[:3]) if names else ''}. Name the right one with --column arm=NAME."
        )
    control, shares = _control(names, control), _shares(names, planned)
    sums = buckets.reduce(lambda bucket: _arm_totals(bucket, keys, retention, limits))
    moments, crossing = sums.moments, sums.users_in_several_arms
    users = moments["plays"][:, USERS]
    if crossing > _MOST_CROSSING * users.sum():
        raise InputError(
            f"{crossing:,} of {users.sum():,.0f} users appear in more than one arm, so users were not what "
            "was randomised. Keep only the experiment's own "
            "days, or name another column with --column arm=NAME."
        )
    base, arms = names.index(control), {}
    for place, name in enumerate(names):
        pairs = {} if place == base else {metric: (m[place], m[base]) for metric, m in moments.items()}
        changes = {
            k: _change(*pair, len(names) - 1) for k, pair in pairs.items() if all(m[COUNT] for m in pair)
        }
        means = {metric: mean_of(each[place]) for metric, each in moments.items()}
        arms[name] = ArmResult(int(users[place]), float(shares[place]), means, changes)
    expected = shares * users.sum()
    p_value = float(chdtrc(len(names) - 1, ((users - expected) ** 2 / expected).sum()))
    needs = (("clicked", "click_rate"), ("category", "concentration"))
    missing = tuple(column for column, metric in needs if metric not in moments)
    if sums.curve is None:
        figure = Breakdown.lacking(_FIGURE, missing)
    else:
        figure = Breakdown.of(_FIGURE, CATEGORY_CLICKS.labels, names, {"all": sums.curve})
    return Experiment(
        control=control,
        arms={control: arms[control]} | arms,
        sizes_p_value=p_value,
        sizes_as_planned=p_value >= _SIZE_ALARM,
        users_in_several_arms=crossing,
        users_without_arm=sums.users_without_arm,
        fatigue_curve=figure,
        outsized_users=sums.outsized_users,
        outsized_rows=sums.outsized_rows,
        simulated=simulated,
    )


def _arms_and_activity(bucket: Log) -> tuple[Keyed, dict[str, Keyed]]:
    """The arms' names, and histograms of the users' activity.

    Outliers are found from all arms together, so that leaving them out biases no arm.
    """
    if bucket.arm is None:
        raise InputError(
            "The log has no 'arm' column. Name it with --column arm=NAME, or give it in --users."
        )
    activity = {name: histogram_of(counts) for name, counts in activity_of(impressions_of(bucket)).items()}
    return label_table(bucket.arm[bucket.shown]), activity


def _control(names: list[str], control: str | None) -> str:
    if control is None:
        usual = (name for name in names if name.lower() in ("control", "baseline", "ctrl", "holdout"))
        return next(usual, names[0])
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


def _arm_totals(whole: Log, keys: np.ndarray, retention: int, limits: ActivityLimits | None) -> _ArmTotals:
    bucket = limits.within(whole) if limits else whole
    everyone = impressions_of(bucket)
    assert everyone.arm is not None
    # Rows without an arm are outside the experiment, but they still count as earlier impressions.
    log = everyone.take(everyone.arm.codes >= 0)
    assert log.arm is not None
    offsets, row_arm = log.user_offsets, places(log.arm, keys)
    arm, rows = row_arm[offsets[:-1]], np.diff(offsets)
    batch = Batch.between(bucket, log)
    views = exposure(batch, batch.past.item, batch.candidates.item, retention)[:, BASIC.index("views_before")]
    clicks, ones = user_sums(offsets, log.clicked), np.ones(len(rows))
    lists = np.diff(np.searchsorted(log.list_offsets(), offsets))
    totals = user_totals(log, views) | {"plays": (clicks, ones), "lists": (lists, ones)}
    if log.dwell is not None:
        totals["usage"] = user_sums(offsets, np.nan_to_num(log.dwell)), ones
    curve = None
    if log.has_non_clicks:
        totals["click_rate"] = clicks, rows
        if log.category is not None:
            past = exposure(batch, batch.past.category, batch.candidates.category, retention)
            bins = CATEGORY_CLICKS(past[:, BASIC.index("clicks_before")])
            curve = tally(offsets, arm, len(keys), bins, len(CATEGORY_CLICKS), log.clicked)
    moments = {
        name: np.array(
            [moments_of(*(column[arm == place] for column in totals[name])) for place in range(len(keys))]
        )
        for name in METRICS
        if name in totals
    }
    crossing = int(np.count_nonzero(user_sums(offsets, row_arm != np.repeat(arm, rows))))
    outsized = len(whole.user_offsets) - len(bucket.user_offsets), int(whole.shown.sum()) - len(everyone)
    return _ArmTotals(moments, curve, crossing, len(everyone.user_offsets) - len(offsets), *outsized)


def _change(arm: np.ndarray, control: np.ndarray, comparisons: int) -> Change:
    """Welch's t-test on two arms' moments, with Bonferroni's correction for the number of comparisons."""
    value, base = (float(each[TOTAL] / each[COUNT]) for each in (arm, control))
    if min(arm[USERS], control[USERS]) < FEWEST_USERS:
        return Change(Estimate(value - base), Estimate(value / base - 1) if base else None, None, False)
    variances = np.array([variance_of(arm), variance_of(control)])
    error, freedom = math.sqrt(variances.sum()), math.inf
    if error:
        freedoms = np.maximum([effective_users(arm) - 1, effective_users(control) - 1], 1)
        freedom = error**4 / (variances**2 / freedoms).sum()
    p_value = min(t_test(value - base, error**2, freedom) * comparisons, 1)
    quantile = t_quantile(freedom, 1 - 0.05 / comparisons)
    difference = Estimate(*(value - base + side * quantile * error for side in (0, -1, 1)))
    return Change(difference, _relative(value, base, variances * quantile**2), p_value, p_value < 0.05)


def _relative(value: float, base: float, margins: np.ndarray) -> Estimate | None:
    """The relative change, with Fieller's interval, which excludes 0 exactly when the difference's does.

    `margins` holds the squared half-widths of the intervals of `value` and `base`.
    """
    if not base:
        return None
    square = base**2 - margins[1]
    if square <= 0:
        return Estimate(value / base - 1)
    root = math.sqrt(max((value * base) ** 2 - square * (value**2 - margins[0]), 0))
    return Estimate(value / base - 1, *(float((value * base + side * root) / square - 1) for side in (-1, 1)))
