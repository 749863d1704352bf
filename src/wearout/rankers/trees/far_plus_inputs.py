"""Choosing the inputs of `far-plus` for a log: its keys, its features, and the weights that vary by label."""

from collections.abc import Collection

import numpy as np

from wearout.data.log import Log
from wearout.data.schema import RANKER_INPUTS, SCHEMA, SIMILAR
from wearout.features.embedding_taste import EMBEDDING_FEATURES, EmbeddingTaste
from wearout.features.encoding import Context, LabelRates, ScoreRates
from wearout.features.far_plus import (
    ITEM_RATES,
    OF_OTHER_ITEMS,
    USER_RATES,
    FarPlusFeatures,
    group_prefix,
    outcome_feature,
)
from wearout.features.items import view_tallies
from wearout.features.sweep import FADING, HALF_LIVES
from wearout.rankers.base import Training
from wearout.rankers.position_bias import PositionBias, surface_keys
from wearout.rankers.trees.label_effects import LEVEL, LabelEffects

ITEM, SURFACE = "item", "surface"

_STREAKS = ("views_since_click", "session_views")
_CLICKS = ("clicks_before", "clicks_decayed_120")
_EXPOSURE = (*FADING[: len(HALF_LIVES)], *_CLICKS, *_STREAKS)
_SECOND_CURVES = {"views_decayed_7680": 10.0, "views_decayed_960": 10.0, "clicks_before": 0.1}
"""The shifts of the counts' second curves. A large one is nearly straight, and a small one nearly a step."""
_OF_THE_ITEM = (*_SECOND_CURVES, *(f"second:{name}" for name in _SECOND_CURVES))
"""The terms that say how an item wears out, and whether users want it again after a click."""
_OF_A_KEY = "other_views_decayed_7680"
_FEWEST_SCORES = 200
"""A surface with fewer rows has no scale of its own for `base_score`."""


def fit_features(
    training: Training,
    sample: np.ndarray,
    context: Context,
    position_bias: PositionBias,
    prior_clicks: float,
    fatigue: bool,
) -> FarPlusFeatures:
    """The constants behind the features. `sample` holds the indices of some of the training rows."""
    log = training.log
    labels = {"category": context.categories} if log.category is not None else {}
    keys = {**log.groups, **({SURFACE: log.segments[SURFACE]} if _has_surfaces(log) else {})}
    for name, column in keys.items():
        # A cluster of near-duplicates changes its key as items join it, so nothing is learned about one.
        learned = None if name == SIMILAR else column
        labels[name] = LabelRates.fit(learned, log.clicked, training.train, is_group=name in log.groups)
    taste = None if log.embeddings is None else EmbeddingTaste.fit(log.embeddings, log.item[sample].keys())
    return FarPlusFeatures(
        context.click_rate,
        _tally_weights(position_bias, log, sample),
        labels,
        prior_clicks,
        every_value=True,
        clicks_alone=not fatigue,
        outcomes=tuple(log.outcomes),
        embedding_taste=taste,
    )


def fit_score_scales(log: Log, sample: np.ndarray) -> tuple[ScoreRates, dict[int, ScoreRates]]:
    """The scale of `base_score` over the sampled rows, and on each surface, which may have its own ranker."""
    if log.base_score is None:
        return ScoreRates(), {}
    scores, surface = log.base_score[sample], surface_keys(log, sample)
    keys, counts = np.unique(surface, return_counts=True)
    own_scale = keys[counts >= _FEWEST_SCORES].tolist() if _has_surfaces(log) else []
    by_surface = {key: ScoreRates.standardising(scores[surface == key]) for key in own_scale}
    return ScoreRates.standardising(scores), by_surface


def feature_names(measurer: FarPlusFeatures) -> tuple[list[str], list[str], list[str]]:
    """The rates and the counts that both stages take, and the features for the trees alone."""
    prefixes = [group_prefix(name) for name in measurer.labels]
    owners = ("", "user_", *prefixes)
    outcomes = [outcome_feature(outcome, prefix) for outcome in measurer.outcomes for prefix in owners]
    embeddings = EMBEDDING_FEATURES if measurer.embedding_taste else ()
    for_trees = [prefix + "time_since_last_click" for prefix in owners]
    if measurer.clicks_alone:
        counts = [prefix + name for prefix in ("", "user_") for name in _CLICKS]
        counts += [f"{prefix}other_{name}" for prefix in prefixes for name in _CLICKS]
        return [*ITEM_RATES, *embeddings[:1]], [*counts, *outcomes, "item_views"], for_trees
    rates = [*ITEM_RATES, *USER_RATES, *(prefix + "affinity" for prefix in prefixes), *embeddings]
    counts = [prefix + name for prefix in ("", "user_") for name in _EXPOSURE]
    counts += [prefix + name for prefix in prefixes for name in (*OF_OTHER_ITEMS, *_STREAKS)]
    for_trees += [prefix + name for prefix in owners[1:] for name in ("views_before", "time_since_last_view")]
    return rates, [*counts, *outcomes, "item_views"], for_trees


def second_terms(counts: Collection[str]) -> tuple[dict[str, str], dict[str, float]]:
    """The features and shifts of the terms that let an effect bend more or less than log(1 + count)."""
    features, shifts = {}, {}
    for count in counts:
        for name, shift in _SECOND_CURVES.items():
            if count == name or (count.endswith(f"other_{name}") and name != "clicks_before"):
                features[f"second:{count}"], shifts[f"second:{count}"] = count, shift
    return features, shifts


def varying_weights(log: Log, measurer: FarPlusFeatures, terms: Collection[str]) -> dict[str, LabelEffects]:
    """For each column of labels, the terms whose weights its labels may change. The broadest come first.

    Any label may change how the item wears out. A segment may change how any key does, and a key's label
    how that key does.
    """
    of_keys = {name: group_prefix(name) + _OF_A_KEY for name in measurer.labels}
    wanted: dict[str, tuple[str, ...]] = {}
    for name in _segments(log):
        wanted[name] = (LEVEL, "base_score", *_OF_THE_ITEM, *of_keys.values())
    for name, own in of_keys.items():
        if name != SIMILAR:
            wanted.setdefault(name, (LEVEL, *_OF_THE_ITEM, own))
    if ITEM not in log.columns:  # A user's own column of that name would hide the item's id.
        wanted[ITEM] = _OF_THE_ITEM  # An item's level is its `item_rate`, which stays up to date.
    known = {LEVEL, *terms}
    return {name: LabelEffects(tuple(term for term in own if term in known)) for name, own in wanted.items()}


def _has_surfaces(log: Log) -> bool:
    """Whether the log names surfaces, in a column that is not also a `--feature`."""
    return SURFACE in log.segments and SURFACE not in log.features


def _segments(log: Log) -> list[str]:
    """The segments that are known when ranking, and that are not read as a `--feature` already."""
    labels = [name for name in RANKER_INPUTS if SCHEMA[name].kind in ("label", "group")]
    return [
        name
        for name in log.segments
        if name not in log.features and name != SIMILAR and (name in labels or name not in SCHEMA)
    ]


def _tally_weights(position_bias: PositionBias, log: Log, sample: np.ndarray) -> tuple[float, float, float]:
    """The weights of an item's three impression tallies that best match the bias of the sampled rows."""
    if log.position is None or not position_bias.curves:
        return 1.0, 0.0, 0.0
    distinct, index, rows = np.unique(log.position[sample], return_inverse=True, return_counts=True)
    wanted = np.bincount(index, position_bias.at(log, sample)) / rows
    scale = np.sqrt(rows / wanted)
    mix = np.linalg.lstsq(view_tallies(distinct)[:, [0, 2, 3]] * scale[:, None], wanted * scale)[0]
    views, steep, gentle = mix.round(8).tolist()
    return views, steep, gentle
