"""FAR's features, and a saved model's inputs, as a table for the user's own models."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import polars as pl

from wearout.api.model import Model, load
from wearout.api.output_columns import names_aside
from wearout.api.required_inputs import check_inputs, features_as_trained, reading_for
from wearout.api.workspace import JobKeywords, open_workspace, split_options
from wearout.data.log import Log
from wearout.data.ordering import sort_order
from wearout.errors import InputError
from wearout.execution import budget
from wearout.execution.bucketed_log import BucketedLog
from wearout.execution.item_rates import item_rates
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.execution.results import ResultTable
from wearout.execution.spark.shipping import PortableRanker
from wearout.features import far
from wearout.features.batch import ROWS_IN_CACHE, Batch, LogHistory
from wearout.features.far import MEASURED
from wearout.features.far_columns import candidate_columns, history_columns
from wearout.features.far_plus import SPANS
from wearout.features.items import ItemRateSource, LogItemRates
from wearout.io.opening import check_not_read
from wearout.io.options import ReadOptions
from wearout.io.read import already_read
from wearout.io.sources.memory import kind_of
from wearout.io.tables import check_table_path, log_frame, slate_numbers
from wearout.metrics.groups import GROUP_NAMES, group_of
from wearout.rankers.base import Ranker, Settings
from wearout.runtime.keywords import documents_keywords
from wearout.runtime.progress import task
from wearout.runtime.settings import parse_settings
from wearout.runtime.threads import in_threads, row_spans, side_by_side

FEATURES = [*(name for name in far.FEATURES if name != "user_category"), "user_clicks_before"]
"""The feature columns that `fatigue_features` always gives. pandas needs a list here."""

_LABELS = ("user_category", "gender", "item_topic_category")
_WITH_MODEL = 4
"""A model's inputs make a row about this many times as large."""

_ENCODED = (*_LABELS, "base_score")
"""The columns that a model reads in an encoded form, which is written beside them."""


@documents_keywords(ReadOptions, Resources)
def fatigue_features(
    log: Any,
    model: Model | str | Path | None = None,
    *,
    retention_days: float | None = None,
    out: str | Path | None = None,
    **options: Unpack[JobKeywords],
) -> Any:
    """Compute the FAR paper's fatigue features for each impression of a log, for use in your own models.

    Args:
        log: Anything that `read_log` takes.
        model: A tree or `discount` model, or its folder. Every input of the model is added, and for trees
            `user_category`, whose thresholds are fixed in training.
        retention_days: How long an event is remembered. By default as for the model, or else 28.
        out: A .parquet or .csv file to write the table to, without holding it in memory.

    Returns:
        The impressions, in the order of the input, with the `FEATURES` columns; times are in minutes. The
        table is of the kind that was given. A pandas table keeps its index labels, and a Spark DataFrame
        has no set order. With `out`, the number of rows instead.

    Raises:
        InputError: If the log cannot be read or lacks a column that the model needs, or the model is of
            another kind.
    """
    reading, resources = split_options(options)
    if out is not None:
        check_table_path(out)
        check_not_read(out, reading, log)
    settings, ranker = Settings(), None
    if model is not None:
        ranker = (model if isinstance(model, Model) else load(model)).ranker
        if type(ranker).feature_columns is Ranker.feature_columns:
            raise InputError(
                f"A '{ranker.name}' model has no features to write. Give a tree or 'discount' model, or none."
            )
        settings, reading = ranker.settings, reading_for(ranker, reading)
    if isinstance(log, Log):
        already_read(log, reading)
    if retention_days is not None:
        settings = parse_settings(Settings, {"retention_days": retention_days})
        if ranker is not None:
            ranker = copy(ranker)
            ranker.settings = ranker.settings.model_copy(update=dict(settings))
    with open_workspace(resources, log) as space:
        (buckets,) = space.read(
            budget.FEATURES * (1 if ranker is None else _WITH_MODEL), Source(log, reading)
        )
        with task("Computing features"):
            table = _features(buckets, settings.retention, ranker)
            if out is not None:
                return table.write(out)
            found = space.table(table, buckets.outline.reading.table_kind)
            return _for_pandas(found, buckets) if kind_of(found) == "pandas" else found


def _for_pandas(features: Any, log: BucketedLog) -> Any:
    """Give each impression its input row's index label, for pandas to join on; make labels categorical."""
    if (index := log.outline.index) is not None:
        kept = np.zeros(len(index), bool)
        for rows in log.buckets.map(lambda bucket: bucket.source_row[bucket.shown]):
            kept[rows] = True
        features.index = index if kept.all() else index[kept]
    for name in features.columns.intersection(_LABELS):
        features[name] = features[name].astype("category")
    return features


def _features(log: BucketedLog, retention: int, ranker: Ranker | None) -> ResultTable:
    first_slates = np.zeros(len(log.buckets), np.int64)
    if log.outline.impression is None and not log.is_whole:  # Slate numbers run across buckets.
        slates = log.buckets.map(lambda bucket: len(bucket.slate_offsets()) - 1).collect()
        first_slates[1:] = np.cumsum(list(slates.values()))[:-1]

    shipped, embeddings = None if ranker is None else PortableRanker(ranker), log.outline.embeddings

    def work(number: int, part: tuple[Log, ItemRateSource]) -> tuple[pl.DataFrame, np.ndarray]:
        bucket, items = replace(part[0], embeddings=embeddings), part[1]
        order, places = _input_order(bucket)
        thresholds = None if shipped is None else shipped.ranker.click_thresholds
        inputs = {} if shipped is None else _model_inputs(shipped.ranker, bucket, items, order)
        # Counting the items uses only one core, so the sweep runs meanwhile.
        of_history, impressions = side_by_side(
            lambda: history_columns(bucket, retention, places, len(order)),
            lambda: _impressions(bucket, items, retention, order, first_slates[number]),
        )
        rows, of_candidates, positions = impressions
        return _feature_frame(bucket, rows, of_history | of_candidates | inputs, thresholds), positions

    spans = () if ranker is None else SPANS
    rates = item_rates(log.buckets.map(lambda bucket: (bucket, bucket)), retention, spans)
    schema = None if log.is_whole else work(0, (log.outline, LogItemRates(log.outline)))[0].schema
    return ResultTable(log.buckets.zip(rates).map_with_index(work), log.rows, schema)


def _model_inputs(ranker: Ranker, log: Log, items: ItemRateSource, order: np.ndarray) -> dict[str, pl.Series]:
    """The model's inputs that FAR's table does not hold already, for the rows `order` of the log."""
    check_inputs(ranker, log, log)
    batch = LogHistory(log, items).batch(features_as_trained(ranker, log))

    def measure_part(part: tuple[slice, Batch]) -> pl.DataFrame:
        return pl.DataFrame(
            pl.Series(
                f"{name}_encoded" if name in _ENCODED else name, column.astype(np.float32), nan_to_null=True
            )
            for name, column in ranker.feature_columns(part[1]).items()
            if name not in MEASURED or name == "item_age"  # A model may count age without `published`.
        )

    return pl.concat(in_threads(measure_part, batch.parts(ROWS_IN_CACHE)))[order].to_dict()


def _impressions(
    log: Log, items: ItemRateSource, retention: int, order: np.ndarray, first_slate: int
) -> tuple[pl.DataFrame, dict[str, pl.Series], np.ndarray]:
    """The rows `order` of the log as a table, their features that need no history, and their `source_row`."""
    slates = slate_numbers(log, first_slate)[order] if log.impression is None else None
    ordered = replace(log, outcome_times={}).take(order)
    return log_frame(ordered, slates), candidate_columns(ordered, items, retention), ordered.source_row


def _feature_frame(
    log: Log, rows: pl.DataFrame, measured: dict[str, pl.Series], click_thresholds: tuple[int, int] | None
) -> pl.DataFrame:
    """The `rows` of a log with FAR's features, and then the other `measured` columns."""
    columns: dict[str, pl.Series | pl.Expr] = dict(measured)
    for name, source in (("gender", "gender"), ("item_topic_category", "category")):
        columns[name] = pl.col(source) if source in rows.columns else pl.lit(None, pl.String)
    if not log.has_non_clicks:  # Every view is a click, so there is no rate to measure.
        columns["ctr"] = pl.lit(None, pl.Float32)
    if click_thresholds is not None:
        groups = group_of(measured["user_clicks_before"].to_numpy(), click_thresholds)
        columns["user_category"] = pl.Series(GROUP_NAMES).gather(groups)
    names = [name for name in dict.fromkeys((*far.FEATURES, *measured)) if name in columns]
    rows = rows.rename(
        names_aside({*log.groups, *log.features, *log.by, *log.outcomes}.intersection(names), rows.columns)
    )
    return rows.select(pl.exclude(names), *(columns[name].alias(name) for name in names))


def _input_order(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """The rows that are impressions, in the order of the input, and each row's index among them, or -1."""
    if log.shown.all() and log.source_row.max(initial=-1) == len(log) - 1:  # Nothing was merged or set aside.
        places, order = np.asarray(log.source_row, np.int64), np.empty(len(log), np.int64)

        def invert(rows: slice) -> None:
            order[places[rows]] = np.arange(rows.start, rows.stop)

        in_threads(invert, row_spans(len(log)))
    else:
        order = sort_order(log.source_row)
        order, places = order[log.shown[order]], np.full(len(log), -1)
        places[order] = np.arange(len(order))
    return order, places
