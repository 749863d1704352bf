"""Refusing a column that gives the label away. Such a model looks perfect offline and is useless live."""

from collections.abc import Collection

import numpy as np

from wearout.data.attributes import columns_of, has_own_similar, missing
from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.data.schema import OUTCOMES, RANKER_INPUTS, SCHEMA, SIMILAR
from wearout.errors import InputError
from wearout.io.columns import normal
from wearout.metrics.ranking import auc

_PUBLIC_OUTCOMES = (
    "play_time read_time scroll_percentage long_view is_like is_follow is_comment is_forward is_hate "
    "is_profile_enter profile_stay_time comment_stay_time next_read_time next_scroll_percentage "
    "play_time_ms watch_time"
)
"""Columns of the public data sets that record what happened after the impression."""
_OUTCOME_NAMES = frozenset(
    normal(name)
    for names in (_PUBLIC_OUTCOMES, *(f"{name} {SCHEMA[name].aliases}" for name in OUTCOMES))
    for name in names.split()
) - {"label"}
"""Beside a real `clicked`, a column called `label` may be anything, so it is judged by its values alone."""

_ONLY_WITH_CLICKS = "some of its values come only with a click"
_LEAKING_AUC = 0.88
_FEWEST_PER_CLASS = 30
"""With fewer clicks than this, or fewer non-clicks, a column's values prove nothing."""
_SAMPLE_ROWS, _BINS = 200_000, 64


def refuse_leaks(log: Log, names: Collection[str]) -> None:
    """Raise `InputError` for the first of the named columns that must be an outcome."""
    if not (names and log.has_non_clicks):
        return
    rows = np.flatnonzero(log.shown)
    rows = rows[:: len(rows) // _SAMPLE_ROWS + 1]
    clicked = log.clicked[rows]
    for name, column in columns_of(log).items():
        if name not in names or (name == SIMILAR and not has_own_similar(log)):
            continue
        if name in log.features:
            reason = _known_outcome(name) or _evidence(_bins(column[rows]), clicked)
            what = f"--feature {name}"
            way_out = f"Leave it out, or name an upstream model's prediction with --column base_score={name}"
        elif name in log.groups or (name in log.by and name not in SCHEMA):
            # An author or a brand may predict clicks well, but never perfectly.
            leaks = _only_with_clicks(_bins(column[rows]), clicked)
            reason = _known_outcome(name) or (_ONLY_WITH_CLICKS if leaks else None)
            what, way_out = f"{'--group' if name in log.groups else '--by'} {name}", "Leave it out"
        elif name in RANKER_INPUTS and name != "position":
            # It may have been joined from a table of clicks, or `score` may be a rating. Position is never
            # known when ranking, so it cannot leak into a live score.
            leaks = _only_with_clicks(missing(column[rows]).astype(np.int64), clicked)
            reason = "whether it has a value depends on the click" if leaks else None
            what = f"The column '{log.reading.mapping.get(name, name)}'"
            way_out = f"Give it for every row, or ignore it with --column {name}="
        else:
            continue
        if reason:
            raise InputError(
                f"{what} gives the label away: {reason}, which cannot be known when ranking. {way_out}."
            )


def _known_outcome(name: str) -> str | None:
    return "it records what the user did" if normal(name) in _OUTCOME_NAMES else None


def _only_with_clicks(bins: np.ndarray, clicked: np.ndarray) -> bool:
    """Whether a bin has so many rows, nearly all clicked, that neither chance nor a fine item explains it."""
    if min(clicked.sum(), (~clicked).sum()) < _FEWEST_PER_CLASS:
        return False
    mean, impressions, clicks = clicked.mean(), np.bincount(bins), np.bincount(bins, clicked)
    ignored = 1 - clicks / np.maximum(impressions, 1)
    return bool(
        ((impressions * -np.log(mean) > 25) & (impressions >= 20) & (ignored < 0.02 * (1 - mean))).any()
    )


def _evidence(bins: np.ndarray, clicked: np.ndarray) -> str | None:
    """Why a binned column must be an outcome, or None if it need not be."""
    if min(clicked.sum(), (~clicked).sum()) < _FEWEST_PER_CLASS:
        return None
    if _only_with_clicks(bins, clicked):
        return _ONLY_WITH_CLICKS
    # Click rates are fitted on one half and judged on the other, or any id would seem to predict.
    half = np.random.default_rng(0).random(len(bins)) < 0.5
    rates = (np.bincount(bins, clicked & half) + clicked.mean()) / (np.bincount(bins, half) + 1)
    alone = auc(rates[bins[~half]], clicked[~half])
    return f"alone it tells clicks from the rest with an AUC of {alone:.2f}" if alone > _LEAKING_AUC else None


def _bins(column: np.ndarray | Labels) -> np.ndarray:
    """Missing values get bin 0. A common value, such as a play time of 0, has a bin of its own."""
    if isinstance(column, Labels):
        return column.codes + 1
    known = column[~np.isnan(column)]
    edges = np.unique(np.quantile(known, np.arange(_BINS) / _BINS, method="lower")) if len(known) else known
    return np.where(
        np.isnan(column), 0, edges.searchsorted(column, "left") + edges.searchsorted(column, "right")
    )
