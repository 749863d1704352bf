"""The features that `far-plus` adds to FAR's: rates, taste and fading exposure, from the same two passes.

A rate here is clicks over expected clicks, so 1 is ordinary. Each is drawn towards a broader one by a few
imagined clicks: a recent rate towards the long-run rate, a user's rate in a category towards the user's own.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from wearout.features import sweep
from wearout.features.batch import Batch
from wearout.features.encoding import LabelRates
from wearout.features.far import item_ages

SPANS = (5760, 1440, 360, 90, 20)
"""Minutes. An item's decayed rate weighs each band between these by the age of its middle."""
ITEM_HALF_LIVES = (2880, 360, 45)

_RECENT_TRUST = 4
"""How many times more the long-run rate counts for a recent one than the mean does for it."""

_ITEM = sweep.columns(detailed=True, fading=True)
_WIDER = sweep.columns(fading=True)
_VIEWS, _CLICKS = _WIDER.index("views_before"), _WIDER.index("clicks_before")
_DECAYED = len(sweep.BASIC)
_LIVES = len(sweep.HALF_LIVES)

ITEM_RATES = ("item_rate", *(f"item_rate_{life}" for life in ITEM_HALF_LIVES))
USER_RATES = ("user_rate", *(f"user_rate_{life}" for life in sweep.HALF_LIVES))


def _span_weights() -> np.ndarray:
    """[rates, 1 + spans]: how much of each nested span's tallies goes into each of `ITEM_RATES`."""
    edges = np.array((3 * SPANS[0], *SPANS, 0))
    bands = 0.5 ** ((edges[:-1] + edges[1:]) / 2 / np.array((np.inf, *ITEM_HALF_LIVES))[:, None])
    return np.diff(bands, axis=1, prepend=0)


@cache
def _named(prefix: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in _WIDER)


def group_prefix(group: str) -> str:
    """What starts the names of the features of the category or of a `--group`."""
    return "cat_" if group == "category" else f"group:{group}:"


@dataclass(frozen=True)
class FarPlusFeatures:
    click_rate: float
    attention: tuple[float, float, float]
    """The position bias as a mix of the `views`, `steep` and `gentle` tallies; its mean in training is 1."""
    labels: Mapping[str, LabelRates]
    """For the category and each group."""
    prior_clicks: float

    def measure(self, batch: Batch, retention: int, wanted: Set[str]) -> dict[str, np.ndarray]:
        """These features and FAR's measured ones, by name. Those that are not `wanted` may be left out."""
        past, candidates = batch.past, batch.candidates
        user = sweep.user_exposure(batch, retention, fading=True).T
        columns = dict(zip(_named("user_"), user, strict=True))
        if not wanted.isdisjoint(_ITEM):
            item = sweep.exposure(batch, past.item, candidates.item, retention, detailed=True, fading=True).T
            columns |= zip(_ITEM, item, strict=True)

        user_rate = self._rate(user[_CLICKS], user[_VIEWS] * self.click_rate, 1)
        views, clicks = user[_DECAYED : _DECAYED + _LIVES], user[_DECAYED + _LIVES : _DECAYED + 2 * _LIVES]
        columns |= zip(
            USER_RATES, (user_rate, *self._rate(clicks, views * self.click_rate, user_rate)), strict=True
        )
        for group, label_rates in self.labels.items():
            if group == "category":
                keys = past.category, candidates.category
            else:
                keys = past.groups[group], candidates.groups[group]
            met, prefix = sweep.exposure(batch, *keys, retention, fading=True).T, group_prefix(group)
            expected = met[_VIEWS] * (self.click_rate * user_rate) * label_rates(keys[1])
            columns |= zip(_named(prefix), met, strict=True)
            columns[prefix + "affinity"] = np.where(
                keys[1], self._rate(met[_CLICKS], expected, 1), np.float32(1)
            )

        rates = batch.item_rates(retention, SPANS)
        sums = self._from_tallies @ rates.tallies.reshape(len(batch), self._from_tallies.shape[1]).T
        clicks, expected = sums[: len(ITEM_RATES)], np.maximum(sums[len(ITEM_RATES) :], 0)
        item_rate = self._rate(clicks[0], expected[0], 1)
        recent = self._rate(clicks[1:], expected[1:], item_rate, _RECENT_TRUST)
        columns |= zip(ITEM_RATES, (item_rate, *recent), strict=True)
        columns |= {"item_views": rates.views, "ctr": rates.ctr(), "item_age": item_ages(candidates, rates)}
        return columns | {"age": candidates.age}

    def _rate(
        self, clicks: np.ndarray, expected: np.ndarray, broader: np.ndarray | float, trust: float = 1
    ) -> np.ndarray:
        prior = self.prior_clicks * trust
        return (clicks + prior) / (expected + prior / broader)

    @cached_property
    def _from_tallies(self) -> np.ndarray:
        """Turns an item's tallies in each span into the clicks, then the expected clicks, of `ITEM_RATES`."""
        views, steep, gentle = np.multiply(self.attention, self.click_rate)
        return np.vstack([np.kron(_span_weights(), mix) for mix in ((0, 1, 0, 0), (views, 0, steep, gentle))])
