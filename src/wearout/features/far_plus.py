"""The features that `far-plus` adds to FAR's: item rates, the user's taste, and decayed counts.

A rate here is clicks over expected clicks, so 1 is average. A prior of a few pseudo-counts shrinks each rate
towards a broader one: a recent rate towards the long-run rate, and a user's rate in a category towards that
user's overall rate.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from wearout.data.labels import NO_KEY
from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.features.encoding import LabelRates
from wearout.features.far import item_ages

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

ITEM_RATES = ("item_rate", *(f"item_rate_{life}" for life in ITEM_HALF_LIVES))
USER_RATES = ("user_rate", *(f"user_rate_{life}" for life in sweep.HALF_LIVES))


def _span_weights() -> np.ndarray:
    """[rates, 1 + spans]: how much of each nested span's tallies goes into each of `ITEM_RATES`."""
    edges = np.array((3 * SPANS[0], *SPANS, 0))
    bands = 0.5 ** ((edges[:-1] + edges[1:]) / 2 / np.array((np.inf, *ITEM_HALF_LIVES))[:, None])
    return np.diff(bands, axis=1, prepend=0)


@cache
def _prefixed(prefix: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in _GROUP_COLUMNS)


def group_prefix(group: str) -> str:
    """The prefix of the feature names of the category, or of a `--group` column."""
    return "cat_" if group == "category" else f"group:{group}:"


@dataclass(frozen=True)
class FarPlusFeatures:
    """Computes the features, from constants that were fixed in training."""

    click_rate: float
    tally_weights: tuple[float, float, float]
    """The position bias, as the weights of the `views`, `steep` and `gentle` tallies of `items.py`."""
    labels: Mapping[str, LabelRates]
    """The rate of each label, for the category and for each group."""
    prior_clicks: float

    def measure(self, batch: Batch, retention: int, wanted: Set[str]) -> dict[str, np.ndarray]:
        """These features and FAR's measured ones, by name. Those that are not `wanted` may be left out."""
        past, candidates = batch.past, batch.candidates
        user = sweep.user_exposure(batch, retention, fading=True).T
        columns = dict(zip(_prefixed("user_"), user, strict=True))
        if not wanted.isdisjoint(_ITEM_COLUMNS):
            item = sweep.exposure(batch, past.item, candidates.item, retention, detailed=True, fading=True).T
            columns |= zip(_ITEM_COLUMNS, item, strict=True)

        user_rate = self._rate(user[_CLICKS], user[_VIEWS] * self.click_rate, 1)
        decayed_rates = self._rate(user[_DECAYED_CLICKS], user[_DECAYED_VIEWS] * self.click_rate, user_rate)
        columns |= zip(USER_RATES, (user_rate, *decayed_rates), strict=True)
        for group, label_rates in self.labels.items():
            if group == "category":
                past_keys, candidate_keys = past.category, candidates.category
            else:
                past_keys, candidate_keys = past.groups[group], candidates.groups[group]
            exposure = sweep.exposure(batch, past_keys, candidate_keys, retention, fading=True).T
            prefix = group_prefix(group)
            expected = exposure[_VIEWS] * (self.click_rate * user_rate) * label_rates(candidate_keys)
            columns |= zip(_prefixed(prefix), exposure, strict=True)
            affinity = self._rate(exposure[_CLICKS], expected, 1)
            columns[prefix + "affinity"] = np.where(candidate_keys != NO_KEY, affinity, np.float32(1))

        rates = batch.item_rates(retention, SPANS)
        sums = self._from_tallies @ rates.tallies.reshape(len(batch), self._from_tallies.shape[1]).T
        clicks, expected = sums[: len(ITEM_RATES)], np.maximum(sums[len(ITEM_RATES) :], 0)
        item_rate = self._rate(clicks[0], expected[0], 1)
        recent = self._rate(clicks[1:], expected[1:], item_rate, _RECENT_PRIOR)
        columns |= zip(ITEM_RATES, (item_rate, *recent), strict=True)
        columns |= {"item_views": rates.views, "ctr": rates.ctr(), "item_age": item_ages(candidates, rates)}
        return columns | {"age": candidates.age}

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
