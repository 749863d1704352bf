"""The diagnosis's first pass: counts of what a log holds, from which the `Plan` of later passes is made."""

from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from wearout.data.attributes import has_own_similar
from wearout.data.labels import NO_KEY, Labels
from wearout.data.log import MINUTE, Log
from wearout.data.similar.embeddings import SimilarPair
from wearout.metrics.fatigue import previous_rows, user_sums
from wearout.metrics.intervals import moments_of
from wearout.runtime.sums import Keyed

SESSION_GAP = 30 * MINUTE
"""A longer pause between two slates ends a session."""
_CLOCK_GRID = 15 * MINUTE
"""Dates and whole hours, in any time zone, are multiples of this."""


@dataclass(frozen=True)
class NearDuplicates:
    """How the items' embeddings were turned into the key `similar`."""

    threshold: float
    """The least cosine similarity of two near-duplicates."""
    threshold_chosen: bool
    """Whether the threshold was chosen from the data, rather than given."""
    grouped_items: int
    """The number of items that have a near-duplicate."""
    clusters: int
    examples: tuple[SimilarPair, ...]
    """A few linked pairs, from the most similar down to the threshold."""
    nearest_misses: tuple[SimilarPair, ...]
    """The most similar pairs that were not linked."""

    @classmethod
    def of(cls, log: Log) -> "NearDuplicates | None":
        if log.embeddings is None or has_own_similar(log):
            return None
        return cls(**{each.name: getattr(log.embeddings, each.name) for each in fields(cls)})


@dataclass(frozen=True)
class LogColumns:
    """Which columns a log has."""

    has_non_clicks: bool
    columns: frozenset[str]
    groups: tuple[str, ...]
    segments: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    simulated: bool = False
    near_duplicates: NearDuplicates | None = None

    @classmethod
    def of(cls, log: Log) -> "LogColumns":
        names = tuple(log.groups), tuple(log.segments), tuple(log.outcomes)
        return cls(log.has_non_clicks, log.columns, *names, log.reading.simulated, NearDuplicates.of(log))


@dataclass(frozen=True, eq=False)
class LogCounts:
    """Counts of impressions that add up across partitions. Labels appear as their 64-bit keys."""

    users: np.ndarray
    """The moments of the users' clicks and impressions."""
    slates: int
    repeats: int
    """Impressions of an item that the user had seen, however long before."""
    items: Keyed
    """Each item's `key`, `rows` and `first` time. Names are left out, because they take more memory."""
    item_values: dict[str, Keyed]
    """For the category and each group: every pair of an `item` and one of its values."""
    labels: dict[str, Keyed]
    """A `label_table` for each segment, and for the columns that the raw analyses split by."""
    histograms: dict[str, Keyed]
    base_scores: Keyed
    """A histogram of `base_score` for each `surface`."""
    transitions: Keyed
    """Slates by `surface`, by whether they were `clicked`, and by the `next` surface in the session."""
    times_off_grid: int
    """The number of slates whose time is not a whole quarter of an hour."""

    @classmethod
    def of(cls, partition: Log) -> "LogCounts":
        log = impressions_of(partition)
        slates = log.slate_offsets()
        times = log.time[slates[:-1]]
        on_grid = times % _CLOCK_GRID == 0
        activity = activity_of(log)
        numbers = {
            **activity,
            "slate_size": np.diff(slates),
            "position": log.position,
            "grid_times": times[on_grid],
            "end_seconds": np.array([times.min(), times.max()] if len(log) else []) // 10**6,
        }
        labels = {"category": log.category, "gender": log.gender, **log.segments}
        surface = log.segments["surface"].keys() if "surface" in log.segments else np.full(len(log), NO_KEY)
        return cls(
            users=moments_of(activity["user_clicks"], activity["user_rows"]),
            slates=len(times),
            repeats=int(np.count_nonzero(previous_rows(log.user_offsets, log.item.codes) >= 0)),
            items=_items(log),
            item_values={name: _item_values(log.item, column) for name, column in group_columns(log).items()},
            labels={name: label_table(column) for name, column in labels.items() if column is not None},
            histograms={name: histogram_of(column) for name, column in numbers.items() if column is not None},
            base_scores=_base_scores(log, surface),
            transitions=_transitions(log, slates, surface),
            times_off_grid=int((~on_grid).sum()),
        )

    def histogram(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's distinct values in ascending order, and their counts. Empty if the log lacks it."""
        return in_order(self.histograms[name]) if name in self.histograms else (np.zeros(0), np.zeros(0))

    def commonest(self, name: str, count: int) -> pl.DataFrame:
        """The `key`, `name` and `rows` of a column's most shown labels."""
        if name not in self.labels:
            return pl.DataFrame(schema={"key": pl.Int64, "name": pl.String, "rows": pl.Int64})
        return self.labels[name].table.sort("rows", "key", descending=True).head(count)

    def user_spread(self) -> float:
        """The squared coefficient of variation of the users' clicks. The log must have a click."""
        clicks, users = self.histogram("user_clicks")
        return float(np.average(clicks**2, weights=users) / np.average(clicks, weights=users) ** 2 - 1)

    def clock_tick(self) -> int:
        """The clock's resolution in microseconds if it is coarse, as with dates alone. Otherwise 0."""
        times = self.histogram("grid_times")[0]
        return int(np.diff(times).min()) if len(times) > 1 and not self.times_off_grid else 0


def impressions_of(log: Log) -> Log:
    """The log without the rows that were never on screen, such as clicks that have no impression."""
    return log if log.shown.all() else log.take(log.shown)


def group_columns(log: Log) -> dict[str, Labels]:
    """The columns, besides the item, whose values a user may tire of."""
    return {**({} if log.category is None else {"category": log.category}), **log.groups}


def activity_of(log: Log) -> dict[str, np.ndarray]:
    """Each user's number of impressions, and of clicks on them."""
    counted = {"user_rows": log.shown, "user_clicks": log.shown & log.clicked}
    return {name: user_sums(log.user_offsets, rows) for name, rows in counted.items()}


def values_of(labels: Labels) -> tuple[np.ndarray, np.ndarray]:
    """One entry for each value of each row: the entries' rows, ascending, and their codes among `members`."""
    offsets, members, _ = labels.members()
    rows = np.flatnonzero(labels.codes >= 0).astype(np.int32)
    codes, sizes = labels.codes[rows], np.diff(offsets)
    if (sizes == 1).all():
        return rows, members[codes]
    sizes = sizes[codes]
    places = np.arange(sizes.sum()) + np.repeat(offsets[codes] - (np.cumsum(sizes) - sizes), sizes)
    return np.repeat(rows, sizes), members[places]


def label_table(labels: Labels) -> Keyed:
    """The `key`, `name` and `rows` of each label that occurs."""
    rows = np.bincount(labels.codes + 1, minlength=len(labels.vocabulary) + 1)[1:]
    table = pl.DataFrame({"key": labels.vocabulary.keys, "name": labels.vocabulary.names, "rows": rows})
    return Keyed(table.filter(pl.col("rows") > 0), ("key",), ("rows",))


def histogram_of(column: np.ndarray) -> Keyed:
    """How many `rows` have each finite `value`."""
    values, rows = np.unique(column[np.isfinite(column)], return_counts=True)
    table = pl.DataFrame({"value": values.astype(np.float64) + 0.0, "rows": rows})  # -0.0 becomes 0.0.
    return Keyed(table, ("value",), ("rows",))


def in_order(histogram: Keyed) -> tuple[np.ndarray, np.ndarray]:
    """A histogram's distinct values in ascending order, and how often each occurs."""
    table = histogram.table.sort("value")
    return table["value"].to_numpy(), table["rows"].to_numpy()


def _items(log: Log) -> Keyed:
    rows = pl.DataFrame({"item": log.item.codes, "first": log.time})
    items = rows.group_by("item").agg(pl.min("first"), rows=pl.len().cast(pl.Int64))
    keys = log.item.vocabulary.keys[items["item"].to_numpy()]
    return Keyed(items.drop("item").with_columns(key=pl.Series(keys)), ("key",), ("rows",))


def _item_values(item: Labels, column: Labels) -> Keyed:
    pairs = pl.Series((item.codes.astype(np.int64) << 32) + column.codes + 1).unique().to_numpy()
    rows, members = values_of(Labels((pairs & 0xFFFFFFFF).astype(np.int32) - 1, column.vocabulary))
    keys = {"item": item.vocabulary.keys[pairs[rows] >> 32], "value": column.members()[2].keys[members]}
    return Keyed(pl.DataFrame(keys).unique(), ("item", "value"), ())


def _base_scores(log: Log, surface: np.ndarray) -> Keyed:
    tables = [pl.DataFrame(schema={"value": pl.Float64, "rows": pl.Int64, "surface": pl.Int64})]
    if log.base_score is not None:
        # Without its last eight bits, a float has few enough distinct values to count.
        scores = (np.ascontiguousarray(log.base_score).view(np.int32) & -256).view(np.float32)
        for key in pl.Series(surface).unique():
            tables.append(
                histogram_of(scores[surface == key]).table.with_columns(surface=pl.lit(key, pl.Int64))
            )
    return Keyed(pl.concat(tables), ("surface", "value"), ("rows",))


def _transitions(log: Log, slates: np.ndarray, surface: np.ndarray) -> Keyed:
    starts = slates[:-1]
    table = pl.DataFrame(
        {
            "user": log.user.codes[starts],
            "time": log.time[starts],
            "surface": surface[starts],
            "clicked": user_sums(slates, log.clicked) > 0,
            "rows": np.diff(slates),
        }
    )
    same_user = pl.col("user").shift(-1) == pl.col("user")
    continues = same_user & (pl.col("time").shift(-1) - pl.col("time") <= SESSION_GAP)
    table = table.with_columns(next=pl.when(continues).then(pl.col("surface").shift(-1)))
    keys = ("surface", "clicked", "next")
    counted = table.group_by(keys).agg(pl.sum("rows"), slates=pl.len().cast(pl.Int64))
    return Keyed(counted, keys, ("rows", "slates"))
