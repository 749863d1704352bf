"""A simulated feed whose true click probabilities are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import polars as pl

from wearout.data.log import Log
from wearout.errors import InputError
from wearout.io.read import read_log
from wearout.runtime.progress import task
from wearout.runtime.settings import parse_settings
from wearout.runtime.threads import cores, in_threads
from wearout.simulation.model.catalogue import tiring_authors
from wearout.simulation.scenario import Scenario, build_scenario
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import OUTCOMES, TRUTH, LogTables


@dataclass(frozen=True, eq=False)
class Truth:
    """What the simulator knows of each row, as float32 arrays."""

    probability: np.ndarray
    """The chance that the row is clicked."""
    position_free: np.ndarray
    """That chance, had the item been at the top of the slate. The best possible ranker sorts by this."""
    item_fatigue: np.ndarray
    """The multiplier that earlier impressions of the item put on both chances."""
    category_fatigue: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class SimulatedFeed:
    """The result of `simulate`."""

    settings: FeedSettings
    frame: pl.DataFrame
    """The row layout, by user, time and position. Columns that begin with `true_` hold the truth."""
    items: pl.DataFrame
    """Each item's attributes. In the `app` scenario they include `tags` and `embedding`."""
    identities: pl.DataFrame
    """`anonymous_id` and `user_id` of the users who logged in during the log."""

    def __repr__(self) -> str:
        return f"<SimulatedFeed: {len(self.frame):,} rows, seed {self.settings.seed}>"

    @cached_property
    def log(self) -> Log:
        """`frame` as a log, with `author` as a group. It holds none of the truth.

        An app is read whole: with its items and identities, `tags` as a group, `kind` and `country` as
        segments, and its outcomes. Rows that were never viewed are left out.
        """
        if not self.settings.is_app:
            return read_log(self.frame, groups=("author",))
        return read_log(
            self.frame,
            items=self.items,
            identities=self.identities,
            groups=("author", "tags"),
            by=("kind", "country"),
            outcomes=OUTCOMES,
        )

    @cached_property
    def truth(self) -> Truth:
        """The truth in the order of `log`'s rows."""
        rows = self.log.source_row
        return Truth(**{name: self.frame[f"true_{name}"].to_numpy()[rows] for name in TRUTH})

    @property
    def tiring_authors(self) -> list[str]:
        """The authors whom users truly tire of."""
        planted = self.settings.fatigue and self.settings.author_strength > 0
        return [f"author-{number}" for number in sorted(tiring_authors(self.settings))] if planted else []

    def true_pooled(self, key: str = "item", where: pl.Expr | None = None) -> float:
        """The true value of a diagnosis's `pooled`: repeats' clicks over those without this key's effect.

        Args:
            key: `item`; or, in the `app` scenario, `similar`, `author`, `tags` or `volume`. For the middle
                three, a repeat follows an impression of another item with the same value. For `volume`, it
                follows any impression on the same surface.
            where: Limits the repeats to a segment, as in `pl.col("surface") == "push"`.
        """
        if key == "category" or f"true_{key}_fatigue" not in self.frame.columns:
            raise InputError(f"This feed has no true pooled rate for '{key}'.")
        rows = self._impressions().with_row_index("row")
        if key == "tags":
            rows = rows.join(self.items.select("item_id", "tags"), on="item_id").explode("tags")
        column = {"item": "item_id", "similar": "true_story", "volume": "surface"}.get(key, key)
        earlier = _earlier_impressions(column)
        if key not in ("item", "volume"):
            earlier -= _earlier_impressions(column, "item_id")
        repeats = rows.filter(earlier > 0).unique("row").filter(True if where is None else where)
        tired = repeats["true_probability"].cast(pl.Float64)
        rested = tired / repeats[f"true_{key}_fatigue"]
        return float(tired.sum()) / float(rested.sum()) if len(repeats) else float("nan")

    def _impressions(self) -> pl.DataFrame:
        """The rows that were on screen, with each person under one id."""
        if not self.settings.is_app:
            return self.frame
        return self.frame.filter("viewed").with_columns(user_id="true_user_id")

    def true_curve(self, of: Literal["item", "category"] = "item", last: int = 6) -> np.ndarray:
        """The true click rate at 0, 1, ... `last` or more earlier impressions, relative to a rested user.

        Each point is the mean fatigue multiplier of those rows, weighted by their click chance without it.
        It is NaN where there are no such rows.
        """
        key = {"item": "item_id", "category": "category"}[of]
        rows = self._impressions()
        views = rows.select(_earlier_impressions(key).clip(upper_bound=last)).to_series().to_numpy()
        tired = rows["true_probability"].to_numpy()
        rested = tired / rows[f"true_{of}_fatigue"].to_numpy()
        with np.errstate(invalid="ignore"):
            return np.bincount(views, tired, last + 1) / np.bincount(views, rested, last + 1)


def _earlier_impressions(*columns: str) -> pl.Expr:
    return pl.col("timestamp").rank("min").over("user_id", *columns) - 1


def simulate(
    *, scenario: Literal["feed", "app"] = "feed", rows: int = 300_000, seed: int = 0, **settings: Any
) -> SimulatedFeed:
    """Simulate a log in memory, with the true click probability of every row.

    Args:
        scenario: `"feed"` has one surface, with item and category fatigue. `"app"` has home, a related
            carousel and push, with reposts, tags, favourites, outcomes and anonymous users.
        rows: About how many rows to make.
        seed: Fixes every random draw.
        **settings: Any other setting in the manual's page on simulation, such as `fatigue=False`.

    Raises:
        InputError: If a setting is unknown or out of range.
    """
    parsed = parse_settings(FeedSettings, {"scenario": scenario, "rows": rows, "seed": seed} | settings)
    world = build_scenario(parsed)
    tables = LogTables(world)
    return SimulatedFeed(parsed, pl.concat(simulate_blocks(world)), tables.items(), tables.identities())


def simulate_blocks(scenario: Scenario) -> Iterator[pl.DataFrame]:
    """A scenario's log as tables of whole users, a few in memory at a time."""
    with task("Simulating a feed", scenario.settings.rows) as advance:
        tables, blocks, together = LogTables(scenario), list(scenario.blocks()), 2 * cores()
        for first in range(0, len(blocks), together):
            for frame in in_threads(
                lambda users: tables.frame(scenario.open_loop(users)), blocks[first : first + together]
            ):
                advance(len(frame))
                yield frame
