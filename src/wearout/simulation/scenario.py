"""Everything about a simulated feed that is fixed before anyone visits it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import DAY, HOUR
from wearout.errors import InputError
from wearout.runtime.threads import group_spans
from wearout.simulation import behaviour
from wearout.simulation.population import COHORT, draw_catalogue, draw_cohort, strata
from wearout.simulation.settings import FeedSettings

MOST_USERS = 10_000_000
BLOCK_ROWS = 250_000
PILOT_VISITS, PILOT_ROWS = 20_000, 200_000


@dataclass(frozen=True, eq=False)
class Scenario:
    """The arrays that the kernels of `behaviour` read, named as they are there."""

    settings: FeedSettings
    rules: np.ndarray
    items: np.ndarray
    shelves: np.ndarray
    strata: np.ndarray
    users: np.ndarray
    rows_per_session: float

    def blocks(self) -> Iterator[np.ndarray]:
        """The users, in runs that make about `BLOCK_ROWS` rows each."""
        expected = np.cumsum(self.users["sessions"], dtype=np.float64) * self.rows_per_session
        for first, stop in group_spans(np.append(0, expected), BLOCK_ROWS):
            yield self.users[first:stop]

    def open_loop(self, users: np.ndarray, state: tuple[np.ndarray, ...] | None = None) -> np.ndarray:
        """The `ROW` records of `users` under the upstream ranker, by user, time and position.

        `state` receives the users' clocks at the end, and the last user's memory.
        """
        clocks, *memory = state or (np.zeros(len(users), behaviour.CLOCK), *self.blank_memory())
        room = int(1.5 * users["sessions"].sum() * self.rows_per_session) + 1000
        while True:
            rows, clocks[:] = np.empty(room, behaviour.ROW), 0
            written = behaviour.live_through(
                self.rules, self.items, self.shelves, self.strata, users,
                clocks, *memory, self.blank_offers(), rows,
            )  # fmt: skip
            if written >= 0:
                return rows[:written]
            room *= 2

    def blank_memory(self) -> tuple[np.ndarray, np.ndarray]:
        """A new user's `EXPOSURE` records: for the live items, and for the categories."""
        sizes = self.settings.catalogue, self.settings.categories
        return np.zeros(sizes[0], behaviour.EXPOSURE), np.zeros(sizes[1], behaviour.EXPOSURE)

    def blank_offers(self) -> np.ndarray:
        return np.zeros(len(self.strata) - 1, behaviour.OFFER)


def build_scenario(settings: FeedSettings) -> Scenario:
    """Draw the catalogue and the users. Pilot runs set the level of interest and the number of users."""
    items, shelves, period = draw_catalogue(settings)
    visits = min(PILOT_VISITS, PILOT_ROWS / settings.list_length)
    pilot_users = int(np.clip(visits / (settings.sessions * settings.session_visits), 20, COHORT))
    pilot = draw_cohort(settings, 0)[:pilot_users]
    guess = settings.list_length * settings.session_visits
    rules = _rules(settings, period, np.log(settings.click_rate))
    scenario = Scenario(settings, rules, items, shelves, strata(settings), pilot, guess)

    # Calibrated without fatigue, so that feeds that differ only in fatigue have the same users and interest.
    level, rested = np.log(settings.click_rate), settings.model_copy(update={"fatigue": False})
    for _ in range(2):
        rows = replace(scenario, rules=_rules(rested, period, level)).open_loop(pilot)
        level += np.log(settings.click_rate / rows["probability"].mean(dtype=np.float64))
    scenario = replace(scenario, rules=_rules(settings, period, level))
    rows_per_session = len(scenario.open_loop(pilot)) / float(pilot["sessions"].sum())
    return replace(
        scenario, users=_enough_users(settings, rows_per_session), rows_per_session=rows_per_session
    )


def _enough_users(settings: FeedSettings, rows_per_session: float) -> np.ndarray:
    wanted = max(settings.rows / rows_per_session, 10)  # Ten sessions, so that someone comes.
    if wanted / settings.sessions > MOST_USERS:
        raise InputError(
            f"{settings.rows:,} rows would take over {MOST_USERS:,} users. "
            "Ask for fewer rows, or raise sessions, session_visits or list_length."
        )
    cohorts: list[np.ndarray] = []
    while wanted > 0:
        cohort = draw_cohort(settings, len(cohorts))
        sessions = np.cumsum(cohort["sessions"], dtype=np.float64)
        cohorts.append(cohort[: np.searchsorted(sessions, wanted) + 1])
        wanted -= sessions[-1]
    return np.concatenate(cohorts, dtype=behaviour.USER)


def _rules(settings: FeedSettings, shelf_period: int, level: float) -> np.ndarray:
    shape = settings.item_fatigue if settings.fatigue else "none"
    rankers = {
        "popular": behaviour.POPULAR,
        "personalised": behaviour.PERSONALISED,
        "random": behaviour.RANDOM,
    }
    values = {
        "end": int(settings.days * DAY),
        "shelf_period": shelf_period,
        "ranker": rankers[settings.ranker],
        "list_length": settings.list_length,
        "withdraw_clicked": settings.withdraw_clicked,
        "ranker_noise": settings.ranker_noise,
        "level": level,
        "taste": settings.taste,
        "position_bias": settings.position_bias,
        "stay_odds": settings.session_visits - 1,
        "early_rise": behaviour.EARLY_RISE if shape == "rising" else 0,
        "item_strength": 0 if shape == "none" else settings.item_strength,
        "item_recovery": settings.item_recovery_hours * HOUR,
        "category_strength": settings.category_strength if settings.fatigue else 0,
        "category_recovery": settings.category_recovery_hours * HOUR,
    }
    rules = np.zeros(1, behaviour.RULES)
    for name, value in values.items():
        rules[name] = value
    return rules
