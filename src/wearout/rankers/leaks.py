"""Refusing a column that gives the label away. Such a model looks perfect offline and is useless live."""

from collections.abc import Collection

import numpy as np

from wearout.data.attributes import columns_of, missing
from wearout.data.labels import Labels
from wearout.data.log import Log
from wearout.errors import InputError
from wearout.io.columns import normal
from wearout.metrics.ranking import auc

OUTCOMES = frozenset({
    "clicked", "click_time", "dwell", "dwell_time", "play_time", "play_time_ms", "watch_time", "read_time",
    "scroll_percentage", "long_view", "is_click", "is_like", "is_follow", "is_comment", "is_forward",
    "is_hate", "is_profile_enter", "profile_stay_time", "comment_stay_time", "next_read_time",
    "next_scroll_percentage",
})  # fmt: skip
"""Columns of the public formats, and their like, that record what happened after the showing."""

_INPUTS = ("category", "base_score", "gender", "age", "published")
_ONLY_WITH_CLICKS = "some of its values come only with a click"
_TELLING_AUC = 0.88
_FEWEST = 30
"""Clicks, and non-clicks: fewer prove nothing."""
_ROWS, _BINS = 200_000, 64


def refuse_leaks(log: Log, names: Collection[str]) -> None:
    """Raise `InputError` for the first of the named columns that must be an outcome."""
    if not (names and log.has_non_clicks):
        return
    rows = np.flatnonzero(log.shown)
    rows = rows[:: len(rows) // _ROWS + 1]
    clicked = log.clicked[rows]
    for name, column in columns_of(log).items():
        if name not in names:
            continue
        if name in log.features:
            reason = _known_outcome(name) or _evidence(_bins(column[rows]), clicked)
            what = f"--feature {name}"
            way_out = f"Leave it out, or name an upstream model's prediction with --column base_score={name}"
        elif name in log.groups:  # An author or a brand may fairly tell a great deal, but not all.
            tells = _only_with_clicks(_bins(column[rows]), clicked)
            reason = _known_outcome(name) or (_ONLY_WITH_CLICKS if tells else None)
            what, way_out = f"--group {name}", "Leave it out"
        elif name in _INPUTS:  # As when it was joined from a table of clicks, or `score` is a rating.
            tells = _only_with_clicks(missing(column[rows]).astype(np.int64), clicked)
            reason = "whether it has a value depends on the click" if tells else None
            what = f"The column '{log.reading.mapping.get(name, name)}'"
            way_out = f"Give it for every row, or ignore it with --column {name}="
        else:
            continue
        if reason:
            raise InputError(
                f"{what} gives the label away: {reason}, which cannot be known when ranking. {way_out}."
            )


def _known_outcome(name: str) -> str | None:
    return "it records what the user did" if normal(name) in map(normal, OUTCOMES) else None


def _only_with_clicks(bins: np.ndarray, clicked: np.ndarray) -> bool:
    """Whether a bin has so many rows, nearly all clicked, that neither chance nor a fine item explains it."""
    if min(clicked.sum(), (~clicked).sum()) < _FEWEST:
        return False
    mean, views, clicks = clicked.mean(), np.bincount(bins), np.bincount(bins, clicked)
    ignored = 1 - clicks / np.maximum(views, 1)
    return bool(((views * -np.log(mean) > 25) & (views >= 20) & (ignored < 0.02 * (1 - mean))).any())


def _evidence(bins: np.ndarray, clicked: np.ndarray) -> str | None:
    if min(clicked.sum(), (~clicked).sum()) < _FEWEST:
        return None
    if _only_with_clicks(bins, clicked):
        return _ONLY_WITH_CLICKS
    # Judged on other rows, or an id would seem to tell.
    half = np.random.default_rng(0).random(len(bins)) < 0.5
    rates = (np.bincount(bins, clicked & half) + clicked.mean()) / (np.bincount(bins, half) + 1)
    told = auc(rates[bins[~half]], clicked[~half])
    return f"alone it tells clicks from the rest with an AUC of {told:.2f}" if told > _TELLING_AUC else None


def _bins(column: np.ndarray | Labels) -> np.ndarray:
    """Missing values get bin 0. A common value, such as a play time of 0, has a bin of its own."""
    if isinstance(column, Labels):
        return column.codes + 1
    known = column[~np.isnan(column)]
    edges = np.unique(np.quantile(known, np.arange(_BINS) / _BINS, method="lower")) if len(known) else known
    return np.where(
        np.isnan(column), 0, edges.searchsorted(column, "left") + edges.searchsorted(column, "right")
    )
