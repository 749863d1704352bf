"""Scoring a table of candidates against a history."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.api.output_columns import added_columns, held_by_column, names_aside
from wearout.api.required_inputs import (
    check_inputs,
    check_policy_inputs,
    features_as_trained,
    naming_the_rule,
    reading_with_policy,
)
from wearout.api.workspace import open_workspace
from wearout.data.attributes import columns_of, missing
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
from wearout.policies.engine import PolicyEngine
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
    options = replace(reading_with_policy(ranker, policy, options), features=(), label_features=())
    kinds = ranker.feature_kinds
    # A few candidates' labels may all look like numbers, where those of the training log did not.
    labels = tuple(name for name in kinds if kinds[name] == "label")
    sources = (
        Source(candidates, replace(options, features=tuple(kinds), label_features=labels), "candidates"),
        Source(history, options, "history"),
    )
    with open_workspace(resources or Resources(), candidates, history) as space:
        with naming_the_rule(policy):
            asked, past = space.read(RANKING, *sources)
        table = _ranked(ranker, asked, past, policy)
        if out is not None:
            return table.write(out)
        index = asked.outline.index
        if index is None:
            return space.table(table, asked.outline.reading.table_kind)
        table = replace(table, parts=table.parts.persist())
        kept = np.sort(np.concatenate(list(table.parts.map(lambda part: part[1]).collect().values())))
        rows = slice(None) if len(kept) == len(index) else kept
        if not (kind_of(candidates) == "pandas" and index is candidates.index):
            return space.table(table, asked.outline.reading.table_kind).set_axis(index[rows])
        # The caller's own table, with its index and types.
        ranked, added = table.frame(), added_columns(policy)
        columns = {name: ranked[name].to_numpy(writable=True) for name in added}
        return candidates.iloc[rows].rename(columns=_new_names(candidates.columns, added)).assign(**columns)


def _ranked(ranker: Ranker, asked: BucketedLog, past: BucketedLog, policy: Policy) -> ResultTable:
    assert asked.own_rows is not None and asked.own_columns is not None
    # Each table takes the attributes that it lacks from the other.
    fill_candidates, fill_history = attribute_joiner(asked, past), attribute_joiner(past, asked)
    shipped, added = PortableRanker(ranker), added_columns(policy)

    table = asked.outline.item_table
    joined = (ranker.history_inputs | policy.history_inputs).difference(
        past.outline.columns, () if table is None else table.columns
    )

    def work(
        part: tuple[tuple[tuple[Log, Log], ItemRateSource], pl.DataFrame],
    ) -> tuple[pl.DataFrame, np.ndarray]:
        ((history, candidates), items), own = part
        history, candidates = fill_history(history, candidates), fill_candidates(candidates, history)
        if is_whole:
            check_inputs(shipped.ranker, candidates, history)
            check_policy_inputs(policy, candidates, history)
            _warn_if_no_item_matches(candidates, history)
        _check_joined(history, joined)
        batch = LogHistory(history, items).batch(features_as_trained(shipped.ranker, candidates))
        engine = PolicyEngine(policy)
        ordering = engine.apply(batch, candidates.slate_offsets(), score_in_parts(shipped.ranker, batch))
        order = np.argsort(candidates.source_row)
        own = own.rename(_new_names(own.columns, added))
        own = own.with_columns(score=ordering.scores[order], rank=ordering.ranks[order])
        if engine.names:
            own = own.with_columns(held_by_column(engine, ordering.held[order]))
        kept = ~ordering.dropped[order]
        return own if kept.all() else own.filter(kept), candidates.source_row[order][kept]

    is_whole, schema, pairs = asked.is_whole, None, past.buckets.zip(asked.buckets)
    if not is_whole:  # Check a sample of every partition first, since no single one holds all the columns.
        samples = pairs.map(lambda pair: sample_rows(fill_candidates(pair[1], pair[0]))).collect()
        history = fill_history(past.outline, asked.outline)
        outlines = replace(join(list(samples.values())), embeddings=history.embeddings), history
        check_inputs(ranker, *outlines)
        check_policy_inputs(policy, *outlines)
        own_columns = asked.own_columns.rename(_new_names(asked.own_columns.columns, added))
        schema = pl.Schema({**own_columns.schema, **added})
    rates = item_rates(pairs, ranker.settings.retention, SPANS)
    return ResultTable(pairs.zip(rates).zip(asked.own_rows).map(work), asked.rows, schema)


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


def _new_names(columns: Collection[str], added: Collection[str]) -> dict[str, str]:
    """New names for those of the caller's own columns that ranking adds too."""
    names = names_aside(added, columns)
    if "score" in names and "base_score" not in columns:
        names["score"] = "base_score"
    return names
