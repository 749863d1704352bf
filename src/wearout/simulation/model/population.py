"""The simulated users, drawn from the seed."""

import numpy as np

from wearout.data.log import DAY
from wearout.simulation.model.records import TASTE_DIMENSIONS, USER
from wearout.simulation.settings import FeedSettings

COHORT = 4096
HABIT, RARE = 0.5, 0.6
"""Clicks per slate go as activity ** -HABIT, but rise no further below RARE times the mean activity."""
COUNTRIES = ("BR", "DE", "JP")

_USER_STREAM = 0


def draw_cohort(settings: FeedSettings, number: int) -> np.ndarray:
    """`COHORT` users, as `USER` records. A user is the same however many others there are."""
    random = np.random.default_rng([settings.seed, _USER_STREAM, number])
    users = np.zeros(COHORT, USER)
    users["key"] = random.integers(2**64, size=COHORT, dtype=np.uint64)
    users["id"] = number * COHORT + np.arange(COHORT)
    users["age"] = random.triangular(16, 30, 80, COHORT)
    users["gender"], users["arm"] = random.integers(2, size=(2, COHORT))
    activity = log_factors(random, settings.activity_spread, COHORT)
    users["sessions"] = settings.sessions * np.exp(activity)
    users["level"] = log_factors(random, 0.25, COHORT) - HABIT * np.maximum(activity, np.log(RARE))
    by_age = (users["age"] - 42.0) / 40 * settings.tiring_spread
    users["tiring"] = np.exp(log_factors(random, settings.tiring_spread, COHORT) + by_age)
    users["vector"] = unit_vectors(random, COHORT, TASTE_DIMENSIONS) * np.sqrt(TASTE_DIMENSIONS)

    users["country"] = random.integers(len(COUNTRIES), size=COHORT)
    users["tiring"] *= np.exp(settings.country_spread * (users["country"] - 1.0))
    # An app sends more to its active users, and they click less, which confounds a raw volume curve.
    users["push_share"] = np.exp(log_factors(random, 0.4, COHORT) + 0.2 * activity)
    is_anonymous = random.random(COHORT) < settings.anonymous_share
    users["login"] = is_anonymous * random.uniform(0.2, 0.8, COHORT) * settings.days * DAY
    return users


def log_factors(random: np.random.Generator, spread: float, count: int) -> np.ndarray:
    """The logs of log-normal factors with a mean of about 1, without the far tails."""
    return spread * random.standard_normal(count).clip(-3, 3) - spread**2 / 2


def unit_vectors(random: np.random.Generator, count: int, width: int) -> np.ndarray:
    vectors = random.standard_normal((count, width))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
