"""Testing whether a new model ranks a log's newest events clearly worse than the served model.

The measure is an AUC that gives no credit for knowing where an item was placed or how much a user clicks:

- In a slate of several items, a click earns the share of the other items that it outscores. Clicks are
  weighted by the inverse of the attention that their position gets (Joachims et al., WSDM 2017).
- A click on a slate of one is compared with ignored slates of one on the same surface, shown to users whose
  click rates so far were alike.
- Where a log has only clicks, each click is compared with items drawn at random.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.attributes import Column, columns_of, with_columns
from wearout.data.labels import Labels
from wearout.data.log import Log, run_offsets
from wearout.evaluation.sampled import sampled_scores
from wearout.metrics.intervals import Estimate
from wearout.metrics.users import UserSums, auc_terms
from wearout.rankers.base import Ranker, Training
from wearout.rankers.position_bias import PositionBias

FEWEST_CLICKS = 50
TOLERANCE = 0.02
"""A smaller loss of AUC never counts as clearly worse."""
_OPTIMISM_AT_ONE_CLICK = 2.0
"""Overfitting raises a model's AUC on its own training data by up to this, over the root of the clicks."""
_MOST_OPTIMISM, _MOST_OPTIMISM_SHARE = 0.06, 2 / 3
"""Whatever the clicks: in all, and as a share of the model's lead over a random order."""

_MOST_IMPRESSIONS = 50_000
_NEGATIVES = 20
_CLICK_RATE_BINS, _PRIOR_IMPRESSIONS = 5, 10
_FEWEST_USERS_AS_UNITS = 30
"""With fewer users, the interval takes slates as the independent units."""


@dataclass(frozen=True)
class PairedTest:
    """How two models did on the same events."""

    clicks: int
    served_auc: float
    loss: Estimate
    """The served model's AUC minus the new model's."""
    is_out_of_sample: bool
    """Whether the events are known to be newer than the served model's training data."""

    @property
    def tolerance(self) -> float:
        """The largest loss at which the new model still counts as comparable.

        It does not grow with the served model's strength. Much of that may come from live item click rates,
        which a broken model has too.
        """
        if self.is_out_of_sample:
            return TOLERANCE
        optimism = _OPTIMISM_AT_ONE_CLICK / math.sqrt(self.clicks)
        return max(TOLERANCE, min(optimism, _MOST_OPTIMISM, _MOST_OPTIMISM_SHARE * (self.served_auc - 0.5)))

    @property
    def is_clearly_worse(self) -> bool:
        """Whether the loss exceeds the tolerance, and its whole 95% interval exceeds half of it."""
        return self.loss.value > self.tolerance and self.loss.above(self.tolerance / 2)

    def __str__(self) -> str:
        new_auc = self.served_auc - self.loss.value
        return (
            f"On the store's newest {self.clicks:,} clicks its AUC is {new_auc:.3f}, "
            f"against {self.served_auc:.3f} for the model served so far."
        )


def paired_test(served: Ranker, new: Ranker, log: Log) -> PairedTest | None:
    """Compare two models on a log's newest events, preferring those that neither was trained on.

    Older events are added only if the newer ones show a loss beyond the tolerance, but too few to be sure.

    Returns:
        The test that settles the question, or None if the log cannot tell: it has too few clicks, or lacks
        an input that only the new model needs.
    """
    if not len(log) or new.candidate_inputs - served.candidate_inputs - log.columns:
        return None
    log = _with_unknown_inputs(_with_unknown_inputs(log, served), new)
    events = Training(log, train=log.shown, validation=np.zeros(len(log), bool))
    result = None
    for rows in _test_rows(served, new, log):
        result = _test_on(served, new, events, rows) or result
        if result and (result.is_clearly_worse or result.loss.value <= result.tolerance):
            break
    return result


def _test_rows(served: Ranker, new: Ranker, log: Log) -> Iterator[np.ndarray]:
    """Growing sets of the newest impressions: unseen by both models, unseen by the served one, and all."""
    has_non_clicks = (log.shown & ~log.clicked).any()
    usable = log.shown if has_non_clicks else log.clicked
    most = _MOST_IMPRESSIONS if has_non_clicks else _MOST_IMPRESSIONS // _NEGATIVES
    if np.count_nonzero(usable) > most:
        usable = usable & (log.time >= np.sort(log.time[usable])[-most])

    served_until, new_until = served.trained_until or 0, new.trained_until or 0
    previous_size = 0
    for after in (max(served_until, new_until), served_until, None):
        rows = np.flatnonzero(usable if after is None else usable & (log.time > after))
        if len(rows) > previous_size and np.count_nonzero(log.clicked[rows]) >= FEWEST_CLICKS:
            previous_size = len(rows)
            yield rows


def _test_on(served: Ranker, new: Ranker, events: Training, rows: np.ndarray) -> PairedTest | None:
    log = events.log
    weights: np.ndarray | float
    if log.clicked[rows].all():
        if len(np.unique(log.item.codes)) < 2:
            return None
        terms, weights = [_share_of_negatives_beaten(ranker, log, rows) for ranker in (served, new)], 1.0
    else:
        impressions, batch = _JudgedImpressions(events, rows), events.history.own(rows)
        terms = [impressions.auc_terms(ranker.score(batch)) for ranker in (served, new)]
        weights = impressions.weights

    units = run_offsets(log.user.codes[rows])
    if len(units) - 1 < _FEWEST_USERS_AS_UNITS:
        units = log.slate_offsets(rows)
    served_sums, new_sums = (UserSums.of(values, units, weights) for values in terms)
    clicks = int(np.count_nonzero(log.clicked[rows] & ~np.isnan(terms[0])))
    if served_sums.value is None or clicks < FEWEST_CLICKS:
        return None
    is_out_of_sample = served.trained_until is not None and log.time[rows].min() > served.trained_until
    return PairedTest(clicks, served_sums.value, (served_sums - new_sums).estimate(), bool(is_out_of_sample))


class _JudgedImpressions:
    """Some rows of a log, with what is needed to turn any model's scores for them into an AUC."""

    def __init__(self, events: Training, rows: np.ndarray):
        log = events.log
        self._clicked = log.clicked[rows]
        sizes = np.diff(log.slate_offsets(rows))
        self._slate, self._slate_size = np.repeat(np.arange(len(sizes)), sizes), np.repeat(sizes, sizes)
        alone = np.flatnonzero(self._slate_size == 1)

        self.weights = self._clicked.astype(np.float64)
        """Each row's weight in the AUC."""
        if log.position is not None and len(alone) < len(rows):
            self.weights /= PositionBias.fit(events).at(log, rows)

        self._strata: list[np.ndarray] = []
        """The slates of one, in groups whose members are compared with each other."""
        if len(alone):
            keys = [_click_rate_bins(log, rows[alone])]
            if isinstance(surface := columns_of(log).get("surface"), Labels):
                keys.append(surface.codes[rows[alone]])
            order = np.lexsort(keys)
            self._strata = np.split(alone[order], run_offsets(*(key[order] for key in keys))[1:-1])
        for stratum in self._strata:
            self.weights[stratum] = self._clicked[stratum].mean()  # They add up to the stratum's clicks.

    def auc_terms(self, scores: np.ndarray) -> np.ndarray:
        """A term for each row, whose weighted mean is the AUC. NaN in a stratum with only one outcome."""
        table = pl.DataFrame({"score": scores, "slate": self._slate})
        rank_from_worst = table.select(pl.col("score").rank().over("slate")).to_series().to_numpy()
        terms = (rank_from_worst - 1) / np.maximum(self._slate_size - 1, 1)
        for stratum in self._strata:
            terms[stratum] = auc_terms(scores[stratum], self._clicked[stratum])
        return terms


def _click_rate_bins(log: Log, rows: np.ndarray) -> np.ndarray:
    """For each row, the quantile bin of its user's click rate over the rows before it."""
    first_of_user = np.repeat(log.user_offsets[:-1], np.diff(log.user_offsets))[rows]
    clicks_before = np.cumsum(log.clicked) - log.clicked
    clicks = clicks_before[rows] - clicks_before[first_of_user] + _PRIOR_IMPRESSIONS * log.clicked.mean()
    rates = clicks / (rows - first_of_user + _PRIOR_IMPRESSIONS)
    return np.searchsorted(np.quantile(rates, np.linspace(0, 1, _CLICK_RATE_BINS + 1)[1:-1]), rates)


def _share_of_negatives_beaten(ranker: Ranker, log: Log, rows: np.ndarray) -> np.ndarray:
    scores = sampled_scores(ranker, log, rows, _NEGATIVES, "uniform", seed=0)
    return (1 + np.sign(scores[:, :1] - scores[:, 1:]).mean(axis=1)) / 2


def _with_unknown_inputs(log: Log, ranker: Ranker) -> Log:
    """Add the ranker's groups and features that the log lacks, with no values, as a live request would."""
    no_labels = Labels.encode(pl.repeat(None, len(log), dtype=pl.String, eager=True))
    no_numbers = np.full(len(log), np.nan, np.float32)
    unknown: dict[str, Column] = {
        name: no_numbers if ranker.feature_kinds.get(name) == "number" else no_labels
        for name in (ranker.groups | ranker.feature_kinds.keys()) - log.columns
    }
    return with_columns(log, unknown, set(ranker.groups))
