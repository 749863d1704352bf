"""Scoring a table of candidates against a history."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.api.workspace import open_workspace
from wearout.data.attributes import columns_of, missing
from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.execution.attribute_join import attribute_joiner
from wearout.execution.bucketed_log import BucketedLog, join, sample_rows
from wearout.execution.budget import RANKING
from wearout.execution.item_rates import item_rates
from wearout.execution.local.workspace import Source
from wearout.execution.options import Resources
from wearout.execution.results import ResultTable
from wearout.execution.spark.shipping import PortableRanker
from wearout.features.batch import LogHistory
from wearout.features.far_plus import SPANS
from wearout.features.items import ItemRateSource
from wearout.io.opening import check_not_read
from wearout.io.options import ReadOptions
from wearout.io.sources.memory import kind_of
from wearout.io.tables import check_table_path
from wearout.policies.apply import apply_policy
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker, score_in_parts
from wearout.runtime.progress import notes


def rank(
    ranker: Ranker,
    candidates: Any,
    history: Any,
    policy: Policy,
    options: ReadOptions,
    resources: Resources | None = None,
    out: str | Path | None = None,
) -> Any:
    """See `Model.rank`. With `out`, the table goes to that file, and the number of rows is returned."""
    if out is not None:
        check_table_path(out)
        check_not_read(out, options, candidates, history)
    options = options.checked()
    groups = ranker.groups | policy.inputs - {"category"}
    groups = groups.union(options.groups)
    options = replace(options, groups=tuple(sorted(groups)), features=(), label_features=())
    kinds = ranker.feature_kinds
    # A few candidates' labels may all look like numbers, where those of the training log did not.
    labels = tuple(name for name in kinds if kinds[name] == "label")
    sources = (
        Source(candidates, replace(options, features=tuple(kinds), label_features=labels), "candidates"),
        Source(history, options, "history"),
    )
    with open_workspace(resources or Resources(), candidates, history) as space:
        asked, past = space.read(RANKING, *sources)
        table = _ranked(ranker, asked, past, policy)
        if out is not None:
            return table.write(out)
        index = asked.outline.index
        if not (kind_of(candidates) == "pandas" and index is candidates.index):
            found = space.table(table, asked.outline.reading.table_kind)
            return found if index is None else found.set_axis(index)
        # The caller's own table, with its index and types.
        ranked = table.frame()
        columns = {name: ranked[name].to_numpy(writable=True) for name in ("score", "rank")}
        return candidates.rename(columns=_new_names(candidates.columns)).assign(**columns)


def _ranked(ranker: Ranker, asked: BucketedLog, past: BucketedLog, policy: Policy) -> ResultTable:
    assert asked.own_rows is not None and asked.own_columns is not None
    # Each table takes the attributes that it lacks from the other.
    fill_candidates, fill_history = attribute_joiner(asked, past), attribute_joiner(past, asked)
    shipped = PortableRanker(ranker)

    table = asked.outline.item_table
    joined = (ranker.history_inputs | policy.inputs).difference(
        past.outline.columns, () if table is None else table.columns
    )

    def work(
        part: tuple[tuple[tuple[Log, Log], ItemRateSource], pl.DataFrame],
    ) -> tuple[pl.DataFrame, np.ndarray]:
        ((history, candidates), items), own = part
        history, candidates = fill_history(history, candidates), fill_candidates(candidates, history)
        if is_whole:
            check_inputs(shipped.ranker, candidates, history)
            _warn_if_no_item_matches(candidates, history)
        _check_joined(history, joined)
        batch = LogHistory(history, items).batch(_features_as_trained(shipped.ranker, candidates))
        ordering = apply_policy(
            policy, batch, candidates.list_offsets(), score_in_parts(shipped.ranker, batch)
        )
        order = np.argsort(candidates.source_row)
        return _with_ranks(own, ordering.scores[order], ordering.ranks[order]), candidates.source_row[order]

    is_whole, schema, pairs = asked.is_whole, None, past.buckets.zip(asked.buckets)
    if not is_whole:  # Check a sample of every partition first, since no single one holds all the columns.
        samples = pairs.map(lambda pair: sample_rows(fill_candidates(pair[1], pair[0]))).collect()
        check_inputs(ranker, join(list(samples.values())), fill_history(past.outline, asked.outline))
        schema = _with_ranks(asked.own_columns, np.zeros(0), np.zeros(0, np.int64)).schema
    rates = item_rates(pairs, ranker.settings.retention, SPANS)
    return ResultTable(pairs.zip(rates).zip(asked.own_rows).map(work), asked.rows, schema)


def _with_ranks(own: pl.DataFrame, scores: np.ndarray, ranks: np.ndarray) -> pl.DataFrame:
    return own.rename(_new_names(own.columns)).with_columns(score=scores, rank=ranks)


def check_inputs(ranker: Ranker, candidates: Log, history: Log) -> None:
    """Refuse to score without what the ranker was trained with."""
    for log, needed, lacks in (
        (candidates, ranker.candidate_inputs, "the candidates lack"),
        (history, ranker.history_inputs, "the history lacks"),
    ):
        if len(log) and (absent := sorted(needed - log.columns)):
            raise InputError(
                f"The model was trained with {', '.join(map(repr, absent))}, which {lacks}. Add the column, "
                f"name yours with --column {absent[0]}=NAME, or give the --items and --users files "
                "used in training."
            )
    for name, column in columns_of(candidates).items():
        if name in ranker.candidate_inputs and len(candidates) and missing(column).all():
            notes.warning("The model was trained with '%s', but no candidate has a value for it.", name)
    if len(history) and not history.has_non_clicks and not ranker.clicks_only:
        raise InputError(
            "The model was trained on what was shown and ignored, but the history has only clicks. "
            "Give a history with a 'clicked' or 'event' column."
        )


def _warn_if_no_item_matches(candidates: Log, history: Log) -> None:
    """Ids that the two tables spell differently never match, so the scores would ignore all fatigue."""
    ours, theirs = candidates.item, history.item
    if len(ours) and len(theirs) and (theirs.vocabulary.codes_of(ours.vocabulary.keys) < 0).all():
        notes.warning(
            "No candidate is in the history, so all are scored as new items. The candidates have ids such as "
            "'%s', the history '%s'.",
            *(labels[:1].decode().item() for labels in (ours, theirs)),
        )


def _check_joined(history: Log, joined: Collection[str]) -> None:
    """Columns that the history has only from the candidates must cover it, or counts would be too low."""
    for name, column in columns_of(history).items():
        if name in joined and missing(column).any():
            raise InputError(
                f"Ranking needs '{name}', which the history lacks, and the candidates give it for only some "
                "of its items. Add the column to the history, or give --items."
            )


def _features_as_trained(ranker: Ranker, candidates: Log) -> Log:
    """The candidates, with each `--feature` column as numbers or as labels, whichever the model expects."""
    features = dict(candidates.features)
    for name in features.keys() & ranker.feature_kinds:
        column, kind = features[name], ranker.feature_kinds[name]
        if isinstance(column, Labels) and kind == "number":
            if len(column.vocabulary):
                raise InputError(
                    f"The model takes '{name}' as a number, but the candidates have text there, "
                    f"such as '{column.vocabulary.names[0]}'."
                )
            features[name] = np.full(len(column), np.nan, np.float32)
        elif not isinstance(column, Labels) and kind == "label":
            texts = pl.Series(column, nan_to_null=True).cast(pl.String).str.strip_suffix(".0")
            features[name] = Labels.encode(texts)
    return replace(candidates, features=features)


def _new_names(columns: Collection[str]) -> dict[str, str]:
    """New names for the caller's own `score` and `rank` columns."""
    names = names_aside(("score", "rank"), columns)
    if "score" in names and "base_score" not in columns:
        names["score"] = "base_score"
    return names


def names_aside(ours: Collection[str], columns: Collection[str]) -> dict[str, str]:
    """A free name, such as `input_ctr`, for each of the caller's `columns` that one of `ours` would hide."""
    names = {}
    for name in ours:
        if name in columns:
            names[name] = f"input_{name}"
            while names[name] in columns:
                names[name] += "_"
    return names
