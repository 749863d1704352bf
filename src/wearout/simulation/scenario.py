"""Everything about a simulated feed that is fixed before anyone visits it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from wearout.data.log import DAY, HOUR
from wearout.errors import InputError
from wearout.runtime.threads import group_spans
from wearout.simulation.model import kernels, records
from wearout.simulation.model.catalogue import draw_catalogue, memory_size, strata
from wearout.simulation.model.population import COHORT, draw_cohort
from wearout.simulation.model.response import EARLY_RISE
from wearout.simulation.settings import FeedSettings

MAX_USERS = 10_000_000
BLOCK_ROWS = 250_000
PILOT_VISITS, PILOT_ROWS = 20_000, 200_000
RELATED_LENGTH, RELATED_POSITION_BIAS = 4, 0.15
SURFACE_INTEREST = (1, 0.7, 0.8)
"""Multipliers of a user's interest on home, the related carousel and push."""
_FATIGUE_EFFECTS = (
    "category_strength",
    "similar_strength",
    "author_strength",
    "tag_strength",
    "push_strength",
    "favourite_boost",
)


@dataclass(frozen=True, eq=False)
class Scenario:
    """The arrays that the kernels of `model` read, named as they are there."""

    settings: FeedSettings
    parameters: np.ndarray
    items: np.ndarray
    stock: np.ndarray
    strata: np.ndarray
    users: np.ndarray
    rows_per_session: float

    def blocks(self) -> Iterator[np.ndarray]:
        """The users, in runs that make about `BLOCK_ROWS` rows each."""
        expected = np.cumsum(self.users["sessions"], dtype=np.float64) * self.rows_per_session
        for first, stop in group_spans(np.append(0, expected), BLOCK_ROWS):
            yield self.users[first:stop]

    def open_loop(self, users: np.ndarray, final: tuple[np.ndarray, np.ndarray] | None = None) -> np.ndarray:
        """The `ROW` records of `users` under the production ranker, by user, time and position.

        `final` receives the users' states at the end, and the last user's memory.
        """
        states, memory = final or (np.zeros(len(users), records.USER_STATE), self.blank_memory())
        room = int(1.5 * users["sessions"].sum() * self.rows_per_session) + 1000
        while True:
            rows, states[:] = np.empty(room, records.ROW), 0
            written = kernels.run_open_loop(
                self.parameters, self.items, self.stock, self.strata, users,
                states, memory, self.blank_candidates(), rows,
            )  # fmt: skip
            if written >= 0:
                return rows[:written]
            room *= 2

    def blank_memory(self) -> np.ndarray:
        """A new user's `EXPOSURE` records."""
        return np.zeros(memory_size(self.settings), records.EXPOSURE)

    def blank_candidates(self) -> np.ndarray:
        return np.zeros(len(self.strata) - 1, records.CANDIDATE)


def build_scenario(settings: FeedSettings) -> Scenario:
    """Draw the catalogue and the users. Pilot runs set the level of interest and the number of users."""
    items, stock, period = draw_catalogue(settings)
    visits = min(PILOT_VISITS, PILOT_ROWS / settings.list_length)
    pilot_users = int(np.clip(visits / (settings.sessions * settings.session_visits), 20, COHORT))
    pilot = draw_cohort(settings, 0)[:pilot_users]
    guess = settings.list_length * settings.session_visits
    parameters = _parameters(settings, period, np.log(settings.click_rate))
    scenario = Scenario(settings, parameters, items, stock, strata(settings), pilot, guess)

    # Calibrated without fatigue, so that feeds that differ only in fatigue have the same users and interest.
    level, rested = np.log(settings.click_rate), settings.model_copy(update={"fatigue": False})
    for _ in range(2):
        rows = replace(scenario, parameters=_parameters(rested, period, level)).open_loop(pilot)
        level += np.log(settings.click_rate / rows["probability"][rows["viewed"]].mean(dtype=np.float64))
    scenario = replace(scenario, parameters=_parameters(settings, period, level))
    rows_per_session = len(scenario.open_loop(pilot)) / float(pilot["sessions"].sum())
    return replace(
        scenario, users=_enough_users(settings, rows_per_session), rows_per_session=rows_per_session
    )


def _enough_users(settings: FeedSettings, rows_per_session: float) -> np.ndarray:
    wanted = max(settings.rows / rows_per_session, 10)  # Ten sessions, so that someone comes.
    if wanted / settings.sessions > MAX_USERS:
        raise InputError(
            f"{settings.rows:,} rows would take over {MAX_USERS:,} users. "
            "Ask for fewer rows, or raise sessions, session_visits or list_length."
        )
    cohorts: list[np.ndarray] = []
    while wanted > 0:
        cohort = draw_cohort(settings, len(cohorts))
        sessions = np.cumsum(cohort["sessions"], dtype=np.float64)
        cohorts.append(cohort[: np.searchsorted(sessions, wanted) + 1])
        wanted -= sessions[-1]
    return np.concatenate(cohorts, dtype=records.USER)


def _parameters(settings: FeedSettings, stock_period: int, level: float) -> np.ndarray:
    """The `PARAMETERS` record. A field that is not worked out here is the setting of the same name."""
    shape = settings.item_fatigue if settings.fatigue else "none"
    rankers = {"popular": records.POPULAR, "personalised": records.PERSONALISED, "random": records.RANDOM}
    values = settings.model_dump() | {
        "end": int(settings.days * DAY),
        "stock_period": stock_period,
        "ranker": rankers[settings.ranker],
        "level": level,
        "slate_length": (settings.list_length, RELATED_LENGTH, 1),
        "position_bias": (settings.position_bias, RELATED_POSITION_BIAS, 0),
        "surface_level": np.log(SURFACE_INTEREST),
        "stay_odds": settings.session_visits - 1,
        "early_rise": EARLY_RISE if shape == "rising" else 0,
        "item_strength": 0 if shape == "none" else settings.item_strength,
        "item_recovery": settings.item_recovery_hours * HOUR,
        "category_recovery": settings.category_recovery_hours * HOUR,
    }
    if not settings.fatigue:
        values |= dict.fromkeys(_FATIGUE_EFFECTS, 0)
    parameters = np.zeros(1, records.PARAMETERS)
    for name in records.PARAMETERS.names or ():
        parameters[name] = values[name]
    return parameters
