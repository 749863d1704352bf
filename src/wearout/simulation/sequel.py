"""The state in which a simulated log leaves its users, from which every arm of a trial goes on."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from wearout.errors import InputError
from wearout.runtime.progress import task
from wearout.simulation.model import kernels, records
from wearout.simulation.model.catalogue import draw_catalogue, memory_size
from wearout.simulation.scenario import Scenario, build_scenario
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import LogTables

MAX_DAYS = 90
MAX_ROWS = 10_000_000
"""The limit for the log, and again for the days after it."""
_MAX_MEMORY_SLOTS = 100_000_000
_RHYTHM_REACH = records.DAY // 8
"""The daily rhythm moves a session by less than this."""


@dataclass(frozen=True, eq=False, repr=False)
class Sequel:
    """Where every arm of a trial starts. Nothing changes it, so any number of worlds can share it."""

    scenario: Scenario
    """The feed, extended to the trial's end."""
    days: float
    earlier: pl.DataFrame
    """The log so far: just what `simulate` gives for the same settings."""
    states: np.ndarray
    """Each user's `USER_STATE`, at their first visit after the log."""
    memories: np.ndarray
    """`EXPOSURE` records, with a row for each user."""


def sequel_to(settings: FeedSettings, days: float) -> Sequel:
    """Run the feed under its own ranker, and publish items for `days` more."""
    if not 0.1 <= days <= MAX_DAYS:
        raise InputError(f"A trial runs for 0.1 to {MAX_DAYS} days, not {days}.")
    if (rows := settings.rows * max(days / settings.days, 1)) > MAX_ROWS:
        raise InputError(
            f"The feed or its trial would have {rows:,.0f} rows, and a trial holds at most {MAX_ROWS:,} "
            "of each in memory. Ask for fewer rows or trial days."
        )
    feed = build_scenario(settings)
    count = len(feed.users)
    if count * memory_size(settings) > _MAX_MEMORY_SLOTS:
        raise InputError(
            f"A trial cannot follow what {count:,} users remember of {settings.catalogue:,} items. "
            "Ask for fewer rows or a smaller catalogue."
        )
    states = np.zeros(count, records.USER_STATE)
    memories = np.zeros((count, memory_size(settings)), records.EXPOSURE)
    logs = []
    with task("Simulating the days before the trial", count) as advance:
        for user in range(count):
            one = slice(user, user + 1)
            logs.append(feed.open_loop(feed.users[one], (states[one], memories[user])).tobytes())
            advance(1)
    earlier = LogTables(feed).frame(np.frombuffer(b"".join(logs), records.ROW))

    end, scenario = int(feed.parameters["end"][0]), _extended(feed, days)
    # Poisson arrivals have no memory, so they may start afresh. Those before the log's end are skipped.
    states["time"], states["arrival"] = end, end - _RHYTHM_REACH
    kernels.schedule_first_visits(scenario.parameters, scenario.users, states)
    return Sequel(scenario, days, earlier, states, memories)


def _extended(feed: Scenario, days: float) -> Scenario:
    items, stock, period = draw_catalogue(feed.settings, days)
    parameters, users, total = feed.parameters.copy(), feed.users.copy(), feed.settings.days + days
    parameters["end"], parameters["stock_period"] = int(total * records.DAY), period
    users["sessions"] *= total / feed.settings.days
    return replace(feed, parameters=parameters, items=items, stock=stock, users=users)
