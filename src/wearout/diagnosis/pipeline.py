"""The diagnosis as passes over buckets of whole users, wherever those are kept."""

from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from wearout.data.log import DAY, Log
from wearout.data.slices import slices_of
from wearout.diagnosis.adjusted import adjust
from wearout.diagnosis.click_model.item_periods import ItemPeriods
from wearout.diagnosis.click_model.model import ClickModel, Exposures
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.log_counts import LogColumns, LogCounts
from wearout.diagnosis.outliers import ActivityLimits
from wearout.diagnosis.plan import Plan
from wearout.diagnosis.raw.analyses import ANALYSES
from wearout.diagnosis.raw.breakdowns import Analysis, Tally, breakdown
from wearout.diagnosis.repetition import FatigueMetrics, repetition_moments
from wearout.diagnosis.results import DiagnosisResults, ItemFatigue, Overview
from wearout.features.sweep import RETENTION
from wearout.metrics.intervals import COUNT, TOTAL, USERS
from wearout.runtime.partitions import Partitions
from wearout.runtime.progress import task


@dataclass(frozen=True, eq=False)
class _PartitionTotals:
    analyses: dict[str, Tally]
    repetition: dict[str, np.ndarray]
    fatigue: tuple[np.ndarray, ...]


def examine(log: Log, retention: int = RETENTION, *, raw_curves: bool = True) -> DiagnosisResults:
    """Diagnose a log in memory. `retention` is in microseconds."""
    return examine_buckets(slices_of(log), LogColumns.of(log), retention, raw_curves=raw_curves)


def examine_buckets(
    buckets: Partitions[Log], contents: LogColumns, retention: int, *, raw_curves: bool = True
) -> DiagnosisResults:
    with task("Surveying the log"):
        survey = buckets.reduce(LogCounts.of)
        everyone = survey.users
        if limits := ActivityLimits.exceeded_in(survey.histograms):
            buckets = buckets.map(limits.within).persist()
            survey = buckets.reduce(LogCounts.of)
        if survey.users[TOTAL] == survey.users[COUNT] > 1:  # An export that kept only the clicks.
            contents = replace(contents, has_non_clicks=False)
        model = ClickModel(Plan.of(survey, ItemPeriods.of(buckets, survey), contents, retention))
    contents = model.plan.contents
    analyses = [a for a in ANALYSES if raw_curves and not (a.clicks_only and contents.has_non_clicks)]
    with task("Counting earlier views"):
        read = buckets.map(lambda bucket: _read(bucket, model, analyses)).persist()
        sums = read.reduce(lambda pair: pair[1])
    findings = DiagnosisResults(
        log=_overview(survey, model.plan, everyone - survey.users),
        item_fatigue=ItemFatigue(),
        metrics=FatigueMetrics.of(sums.repetition),
        analyses={a.name: breakdown(a, contents, sums.analyses.get(a.name)) for a in analyses},
    )
    if not contents.has_non_clicks:
        return findings
    # Between the fit's small products, BLAS's own threads would spin on the cores that the buckets need.
    with threadpool_limits(1, "blas"):
        return adjust(
            findings, buckets, read.map(lambda pair: pair[0]).persist(), model, survey, sums.fatigue
        )


def _read(bucket: Log, model: ClickModel, analyses: list[Analysis]) -> tuple[Exposures, _PartitionTotals]:
    rows = Impressions(bucket, model.plan)
    exposures, fatigue = model.exposures(rows)
    tallies = {a.name: Tally.of(rows, a) for a in analyses if not a.missing(model.plan.contents)}
    return exposures, _PartitionTotals(
        tallies, repetition_moments(rows.log, rows.item["views_before"]), fatigue
    )


def _overview(survey: LogCounts, plan: Plan, outsized: np.ndarray) -> Overview:
    """`outsized` holds the moments of the users who were left out."""
    ends = [f"{np.datetime64(int(second), 's')}Z" for second in survey.histogram("end_seconds")[0]]
    return Overview(
        rows=int(survey.users[COUNT]),
        users=int(survey.users[USERS]),
        items=len(plan.cells.keys),
        impressions=survey.lists,
        clicks=int(survey.users[TOTAL]),
        start=ends[0] if ends else None,
        end=ends[-1] if ends else None,
        has_non_clicks=plan.contents.has_non_clicks,
        retention_days=plan.retention / DAY,
        outsized_users=int(outsized[USERS]),
        outsized_rows=int(outsized[COUNT]),
        simulated=plan.contents.simulated,
    )
