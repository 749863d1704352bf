"""The users that the search replays: a bounded sample of the fitted rows, collected on one machine.

Users are picked and ordered by a hash of their key, and items are numbered by key. So the sample is the same
however the log was partitioned.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from wearout.data.log import DAY
from wearout.diagnosis.click_model.model import FittedLog
from wearout.diagnosis.click_model.model_rows import ModelRows
from wearout.diagnosis.exposure import ITEM, Histories
from wearout.diagnosis.plan import Plan
from wearout.runtime.draws import scrambled

REPLAYED_TIME = 7 * DAY
_ROWS_TO_CHOOSE_ON, _ROWS_TO_FORECAST_ON = 50_000, 150_000
"""About the most replayed rows in each part. More would narrow no interval, since other doubts are larger."""


@dataclass(frozen=True, eq=False)
class ReplaySample:
    """Some users' impressions, in time order for each user. Arrays have one entry a row, unless noted."""

    plan: Plan
    start: int
    """Rows from this time on are replayed. Earlier ones are the history that the rules start with."""
    share: float
    """The share of the log's users that this is."""
    choosing_users: int
    """The first this many users serve to choose rules. The others serve to forecast them."""
    user_offsets: np.ndarray
    slate_offsets: np.ndarray
    time: np.ndarray
    item: np.ndarray
    """int32: an index among the sample's items."""
    surface: np.ndarray
    combination: np.ndarray
    position: np.ndarray
    """The level of the click model's position factor; 0 if it has none."""
    clicked: np.ndarray
    expected: np.ndarray
    outcomes: dict[str, np.ndarray]
    keys: tuple[str, ...]
    """The keys that are attributes of an item, `item` first."""
    value_offsets: np.ndarray
    values: np.ndarray
    """int32: item `i` has `values[value_offsets[j] : value_offsets[j + 1]]` for `j = i * len(keys) + key`.
    No two keys share a number, and an item's value for `item` is its own index."""

    @classmethod
    def of(cls, fitted: FittedLog, keys: Sequence[str]) -> "ReplaySample | None":
        """Collect the sample. It is None if the log has no rows to replay."""
        plan = fitted.model.plan
        first, last = plan.span[0], plan.span[1] + max(plan.clock_tick, 10**6)
        start = last - min(REPLAYED_TIME, (last - first) // 2)
        oldest = start - plan.retention
        replayed = fitted.rows.reduce(lambda pair: np.array([np.sum(pair[0].timeline.time >= start)])).item()
        share = min((_ROWS_TO_CHOOSE_ON + _ROWS_TO_FORECAST_ON) / max(replayed, 1), 1)
        parts = fitted.rows.map(lambda pair: _extract(*pair, keys, share, oldest, start)).collect().values()
        rows = pl.concat(part[0] for part in parts).sort("draw", "user", maintain_order=True)
        if rows.is_empty():
            return None

        columns = {series.name: series.to_numpy() for series in rows}
        new_user = np.append(True, columns["user"][1:] != columns["user"][:-1])
        new_slate = new_user | np.append(True, columns["slate"][1:] != columns["slate"][:-1])
        item_keys = rows["item"].unique().sort().to_numpy()
        pairs = pl.concat(part[1] for part in parts).unique().sort("item", "key", "value")
        item_of_pair, key_of_pair = np.searchsorted(item_keys, pairs["item"]), pairs["key"].to_numpy()
        values = pairs.select(pl.struct("key", "value").rank("dense") - 1).to_series().to_numpy()
        cells = np.arange(len(item_keys) * len(keys) + 1)
        choosing = columns["draw"][new_user] < min(_ROWS_TO_CHOOSE_ON / replayed, share / 2)
        return cls(
            plan=plan,
            start=start,
            share=share * fitted.share,
            choosing_users=int(choosing.sum()),
            user_offsets=np.append(np.flatnonzero(new_user), len(rows)),
            slate_offsets=np.append(np.flatnonzero(new_slate), len(rows)),
            item=np.searchsorted(item_keys, columns["item"]).astype(np.int32),
            outcomes={name: columns[f"outcome {n}"] for n, name in enumerate(plan.contents.outcomes)},
            keys=tuple(keys),
            value_offsets=np.searchsorted(item_of_pair * len(keys) + key_of_pair, cells),
            values=values.astype(np.int32),
            **{
                name: columns[name]
                for name in ("time", "surface", "combination", "position", "clicked", "expected")
            },
        )

    @property
    def users(self) -> int:
        return len(self.user_offsets) - 1

    @property
    def days(self) -> float:
        """The length of the replayed time."""
        return (self.plan.span[1] + max(self.plan.clock_tick, 10**6) - self.start) / DAY

    @cached_property
    def slate_sizes(self) -> np.ndarray:
        return np.diff(self.slate_offsets)

    @cached_property
    def slate_time(self) -> np.ndarray:
        return self.time[self.slate_offsets[:-1]]

    @cached_property
    def slate_surface(self) -> np.ndarray:
        return self.surface[self.slate_offsets[:-1]]

    @cached_property
    def user_slates(self) -> np.ndarray:
        """Where each user's slates start, then the number of slates."""
        return np.searchsorted(self.slate_offsets, self.user_offsets)

    @cached_property
    def slate_user(self) -> np.ndarray:
        return np.repeat(np.arange(self.users), np.diff(self.user_slates))

    @cached_property
    def slate_lengths(self) -> np.ndarray:
        """For each surface, how many items a full slate has. Many are cut short by unviewed rows."""
        sizes = (
            self.slate_sizes[self.slate_surface == each] for each in range(len(self.plan.segments.surfaces))
        )
        return np.array([np.quantile(each, 0.9, method="lower") if len(each) else 1 for each in sizes])

    @cached_property
    def item_combination(self) -> np.ndarray:
        """The part of each row's `combination` that comes from segments of the item, such as its kind."""
        segments = self.plan.segments
        grid, of_item = segments.grid(), np.zeros(np.prod(segments.shape), np.int16)
        some_row = np.empty(self.item.max() + 1, np.intp)
        some_row[self.item] = np.arange(len(self.item))
        slate_starts = np.repeat(self.slate_offsets[:-1], self.slate_sizes)
        for axis in range(len(segments.shape) - len(segments.by), len(segments.shape)):
            codes = grid[axis].astype(np.int16)[self.combination]
            varies_for_item, varies_in_slate = (
                np.mean(codes != codes[rows]) for rows in (some_row[self.item], slate_starts)
            )
            if varies_for_item < max(varies_in_slate, 0.01):
                of_item += grid[axis] * int(np.prod(segments.shape[axis + 1 :]))
        return of_item[self.combination]

    def first_values(self, key: str) -> np.ndarray:
        """Each row's first value of a key, or -1."""
        cells = np.arange(self.keys.index(key), len(self.value_offsets) - 1, len(self.keys))
        starts = self.value_offsets[cells]
        return np.where(
            starts < self.value_offsets[cells + 1], np.append(self.values, np.int32(-1))[starts], -1
        )[self.item]


def _extract(
    rows: ModelRows, expected: np.ndarray, keys: Sequence[str], share: float, oldest: int, start: int
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """One partition's sampled rows, and the distinct values that their items have for each key."""
    timeline = rows.timeline
    draws = (scrambled(rows.user_keys, 3) >> np.uint64(11)) / 2.0**53
    is_active = timeline.time[timeline.user_offsets[1:] - 1] >= start
    is_kept = rows.by_user((draws < share) & is_active) & (timeline.time >= oldest)
    kept, item = np.flatnonzero(is_kept), np.zeros(len(rows), np.int64)
    item[rows.histories[ITEM].rows] = _entry_keys(rows.histories[ITEM])
    columns = {
        "draw": rows.by_user(draws),
        "user": rows.by_user(rows.user_keys),
        "slate": timeline.slate,
        "time": timeline.time,
        "item": item,
        "surface": rows.surface,
        "combination": rows.combination,
        "position": rows.adjustments.get("position", np.zeros(len(rows), np.int16)),
        "clicked": rows.clicked,
        "expected": expected,
        **{f"outcome {number}": column for number, column in enumerate(rows.outcomes.values())},
    }
    pairs = []
    for number, key in enumerate(keys):
        histories = rows.histories[key]
        entries = is_kept[histories.rows]
        table = pl.DataFrame(
            {"item": item[histories.rows[entries]], "value": _entry_keys(histories)[entries]}
        )
        pairs.append(table.unique().with_columns(key=pl.lit(number, pl.Int64)))
    return pl.DataFrame({name: column[kept] for name, column in columns.items()}), pl.concat(pairs)


def _entry_keys(histories: Histories) -> np.ndarray:
    return histories.spread(histories.value_keys[histories.values])
