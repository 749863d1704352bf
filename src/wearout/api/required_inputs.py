"""The columns that a fitted ranker and a policy need: reading them, and refusing a table that lacks one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of, missing
from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.data.schema import SIMILAR
from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.runtime.progress import notes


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
