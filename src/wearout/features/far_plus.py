"""The features that `far-plus` adds to FAR's: item rates, the user's taste, and decayed counts.

A rate here is clicks over expected clicks, so 1 is average. A prior of a few pseudo-counts shrinks each rate
towards a broader one: a recent rate towards the long-run rate, and a user's rate in a category towards that
user's overall rate.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from wearout.data.log import NEVER
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.features.embedding_taste import EmbeddingTaste
from wearout.features.encoding import LabelRates
from wearout.features.far import item_ages
from wearout.features.key_exposure import (
    KeyValues,
    outcomes_as_clicks,
    value_exposure,
    with_events,
    with_own_past,
)

SPANS = (5760, 1440, 360, 90, 20)
"""In minutes. An item's decayed rate weights each band between two spans by the age of the band's middle."""
ITEM_HALF_LIVES = (2880, 360, 45)

_RECENT_PRIOR = 4
"""The prior of an item's recent rate is this many times `prior_clicks`."""

_ITEM_COLUMNS = sweep.columns(detailed=True, fading=True)
_GROUP_COLUMNS = sweep.columns(fading=True)
_VIEWS, _CLICKS = _GROUP_COLUMNS.index("views_before"), _GROUP_COLUMNS.index("clicks_before")
_DECAYED_VIEWS = slice(len(sweep.BASIC), len(sweep.BASIC) + len(sweep.HALF_LIVES))
_DECAYED_CLICKS = slice(_DECAYED_VIEWS.stop, _DECAYED_VIEWS.stop + len(sweep.HALF_LIVES))

_COUNTS = ("clicks_before", "clicks_decayed_120", *_GROUP_COLUMNS[_DECAYED_VIEWS])
OF_OTHER_ITEMS = tuple(f"other_{name}" for name in _COUNTS)
"""A key's counts, less those of the candidate's own item."""
_COUNTS_OF_GROUP = [_GROUP_COLUMNS.index(name) for name in _COUNTS]
_COUNTS_OF_ITEM = [_ITEM_COLUMNS.index(name) for name in _COUNTS]
_TIMES = slice(2, len(sweep.BASIC))

ITEM_RATES = ("item_rate", *(f"item_rate_{life}" for life in ITEM_HALF_LIVES))
USER_RATES = ("user_rate", *(f"user_rate_{life}" for life in sweep.HALF_LIVES))


def _span_weights() -> np.ndarray:
    """[rates, 1 + spans]: how much of each nested span's tallies goes into each of `ITEM_RATES`."""
    edges = np.array((3 * SPANS[0], *SPANS, 0))
    bands = 0.5 ** ((edges[:-1] + edges[1:]) / 2 / np.array((np.inf, *ITEM_HALF_LIVES))[:, None])
    return np.diff(bands, axis=1, prepend=0)


@cache
def _prefixed(prefix: str, names: tuple[str, ...] = _GROUP_COLUMNS) -> tuple[str, ...]:
    return tuple(prefix + name for name in names)


def group_prefix(group: str) -> str:
    """The prefix of the feature names of the category, or of another key, such as a `--group` column."""
    return "cat_" if group == "category" else f"group:{group}:"


def outcome_feature(outcome: str, prefix: str) -> str:
    """The name of the count of a user's earlier outcomes on the item, or on the key with that prefix."""
    return f"{prefix}outcome:{outcome}"


@dataclass(frozen=True)
class FarPlusFeatures:
    """Computes the features, from constants that were fixed in training."""

    click_rate: float
    tally_weights: tuple[float, float, float]
    """The position bias, as the weights of the `views`, `steep` and `gentle` tallies of `items.py`."""
    labels: Mapping[str, LabelRates]
    """The keys that are counted besides the item, each with the rates of its labels."""
    prior_clicks: float
    every_value: bool = False
    """Whether all values of a list, such as an item's tags, count. Otherwise only the first does."""
    clicks_alone: bool = False
    """Whether the impressions that the user ignored are hidden."""
    outcomes: tuple[str, ...] = ()
    embedding_taste: EmbeddingTaste | None = None

    def measure(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        """These features and FAR's measured ones, by name."""
        batch = with_own_past(batch)
        if self.clicks_alone:
            batch = with_events(batch, batch.past.click_time != NEVER)
        past, candidates = batch.past, batch.candidates
        user = sweep.user_exposure(batch, retention, fading=True).T
        item = sweep.exposure(batch, past.item, candidates.item, retention, detailed=True, fading=True).T
        columns = dict(zip(_prefixed("user_") + _ITEM_COLUMNS, (*user, *item), strict=True))

        user_rate = self._rate(user[_CLICKS], user[_VIEWS] * self.click_rate, 1)
        decayed_rates = self._rate(user[_DECAYED_CLICKS], user[_DECAYED_VIEWS] * self.click_rate, user_rate)
        columns |= zip(USER_RATES, (user_rate, *decayed_rates), strict=True)
        values = {name: KeyValues.of(candidates, name, self.every_value) for name in self.labels}
        own_counts = item[_COUNTS_OF_ITEM]
        for name, own in values.items():
            columns |= self._of_key(batch, retention, name, own, user_rate, own_counts)
        for outcome in self.outcomes:
            columns |= self._of_outcome(batch, retention, outcome, values)
        if self.embedding_taste is not None:
            columns |= self.embedding_taste.measure(
                batch, retention, self.click_rate, item[[_CLICKS, _VIEWS]]
            )
        return columns | self._of_item(batch, retention) | {"age": candidates.age}

    def _of_key(
        self,
        batch: Batch,
        retention: int,
        name: str,
        values: KeyValues,
        user_rate: np.ndarray,
        own_counts: np.ndarray,
    ) -> dict[str, np.ndarray]:
        """One key's features. Over several values, counts are means, times minima, and affinity a product."""
        by_value = value_exposure(batch, name, values, self.every_value, retention, fading=True)
        expected = (
            by_value[:, _VIEWS] * values.spread(self.click_rate * user_rate) * self.labels[name](values.keys)
        )
        affinity = values.reduce(np.multiply, self._rate(by_value[:, _CLICKS], expected, 1), 1)
        exposure = by_value
        if values.offsets is not None:
            exposure = values.mean(by_value, np.nan)
            exposure[:, _TIMES] = values.reduce(np.fmin, by_value[:, _TIMES], np.nan)
            affinity = np.clip(affinity, 1e-6, 1e6)
        others = np.maximum(exposure.T[_COUNTS_OF_GROUP] - own_counts, 0)
        names = _prefixed(group_prefix(name), (*_GROUP_COLUMNS, *OF_OTHER_ITEMS, "affinity"))
        return dict(zip(names, (*exposure.T, *others, affinity), strict=True))

    def _of_outcome(
        self, batch: Batch, retention: int, outcome: str, values: Mapping[str, KeyValues]
    ) -> dict[str, np.ndarray]:
        """How often the outcome has happened for the user: on anything, on the item, and on each key."""
        names = [outcome_feature(outcome, prefix) for prefix in ("user_", "", *map(group_prefix, values))]
        batch = outcomes_as_clicks(batch, outcome)
        if not len(batch.past.time):  # Most users have none.
            return dict.fromkeys(names, np.zeros(len(batch), np.float32))
        counts = [
            sweep.user_exposure(batch, retention)[:, _CLICKS],
            sweep.exposure(batch, batch.past.item, batch.candidates.item, retention)[:, _CLICKS],
        ]
        for name, own in values.items():
            by_value = value_exposure(batch, name, own, self.every_value, retention)
            counts.append(own.reduce(np.add, by_value[:, _CLICKS], 0))
        return dict(zip(names, counts, strict=True))

    def _of_item(self, batch: Batch, retention: int) -> dict[str, np.ndarray]:
        """The features that come from the item's counts over all users."""
        rates = batch.item_rates(retention, SPANS)
        sums = self._from_tallies @ rates.tallies.reshape(len(batch), self._from_tallies.shape[1]).T
        clicks, expected = sums[: len(ITEM_RATES)], np.maximum(sums[len(ITEM_RATES) :], 0)
        item_rate = self._rate(clicks[0], expected[0], 1)
        recent = self._rate(clicks[1:], expected[1:], item_rate, _RECENT_PRIOR)
        columns = dict(zip(ITEM_RATES, (item_rate, *recent), strict=True))
        ages = item_ages(batch.candidates, rates)
        return columns | {"item_views": rates.views, "ctr": rates.ctr(), "item_age": ages}

    def _rate(
        self, clicks: np.ndarray, expected: np.ndarray, broader: np.ndarray | float, strength: float = 1
    ) -> np.ndarray:
        """Clicks over expected clicks, shrunk towards the `broader` rate."""
        prior = self.prior_clicks * strength
        return (clicks + prior) / (expected + prior / broader)

    @cached_property
    def _from_tallies(self) -> np.ndarray:
        """The matrix that turns an item's tallies into the clicks, then expected clicks, of `ITEM_RATES`."""
        views, steep, gentle = np.multiply(self.tally_weights, self.click_rate)
        return np.vstack([np.kron(_span_weights(), mix) for mix in ((0, 1, 0, 0), (views, 0, steep, gentle))])
