"""Assembles the findings for every key, in the whole log and in every segment."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from wearout.data.log import Log
from wearout.diagnosis.click_model.model import FittedLog
from wearout.diagnosis.click_model.selection_bias import KeyEstimate
from wearout.diagnosis.exposure import ITEM, VOLUME, FatigueKey
from wearout.diagnosis.fatigue.cost import amount_lost, lost_together, outcome_curve, outcomes_lost
from wearout.diagnosis.fatigue.curves import PositionCurve, curves, log_rates_by_views_and_gap, recovery
from wearout.diagnosis.fatigue.members import item_extremes, item_scores, key_extremes
from wearout.diagnosis.fatigue.rates import GroupRates, rate_with_interval
from wearout.diagnosis.fatigue.tallies import KeyTallies, SplitTallies
from wearout.diagnosis.fatigue.trend import slope_from_unusual_items, trend
from wearout.diagnosis.log_counts import LogCounts
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.results import DiagnosisResults, Fatigue, ItemFatigue, SegmentResults
from wearout.diagnosis.verdict import FAVOURED_ABOVE, data_needed, verdict_on
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import task

_DRIVEN_SHARE = 1 / 3
"""Clicks are said to drive a segment's exposure if this share of its clicks is on surfaces where they do."""


@dataclass(frozen=True, eq=False)
class ModelTotals:
    """The raw sums over all partitions that go with the fitted model."""

    keys: dict[str, KeyTallies]
    positions: np.ndarray
    """The fitted impressions by [surface, bin of position]."""
    outcomes: np.ndarray
    """For each outcome, the sum of its absolute values on the fitted impressions, as [ignored, clicked]."""


def add_findings(
    results: DiagnosisResults,
    fitted: FittedLog,
    totals: ModelTotals,
    logs: Partitions[Log],
    counts: LogCounts,
    *,
    brief: bool,
) -> DiagnosisResults:
    """Complete the results. With `brief`, only item fatigue and position bias are added."""
    plan = fitted.model.plan
    ignored, clicked = totals.outcomes.T
    after_clicks = tuple(np.array(plan.contents.outcomes, object)[clicked > 9 * ignored])
    keys = {
        key.name: _KeyFindings(
            key, fitted.estimates[key.name], totals.keys[key.name], plan, fitted.share, after_clicks
        )
        for key in plan.keys
        if key.name in fitted.estimates
    }
    whole = {name: each.whole() for name, each in keys.items()}
    results = replace(results, log=replace(results.log, share_fitted=fitted.share))
    whole[ITEM] = item = _item_fatigue(whole[ITEM], fitted)
    positions = _position_curves(fitted, totals.positions)
    results = replace(results, item_fatigue=item, position_bias=positions[totals.positions.sum(1).argmax()])
    if item.pooled and item.clicks_lost and item.clicks_lost.low is not None:
        results = _with_item_cost(results, item.clicks_lost, fitted)
    if brief:
        return results

    with task("Finding what wears out fastest"):
        if results.clicks_lost is not None:
            scores = item_scores(fitted)
            fastest, wanted = item_extremes(logs, scores, counts)
            own_trend = trend(fitted.estimates[ITEM], plan.segments, slope_from_unusual_items(scores))
            results = replace(results, item_fatigue=replace(results.item_fatigue, trend=own_trend))
            results = replace(results, fastest_wearing=fastest, wanted_again=wanted)
        for name in (name for name in keys if name not in (ITEM, VOLUME)):
            values = key_extremes(logs, fitted, name)
            whole[name] = replace(whole[name], fastest_wearing=values[0], wanted_again=values[1])
    segments = {}
    for column, labels in plan.segments.reported().items():
        by_key = {name: each.by_segment(column) for name, each in keys.items()}
        sizes = totals.keys[ITEM].by_segment[column].by_views.sum(1)
        segments[column] = {
            label: SegmentResults(
                rows=int(sizes[index, COUNT]),
                clicks=int(sizes[index, TOTAL]),
                position_bias=positions[index] if column == "surface" else PositionCurve(),
                **_by_result_name(
                    {name: each[index] for name, each in by_key.items()}, plan, sizes[index, TOTAL]
                ),
            )
            for index, label in enumerate(labels)
            if sizes[index, COUNT]
        }
    whole[ITEM] = results.item_fatigue
    return replace(results, segments=segments, **_by_result_name(whole, plan, results.log.clicks))


@dataclass(frozen=True, eq=False)
class _KeyFindings:
    """Describes one key's fatigue in the whole log, or in each of some segments."""

    key: FatigueKey
    estimate: KeyEstimate
    tallies: KeyTallies
    plan: Plan
    share: float
    """The share of users that the estimate's table covers. The tallies cover all."""
    after_clicks: tuple[str, ...]
    """The outcomes, such as revenue, that nearly always follow a click."""

    def whole(self) -> Fatigue:
        (fatigue,) = self._describe(None, self.tallies.whole)
        if fatigue.pooled is None:
            return fatigue
        user_group = self.plan.segments.grid()[0, self.estimate.table.combination]
        by_group = curves(self.estimate, self.key.views, user_group, self.tallies.by_user_group)
        return replace(
            fatigue,
            by_user_group=dict(zip(GROUP_NAMES, by_group, strict=True)),
            recovery=recovery(self.estimate, self.tallies.by_gap, self.plan.clock_tick),
            trend=trend(self.estimate, self.plan.segments),
        )

    def by_segment(self, column: str) -> list[Fatigue]:
        return self._describe(column, self.tallies.by_segment[column])

    def _describe(self, column: str | None, tallies: SplitTallies) -> list[Fatigue]:
        estimate, table, within, count = (
            self.estimate,
            self.estimate.table,
            self.estimate.within,
            len(tallies.repeats),
        )
        segment = self.plan.segments.index(column, table.surface, table.combination)
        rates = GroupRates.of(estimate, segment, count)
        across = table.log_rates(estimate.across_users, segment, count)
        driven = np.bincount(segment, table.clicks * estimate.clicks_drive_exposure[table.surface], count)
        within_rates = np.zeros_like(across)
        if within:
            theirs = self.plan.segments.index(column, within.table.surface, within.table.combination)
            within_rates = within.table.log_rates(within.effect, theirs, count)

        described = []
        for index, curve in enumerate(curves(estimate, self.key.views, segment, tallies)):
            repeats, by_views = tallies.repeats[index], tallies.by_views[index]
            # A whole log with no click on a first impression has nothing to compare its repeats with.
            pooled = rates.rate(index, repeats) if self.tallies.whole.by_views[0, 0, TOTAL] else None
            is_driven = bool(driven[index] > _DRIVEN_SHARE * rates.clicks[index])
            withdrawn = rates.observed(index, repeats) if estimate.taste_if_withdrawn is not None else None
            verdict = verdict_on(pooled, repeats[TOTAL], clicks_drive_exposure=is_driven, withdrawn=withdrawn)
            fatigue = Fatigue(
                **vars(curve),
                verdict=verdict,
                repeats=int(repeats[COUNT]),
                repeat_clicks=int(repeats[TOTAL]),
                repeat_users=int(repeats[USERS]),
                pooled=pooled,
                clicks_drive_exposure=is_driven,
                data_needed=data_needed(pooled, repeats, by_views[0], estimate.lasting_doubt)
                if verdict == "too little data"
                else None,
                outcomes_by_exposure={
                    name: outcome_curve(moments[index], self.key.views)
                    for name, moments in tallies.outcomes.items()
                },
            )
            if pooled:
                possible = (repeats[TOTAL] or rates.clicks[index]) / pooled.value
                fatigue = replace(
                    fatigue,
                    across_users=rate_with_interval(across[index], repeats),
                    within_users=rate_with_interval(within_rates[index], repeats)
                    if within_rates[index].any()
                    else None,
                    clicks_lost=amount_lost(float(repeats[TOTAL]), float(possible), pooled),
                    outcomes_lost={
                        name: each.times(1 / self.share)
                        for name, each in outcomes_lost(
                            table.take(segment == index), estimate.effect, pooled, self.after_clicks
                        ).items()
                    },
                )
            described.append(fatigue)
        return described


def _by_result_name(found: dict[str, Fatigue], plan: Plan, clicks: float) -> dict[str, Any]:
    """The fields that the whole log and each segment have in common, from each key's fatigue."""
    unknown = Fatigue(verdict="too little data")
    losses = (each.clicks_lost for each in found.values() if each.clicks_lost and each.clicks_lost.above(0))
    return {
        "item_fatigue": found[ITEM],
        "category_fatigue": found.get("category", unknown) if "category" in plan.contents.columns else None,
        "volume_fatigue": found.get(VOLUME, unknown),
        "group_fatigue": {name: found.get(name, unknown) for name in plan.contents.groups},
        "clicks_lost_to_all": lost_together(float(clicks), losses),
    }


def _item_fatigue(fatigue: Fatigue, fitted: FittedLog) -> ItemFatigue:
    """The item's findings, with those that only the item has."""
    estimate, reshow, model = fitted.estimates[ITEM], fitted.reshow_ratio, fitted.model
    favoured = reshow is not None and reshow.value > FAVOURED_ABOVE and reshow.above(1)
    item = ItemFatigue(
        **vars(fatigue),
        adjusted_for=(
            "user",
            *["surface"] * ("surface" in model.plan.contents.segments),
            "item and time",
            *fitted.adjustments,
        ),
        entangled=model.keys != model.plan.keys,
        reshow_ratio=reshow,
        understated=favoured and estimate.taste_unchecked and "base_score" not in fitted.adjustments,
    )
    if item.understated and item.verdict == "none":
        item = replace(item, verdict="confounded")
    if item.pooled and estimate.taste_if_withdrawn is not None:
        rates = GroupRates.of(estimate, np.zeros_like(estimate.table.state), 1)
        item = replace(item, pooled_without_taste=rates.without_taste(0))
    return item


def _position_curves(fitted: FittedLog, impressions: np.ndarray) -> list[PositionCurve]:
    """One for each surface."""
    if (
        "position" not in fitted.adjustments
        or not fitted.model.effect_multipliers[-len(fitted.model.plan.periods) :].any()
    ):
        return [PositionCurve()] * len(impressions)
    bins = fitted.model.plan.positions
    return [
        PositionCurve.of(logs, bins, rows > 0)
        for logs, rows in zip(fitted.adjustments["position"], impressions, strict=True)
    ]


def _with_item_cost(results: DiagnosisResults, lost: Estimate, fitted: FittedLog) -> DiagnosisResults:
    """Add the share of clicks that repeats of an item cost, and their table of multipliers."""
    item, logs = results.item_fatigue, log_rates_by_views_and_gap(fitted.estimates[ITEM])
    share = Estimate(
        *(each / (each + results.log.clicks) for each in (lost.value, lost.low or 0, lost.high or 0))
    )
    return replace(
        results,
        item_fatigue=replace(item, multipliers=tuple(map(tuple, np.exp(logs[..., 0]).tolist()))),
        metrics=replace(results.metrics, clicks_lost=share),
        clicks_lost=lost.value,
    )
