"""A simulated feed whose true click probabilities are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from wearout.data.log import Log
from wearout.io.read import read_log
from wearout.runtime.progress import task
from wearout.runtime.settings import parse_settings
from wearout.runtime.threads import cores, in_threads
from wearout.simulation.scenario import build_scenario
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import TRUTH, RowTables


@dataclass(frozen=True, eq=False)
class Truth:
    """What the simulator knows of each row, as float32 arrays."""

    probability: np.ndarray
    """The chance that the row is clicked."""
    position_free: np.ndarray
    """That chance, had the item been at the top of the list. The best possible ranker sorts by this."""
    item_fatigue: np.ndarray
    """The multiplier that earlier views of the item put on both chances."""
    category_fatigue: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedFeed:
    settings: FeedSettings
    frame: pl.DataFrame
    """The row layout, by user, time and position. Columns that begin with `true_` hold the truth."""

    def __repr__(self) -> str:
        return f"<SimulatedFeed: {len(self.frame):,} rows, seed {self.settings.seed}>"

    @cached_property
    def log(self) -> Log:
        """`frame` as a log, with `author` as a group. It holds none of the truth."""
        return read_log(self.frame, groups=("author",))

    @cached_property
    def truth(self) -> Truth:
        """The truth in the order of `log`'s rows."""
        rows = np.empty(len(self.log), np.int64)
        rows[np.argsort(self.log.source_row, kind="stable")] = np.arange(len(rows))
        return Truth(**{name: self.frame[f"true_{name}"].to_numpy()[rows] for name in TRUTH})

    def true_curve(self, of: Literal["item", "category"] = "item", last: int = 6) -> np.ndarray:
        """The true click rate at 0, 1, ... `last` or more earlier views, relative to a rested user.

        Each point is the mean fatigue multiplier of those rows, weighted by their click chance without it.
        It is NaN where there are no such rows.
        """
        key = {"item": "item_id", "category": "category"}[of]
        earlier = pl.col("timestamp").rank("min").over("user_id", key) - 1
        views = self.frame.select(earlier.clip(upper_bound=last)).to_series().to_numpy()
        tired = self.frame["true_probability"].to_numpy()
        rested = tired / self.frame[f"true_{of}_fatigue"].to_numpy()
        with np.errstate(invalid="ignore"):
            return np.bincount(views, tired, last + 1) / np.bincount(views, rested, last + 1)


def simulate(**settings: Any) -> SimulatedFeed:
    """Simulate a feed in memory. The keywords are the fields of `FeedSettings`."""
    parsed = parse_settings(FeedSettings, settings)
    return SimulatedFeed(parsed, pl.concat(simulate_blocks(parsed)))


def simulate_blocks(settings: FeedSettings) -> Iterator[pl.DataFrame]:
    """The same feed as tables of whole users, a few in memory at a time."""
    with task("Simulating a feed", settings.rows) as advance:
        scenario = build_scenario(settings)
        table, blocks, together = RowTables(scenario), list(scenario.blocks()), 2 * cores()
        for first in range(0, len(blocks), together):
            for frame in in_threads(
                lambda users: table(scenario.open_loop(users)), blocks[first : first + together]
            ):
                advance(len(frame))
                yield frame
