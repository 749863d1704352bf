"""Scoring a table of candidates against a history."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.api.workspace import open_workspace
from wearout.data.attributes import columns_of, missing
from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.data.schema import SIMILAR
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


def reading_for(ranker: Ranker, reading: ReadOptions) -> ReadOptions:
    """The reading options, with the extra columns and the threshold that a ranker was trained with."""
    reading, kinds = reading.checked(), ranker.feature_kinds
    groups = ranker.groups if ranker.similar_threshold is None else ranker.groups - {SIMILAR}
    return replace(
        reading,
        groups=(*reading.groups, *sorted(groups)),
        features=(*reading.features, *kinds),
        label_features=(*reading.label_features, *(name for name in kinds if kinds[name] == "label")),
        by=(*reading.by, *sorted(ranker.segments)),
        outcomes=(*reading.outcomes, *sorted(ranker.outcomes)),
        similar_threshold=reading.similar_threshold or ranker.similar_threshold,
    ).checked()


def reading_with_policy(ranker: Ranker, policy: Policy, options: ReadOptions) -> ReadOptions:
    """The options, with the columns added that the ranker and the policy read, other than features."""
    given, options = options, reading_for(ranker, options)
    groups = (policy.groups - {SIMILAR}).union(options.groups)
    return replace(
        options,
        groups=tuple(sorted(groups)),
        features=given.features,
        label_features=given.label_features,
        by=tuple(sorted((policy.segments - groups).union(options.by))),
        outcomes=tuple(sorted(policy.outcomes.union(options.outcomes))),
        similar_threshold=options.similar_threshold or policy.similar_threshold,
    )


@contextmanager
def naming_the_rule(policy: Policy) -> Iterator[None]:
    """If a column that a rule names cannot be found while a table is read, say which rule that is."""
    try:
        yield
    except InputError as error:
        for name in policy.inputs | policy.outcomes:
            _, found, reason = str(error).partition(f" {name} names no column")
            if found:
                raise InputError(f"The policy's {policy.first_use(name)}:{found}{reason}") from None
        raise


def added_columns(policy: Policy) -> pl.Schema:
    """The columns that ranking adds to a table."""
    held_by = {"held_by": pl.String()} if policy.named_rules else {}
    return pl.Schema({"score": pl.Float64(), "rank": pl.Int64(), **held_by})


def held_by_column(engine: PolicyEngine, held: np.ndarray) -> pl.Series:
    """For some rows of `Ordering.held`, the names of the rules with "|" between them. Null if none holds."""
    names = pl.DataFrame({str(number): column for number, column in enumerate(held.T)}).select(
        pl.concat_str(
            (pl.when(pl.nth(number)).then(pl.lit(name)) for number, name in enumerate(engine.names)),
            separator="|",
            ignore_nulls=True,
        )
    )
    return names.to_series().replace("", None).alias("held_by")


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


def check_policy_inputs(policy: Policy, candidates: Log, history: Log) -> None:
    """Refuse rules that could never hold anything, for lack of a column."""
    for log, needed, lacks in (
        (candidates, policy.inputs, "the candidates lack"),
        (history, policy.history_inputs | policy.outcomes, "the history lacks"),
    ):
        if len(log) and (absent := sorted(needed - log.columns)):
            name = absent[0]
            remedy = f"Add the column, name yours with --column {name}=NAME, or give it in --items or --users"
            raise InputError(
                f"The policy's {policy.first_use(name)} names '{name}', which {lacks}. "
                + ("Give --items with an 'embedding' column." if name == "similar" else f"{remedy}.")
            )


def check_inputs(ranker: Ranker, candidates: Log, history: Log) -> None:
    """Refuse to score without what the ranker was trained with."""
    for log, needed, lacks in (
        (candidates, ranker.candidate_inputs, "the candidates lack"),
        (history, ranker.history_inputs, "the history lacks"),
    ):
        if len(log) and (absent := sorted(needed - log.columns)):
            if "embedding" in absent or (SIMILAR in absent and ranker.similar_threshold is not None):
                raise InputError(
                    "The model was trained with embeddings. Give --items with an 'embedding' column."
                )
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


def features_as_trained(ranker: Ranker, candidates: Log) -> Log:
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


def _new_names(columns: Collection[str], added: Collection[str]) -> dict[str, str]:
    """New names for those of the caller's own columns that ranking adds too."""
    names = names_aside(added, columns)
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
