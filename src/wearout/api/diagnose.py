"""`wearout.diagnose` and `wearout.fatigue_metrics`: measuring fatigue in a log, and in ranked slates."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from wearout.api.workspace import JobKeywords, open_workspace, split_options
from wearout.data.attributes import rows_about, with_side_tables
from wearout.data.log import Log
from wearout.data.schema import SCHEMA
from wearout.diagnosis.log_counts import LogColumns
from wearout.diagnosis.pipeline import examine_buckets
from wearout.diagnosis.repetition import FatigueMetrics, ranked_moments
from wearout.diagnosis.results import DiagnosisResults, plain
from wearout.errors import InputError
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.budget import DIAGNOSING, Budget
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.execution.sample import buckets_to_diagnose
from wearout.features.sweep import RETENTION_DAYS
from wearout.io.options import ReadOptions
from wearout.rankers.base import Settings
from wearout.report.page import in_notebook, render
from wearout.report.questions.answers import Answers
from wearout.report.questions.first_screen import headline
from wearout.report.questions.terminal import findings_text
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.outputs import new_folder
from wearout.runtime.settings import parse_settings

TOP = 10


@dataclass(frozen=True, repr=False)
class Diagnosis(DiagnosisResults):
    """The result of `diagnose`. Its fields are those of `diagnosis.json`. A notebook shows its report."""

    def __repr__(self) -> str:
        return f"<Diagnosis: {headline(Answers.of(self)).title}>"

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    @property
    def summary(self) -> str:
        """The findings in plain words: the verdict, a line for each key that tires users, and the cost."""
        return findings_text(Answers.of(self))

    def html(self) -> str:
        """The report, as one HTML page that works offline."""
        return render(self)

    def to_json(self) -> str:
        """The text of `diagnosis.json`."""
        return json.dumps(plain(self), indent=1, allow_nan=False) + "\n"

    def save(self, folder: str | Path) -> None:
        """Write `report.html`, `diagnosis.json` and `policy.toml`."""
        with new_folder(folder, "diagnosis") as draft:
            (draft / "report.html").write_text(self.html(), encoding="utf-8")
            (draft / "diagnosis.json").write_text(self.to_json(), encoding="utf-8")
            (draft / "policy.toml").write_text(self.policy.to_toml(), encoding="utf-8")


@documents_keywords(ReadOptions, Resources)
def diagnose(
    log: Any,
    *,
    retention_days: float = RETENTION_DAYS,
    ranked: Any = None,
    top: int = TOP,
    **options: Unpack[JobKeywords],
) -> Diagnosis:
    """Find out whether users tire of repeats, where, what it costs, and which cap would help.

    Args:
        log: Anything that `read_log` takes, or a Spark DataFrame. A verdict needs the impressions that were
            ignored as well as those that were clicked.
        retention_days: How long an impression counts as an earlier one.
        ranked: The output of `rank`. If it is given, the result also holds `ranked_metrics`.
        top: How many items of each `ranked` slate count as shown.

    Returns:
        The findings. `summary` gives them in words, and `save` writes the report and `diagnosis.json`.

    Raises:
        InputError: If the log cannot be read, an option is invalid, or `ranked` has no `rank` column.
    """
    return _diagnosed(diagnose_buckets, log, ranked, top, retention_days, options)


def diagnose_buckets(log: BucketedLog, retention: int, budget: Budget) -> Diagnosis:
    """Diagnose a log that has been read already. `retention` is in microseconds."""
    buckets, note = buckets_to_diagnose(log, budget)
    findings = examine_buckets(buckets, LogColumns.of(log.outline), retention)
    return Diagnosis(**vars(replace(findings, sampled=note)))


@documents_keywords(ReadOptions, Resources)
def fatigue_metrics(
    log: Any,
    ranked: Any = None,
    *,
    top: int = TOP,
    retention_days: float = RETENTION_DAYS,
    **options: Unpack[JobKeywords],
) -> FatigueMetrics:
    """Measure how repetitive a log is, or how repetitive a ranker's slates would be.

    Args:
        log: Anything that `read_log` takes, or a Spark DataFrame.
        ranked: The output of `rank`. If it is given, its rows are measured, with `log` as their history.
        top: How many items of each `ranked` slate count as shown.
        retention_days: How long an impression counts as an earlier one.

    Returns:
        The repeat rate, the share of clicks lost to item fatigue, and FRec's Concentration and #Category.

    Raises:
        InputError: If the log cannot be read, an option is invalid, or `ranked` has no `rank` column.
    """
    diagnosis = _diagnosed(_item_fatigue_alone, log, ranked, top, retention_days, options)
    return diagnosis.ranked_metrics or diagnosis.metrics


def _item_fatigue_alone(log: BucketedLog, retention: int, budget: Budget) -> Diagnosis:
    """As much of `diagnose_buckets` as the metrics need."""
    buckets, columns = buckets_to_diagnose(log, budget)[0], LogColumns.of(log.outline)
    return Diagnosis(
        **vars(examine_buckets(buckets, columns, retention, raw_curves=False, brief=True, with_advice=False))
    )


def _diagnosed(
    examine: Callable[[BucketedLog, int, Budget], Diagnosis],
    log: Any,
    ranked: Any,
    top: int,
    retention_days: float,
    options: JobKeywords,
) -> Diagnosis:
    """Read the log and `examine` it. If there are `ranked` slates, add their metrics."""
    retention = parse_settings(Settings, {"retention_days": retention_days}).retention
    reading, resources = split_options(options)
    sources = [Source(log, reading), *([] if ranked is None else [_ranked_source(ranked, top, reading)])]
    with open_workspace(resources, log, ranked) as space:
        log, *lists = space.read(DIAGNOSING, *sources)
        if lists and lists[0].outline.reading.mapping.get("position") != "rank":
            raise InputError("The ranked rows have no 'rank' column. Give the output of `wearout rank`.")
        diagnosis = examine(log, retention, space.budget)
        if not lists:
            return diagnosis
        measured = _ranked_metrics(log, lists[0], top, retention, diagnosis)
    return replace(diagnosis, ranked_metrics=measured, ranked_top=top)


def _ranked_source(ranked: Any, top: int, options: ReadOptions) -> Source:
    """How to read ranked rows: with the log's column names and time format, and `rank` as the position."""
    if top < 1:
        raise InputError(f"The top of a list holds at least 1 item, not {top}.")
    columns = {**options.columns, "position": "rank", "base_score": ""}
    columns = {ours: theirs for ours, theirs in columns.items() if ours in SCHEMA}
    reading = ReadOptions(columns=columns, timezone=options.timezone, time_format=options.time_format)
    return Source(ranked, reading, "candidates")


def _ranked_metrics(
    log: BucketedLog, lists: BucketedLog, top: int, retention: int, diagnosis: Diagnosis
) -> FatigueMetrics:
    multipliers, items = np.array(diagnosis.item_fatigue.multipliers), log.outline.item_table

    def moments(pair: tuple[Log, Log]) -> dict[str, np.ndarray]:
        history, ranked = pair
        ranks = np.zeros(0) if ranked.position is None else ranked.position
        best = with_side_tables(ranked, rows_about(items, ranked.item), None, set()).take(ranks <= top)
        return ranked_moments(
            history, best, ranks[ranks <= top], retention, multipliers if multipliers.size else None
        )

    return FatigueMetrics.of(log.buckets.zip(lists.buckets).reduce(moments))
