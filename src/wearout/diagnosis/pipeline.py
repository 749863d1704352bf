"""Runs the diagnosis as passes over partitions of whole users, wherever those are stored.

1. Count what the log holds, leave out outliers, and make a `Plan`.
2. Work out each impression's exposure, and tally the raw rates.
3. Fit the click model, and read the findings from it.
4. Replay a sample of the users under rules, to find those that gain most.

Each pass is a function of one partition whose results add up, and random draws follow the user's key. So the
findings do not depend on how users are partitioned, nor on the number of cores.
"""

from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import DAY, MINUTE, Log
from wearout.data.slices import slices_of
from wearout.diagnosis.advice import add_advice
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.click_model.model import fit_click_model, share_to_fit
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.fatigue.findings import ModelTotals, add_findings
from wearout.diagnosis.fatigue.tallies import tally_keys
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.log_counts import LogColumns, LogCounts
from wearout.diagnosis.outliers import ActivityLimits
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.raw.analyses import ANALYSES
from wearout.diagnosis.raw.breakdowns import Analysis, Tally, breakdown
from wearout.diagnosis.repetition import FatigueMetrics, repetition_moments
from wearout.diagnosis.results import DiagnosisResults, ItemFatigue, Overview
from wearout.features.sweep import RETENTION
from wearout.metrics.fatigue import previous_rows
from wearout.metrics.intervals import COUNT, TOTAL, USERS
from wearout.runtime.draws import sampled
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import task
from wearout.runtime.threads import one_blas_thread


@dataclass(frozen=True, eq=False)
class _PartitionTotals:
    analyses: dict[str, Tally]
    repetition: dict[str, np.ndarray]
    forgotten_repeats: int
    model: ModelTotals | None


def examine(
    log: Log, retention: int = RETENTION, *, raw_curves: bool = True, brief: bool = False
) -> DiagnosisResults:
    """Diagnose a log that is in memory. The arguments are those of `examine_buckets`."""
    return examine_buckets(slices_of(log), LogColumns.of(log), retention, raw_curves=raw_curves, brief=brief)


def examine_buckets(
    logs: Partitions[Log],
    contents: LogColumns,
    retention: int,
    *,
    raw_curves: bool = True,
    brief: bool = False,
    with_advice: bool = True,
) -> DiagnosisResults:
    """Diagnose a log in partitions of whole users.

    Args:
        logs: The partitions.
        contents: The columns that they have.
        retention: How long an impression counts as an earlier one, in microseconds.
        raw_curves: Whether to make the papers' raw analyses.
        brief: Estimate only what rankers learn from: item fatigue, position bias and caps.
        with_advice: Whether to weigh caps and search for rules.
    """
    with task("Surveying the log"):
        counts = logs.reduce(LogCounts.of)
        everyone = counts.users
        if limits := ActivityLimits.exceeded_in(counts.histograms):
            logs = logs.map(limits.within).persist()
            counts = logs.reduce(LogCounts.of)
        if counts.users[TOTAL] == counts.users[COUNT] > 1:  # An export that kept only the clicks.
            contents = replace(contents, has_non_clicks=False)
        plan = Plan.of(counts, ItemPeriods.of(logs, counts), contents, retention)
    analyses = [a for a in ANALYSES if raw_curves and not (a.clicks_only and contents.has_non_clicks)]
    share = share_to_fit(counts)
    with task("Counting earlier impressions"):
        read = logs.map(lambda log: _read(log, plan, analyses, share)).persist()
        totals = read.reduce(lambda pair: pair[1])
    results = DiagnosisResults(
        log=_overview(counts, plan, everyone - counts.users, totals.forgotten_repeats),
        item_fatigue=ItemFatigue(),
        near_duplicates=contents.near_duplicates,
        metrics=FatigueMetrics.of(totals.repetition),
        analyses={a.name: breakdown(a, plan.contents, totals.analyses.get(a.name)) for a in analyses},
    )
    if totals.model is None:
        return results
    # With several BLAS threads, results would vary with the cores, and idle threads would spin between
    # products.
    with one_blas_thread():
        fitted = fit_click_model(read.map(lambda pair: pair[0][0]).persist(), plan, share, item_only=brief)
        results = add_findings(results, fitted, totals.model, logs, counts, brief=brief)
        return add_advice(results, fitted, counts, brief=brief) if with_advice else results


def _read(
    partition: Log, plan: Plan, analyses: list[Analysis], share: float
) -> tuple[list[ModelRows], _PartitionTotals]:
    """The click model's rows for a `share` of a partition's users, and the raw totals of all.

    A log of clicks alone has no click model.
    """
    rows = Impressions(partition, plan)
    log = rows.log
    # On a coarse clock, impressions that share a time did happen one after another.
    previous = previous_rows(rows.offsets, log.item.codes) if plan.clock_tick else rows.previous_ever
    forgotten = (previous >= 0) & (log.time - log.time[previous] > plan.retention)
    totals = _PartitionTotals(
        analyses={a.name: Tally.of(rows, a) for a in analyses if not a.missing(plan.contents)},
        repetition=repetition_moments(log, (previous >= 0) & ~forgotten),
        forgotten_repeats=int(forgotten.sum()),
        model=None,
    )
    if not plan.contents.has_non_clicks:
        return [], totals
    fitted = rows
    if share < 1:
        fitted = Impressions(
            partition.take(sampled(partition.user.vocabulary.keys, share)[partition.user.codes]), plan
        )
    model_rows = ModelRows.of(fitted)
    return [model_rows], replace(totals, model=_model_totals(rows, model_rows))


def _model_totals(rows: Impressions, model_rows: ModelRows) -> ModelTotals:
    # The last level is for a missing position.
    shape = len(rows.plan.segments.surfaces), len(rows.plan.positions) + 1
    levels = model_rows.adjustments.get("position", model_rows.surface * shape[1])
    outcomes = [np.bincount(model_rows.clicked, np.abs(values), 2) for values in model_rows.outcomes.values()]
    return ModelTotals(
        keys=tally_keys(rows),
        positions=np.bincount(levels, minlength=shape[0] * shape[1]).reshape(shape)[:, :-1],
        outcomes=np.array(outcomes, np.float64).reshape(-1, 2),
    )


def _overview(counts: LogCounts, plan: Plan, outliers: np.ndarray, forgotten_repeats: int) -> Overview:
    """`outliers` holds the moments of the users who were left out."""
    ends = [f"{np.datetime64(int(second), 's')}Z" for second in counts.histogram("end_seconds")[0]]
    surfaces = zip(plan.segments.surfaces.labels, plan.segments.triggered, strict=True)
    return Overview(
        rows=int(counts.users[COUNT]),
        users=int(counts.users[USERS]),
        items=len(plan.periods.keys),
        impressions=counts.slates,
        clicks=int(counts.users[TOTAL]),
        start=ends[0] if ends else None,
        end=ends[-1] if ends else None,
        has_non_clicks=plan.contents.has_non_clicks,
        retention_days=plan.retention / DAY,
        outsized_users=int(outliers[USERS]),
        outsized_rows=int(outliers[COUNT]),
        simulated=plan.contents.simulated,
        forgotten_repeats=forgotten_repeats,
        clock_minutes=plan.clock_tick / MINUTE or None,
        triggered_surfaces=tuple(name for name, triggered in surfaces if triggered),
    )
