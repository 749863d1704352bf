"""The users and the catalogue, drawn from the seed."""

import numpy as np

from wearout.data.log import DAY, HOUR
from wearout.simulation.behaviour import ITEM, SHELF, TASTE_DIMENSIONS, USER
from wearout.simulation.settings import FeedSettings

COHORT = 4096
SHELF_CELLS = 4_000_000
"""Shelves change hourly, or less often where a large catalogue would pass this many entries."""

HABIT, RARE = 0.5, 0.6
"""Clicks per list go as activity ** -HABIT, but rise no further below RARE times the mean activity."""
QUALITY_SPREAD, POPULARITY_ERROR = 0.25, 0.2
FRESH_HALF_LIFE, STALE_APPEAL = DAY, 0.4

_USERS, _ITEMS, _LATER_ITEMS = range(3)


def draw_cohort(settings: FeedSettings, number: int) -> np.ndarray:
    """`COHORT` users, as `USER` records. A user is the same however many others there are."""
    random = np.random.default_rng([settings.seed, _USERS, number])
    users = np.zeros(COHORT, USER)
    users["key"] = random.integers(2**64, size=COHORT, dtype=np.uint64)
    users["id"] = number * COHORT + np.arange(COHORT)
    users["age"] = random.triangular(16, 30, 80, COHORT)
    users["gender"], users["arm"] = random.integers(2, size=(2, COHORT))
    activity = _log_factor(random, settings.activity_spread, COHORT)
    users["sessions"] = settings.sessions * np.exp(activity)
    users["level"] = _log_factor(random, 0.25, COHORT) - HABIT * np.maximum(activity, np.log(RARE))
    by_age = (users["age"] - 42.0) / 40 * settings.tiring_spread
    users["tiring"] = np.exp(_log_factor(random, settings.tiring_spread, COHORT) + by_age)
    users["vector"] = _directions(random, COHORT) * np.sqrt(TASTE_DIMENSIONS)
    return users


def draw_catalogue(settings: FeedSettings, more_days: float = 0) -> tuple[np.ndarray, np.ndarray, int]:
    """`ITEM` records in order of publication, `SHELF` records by period and popularity, and the period.

    With `more_days`, the feed's own items stay as they are, and new ones follow them.
    """
    live, turnover, days = settings.catalogue, settings.new_items_per_day, settings.days + more_days
    own, count = (live + int(turnover * span) for span in (settings.days, days))
    draws = _draw_items(settings, _ITEMS, 0, own), _draw_items(settings, _LATER_ITEMS, own, count - own)
    items, quality, misjudged = (
        np.concatenate(parts, dtype=parts[0].dtype) for parts in zip(*draws, strict=True)
    )

    hours = int(np.ceil(days * 24))
    period = HOUR * (int(np.ceil(hours * live / SHELF_CELLS)) if turnover else hours)
    starts = np.arange(0, hours * HOUR, period)[:, None]
    stock = np.searchsorted(items["published"], starts, "right") - live + np.arange(live)
    appeal = quality[stock]
    if turnover:
        freshness = np.exp2((items["published"][stock] - starts) / FRESH_HALF_LIFE)
        appeal += np.log(STALE_APPEAL + (1 - STALE_APPEAL) * freshness)
    shelves = np.zeros(stock.shape, SHELF)
    shelves["item"], shelves["appeal"], shelves["popularity"] = stock, appeal, appeal + misjudged[stock]
    order = np.argsort(-shelves["popularity"], axis=1, kind="stable")
    return items, np.take_along_axis(shelves, order, axis=1), period


def strata(settings: FeedSettings) -> np.ndarray:
    """Edges that cut a shelf into one stratum for each candidate.

    Strata widen down the shelf, so popular items are always on offer and the rest now and then. Under random
    exposure they are equal.
    """
    live = settings.catalogue
    count = min(settings.candidates, live)
    widening = np.linspace(0, 1, count + 1) ** (1 if settings.ranker == "random" else 5)
    return np.arange(count + 1) + np.rint(widening * (live - count)).astype(np.int64)


def _draw_items(settings: FeedSettings, stream: int, first: int, count: int) -> tuple[np.ndarray, ...]:
    """`ITEM` records from number `first` on, the logs of their quality, and the feed's errors about that."""
    random = np.random.default_rng([settings.seed, stream])
    items = np.zeros(count, ITEM)
    share = 1 / np.sqrt(np.arange(1, settings.categories + 1))
    items["category"] = random.choice(settings.categories, count, p=share / share.sum())
    items["author"] = random.integers(settings.authors, size=count)
    items["vector"] = _directions(random, count)
    quality = _log_factor(random, QUALITY_SPREAD, count)
    misjudged = _log_factor(random, POPULARITY_ERROR, count)
    if turnover := settings.new_items_per_day:
        turn = first + np.arange(count) - settings.catalogue + random.random(count)
        items["published"] = (
            np.floor(np.maximum(turn / turnover, -3650) * 86_400).astype(np.int64) * 1_000_000
        )
    else:
        items["published"] = -DAY
    return items, quality, misjudged


def _log_factor(random: np.random.Generator, spread: float, count: int) -> np.ndarray:
    """The logs of log-normal factors with a mean of about 1, without the far tails."""
    return spread * random.standard_normal(count).clip(-3, 3) - spread**2 / 2


def _directions(random: np.random.Generator, count: int) -> np.ndarray:
    vectors = random.standard_normal((count, TASTE_DIMENSIONS))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
