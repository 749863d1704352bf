"""Segments: where an impression was made. They are the surface, each `--by` column and the week."""

import math
from dataclasses import dataclass

import numpy as np
import polars as pl

from wearout.data.labels import Labels
from wearout.data.log import DAY, Log
from wearout.diagnosis.log_counts import LogCounts
from wearout.metrics.groups import GROUP_NAMES

OTHER = "(other)"
"""The name of the segment for missing values, and for those that are too many to report one by one."""
WEEK = 7 * DAY
WEEK_AXIS = 1

_MOST_SURFACES, _MOST_VALUES, _MOST_WEEKS = 12, 40, 26
_MOST_COMBINATIONS = 8000
"""The click model has effects for every combination of user group, week and `--by` values."""
_TRIGGERED_SHARE = 0.4
"""A surface is click-triggered if at least this share of its slates would not exist without a click."""


@dataclass(frozen=True, eq=False)
class SegmentColumn:
    """A column's commonest values, each of which is a segment. `OTHER` comes last if it is needed."""

    name: str
    labels: tuple[str, ...]
    keys: np.ndarray
    """The key of each label but `OTHER`."""

    @classmethod
    def of(cls, name: str, counts: LogCounts, rows: int, most: int) -> "SegmentColumn":
        common = counts.commonest(name, most)
        other = [OTHER] if common["rows"].sum() < rows or common.is_empty() else []
        return cls(name, (*common["name"], *other), common["key"].to_numpy())

    def __len__(self) -> int:
        return len(self.labels)

    def codes(self, log: Log) -> np.ndarray:
        """int16: each row's index among the labels."""
        if self.name not in log.segments:
            return np.zeros(len(log), np.int16)
        return places(log.segments[self.name], self.keys, missing=len(self.keys))

    def index_of(self, key: pl.Expr) -> pl.Expr:
        """The index among the labels of each key in a table."""
        return key.replace_strict(self.keys, range(len(self.keys)), default=len(self.keys))


@dataclass(frozen=True, eq=False)
class Segments:
    """All of a log's segments.

    The surface stands apart, since everything else is compared within one. The user group, the week and the
    `--by` columns are the axes of a grid, and a row's *combination* is its flat index in that grid.
    """

    surfaces: SegmentColumn
    """A log without surfaces has the single surface `OTHER`."""
    by: tuple[SegmentColumn, ...]
    weeks: tuple[str, ...]
    """The first day of each, counted from the log's first day. In a long log the oldest are joined."""
    first_week: int
    """The time at which `weeks[0]` would start, were it no longer than the others."""
    triggered: np.ndarray
    """bool for each surface: whether its slates mostly follow from a click, as a related carousel's do."""
    visited: np.ndarray
    """bool for each surface: whether a slate on it shows that the user came. A push does not."""

    @classmethod
    def of(cls, counts: LogCounts, names: tuple[str, ...], rows: int) -> "Segments":
        """`names` are the log's segment columns, and `rows` is its number of impressions."""
        seconds = counts.histogram("end_seconds")[0]
        start, end = (int(seconds[side]) * 10**6 if len(seconds) else 0 for side in (0, -1))
        starts = np.arange(start - start % DAY, end + 1, WEEK)
        first_days = [starts[0], *starts[1:][1 - _MOST_WEEKS :]]
        weeks = tuple(str(np.datetime64(int(each) // DAY, "D")) for each in first_days)
        for most in range(_MOST_VALUES, -1, -1):
            by = tuple(SegmentColumn.of(name, counts, rows, most) for name in names if name != "surface")
            if len(GROUP_NAMES) * len(weeks) * math.prod(map(len, by)) <= _MOST_COMBINATIONS:
                break
        surfaces = SegmentColumn.of("surface", counts, rows, _MOST_SURFACES)
        triggered, visited = _kinds_of_surfaces(counts.transitions.table, surfaces)
        return cls(surfaces, by, weeks, int(starts[-len(weeks)]), triggered, visited)

    @property
    def shape(self) -> tuple[int, ...]:
        """The grid of combinations: user groups, weeks, then each `--by` column."""
        return len(GROUP_NAMES), len(self.weeks), *map(len, self.by)

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The user group is no segment, so its name is empty, which no column's can be."""
        return "", "week", *(column.name for column in self.by)

    def reported(self) -> dict[str, tuple[str, ...]]:
        """The labels of each column that the results are split by."""
        columns = [self.surfaces, *self.by] if len(self.surfaces.keys) else self.by
        return {column.name: column.labels for column in columns} | {"week": self.weeks}

    def grid(self) -> np.ndarray:
        """[axis, combination]: each combination's index on each axis."""
        return np.indices(self.shape).reshape(len(self.shape), -1)

    def index(self, column: str | None, surface: np.ndarray, combination: np.ndarray) -> np.ndarray:
        """The index among a `reported` column's labels for some rows. None means the whole log."""
        if column is None:
            return np.zeros_like(surface)
        return surface if column == "surface" else self.grid()[self.axis_names.index(column), combination]

    def axis_codes(self, log: Log, user_group: np.ndarray) -> list[np.ndarray]:
        """int16: each row's index on each axis of the grid. `user_group` has an entry for each row."""
        week = np.maximum((log.time - self.first_week) // WEEK, 0).astype(np.int16)
        return [user_group.astype(np.int16), week, *(column.codes(log) for column in self.by)]


def places(labels: Labels, keys: np.ndarray, missing: int = -1) -> np.ndarray:
    """int16: the index of each row's label among a few keys, or `missing`."""
    table = np.full(len(labels.vocabulary) + 1, missing, np.int16)
    table[labels.vocabulary.codes_of(keys)] = np.arange(len(keys))
    table[-1] = missing
    return table[labels.codes]


def _kinds_of_surfaces(transitions: pl.DataFrame, surfaces: SegmentColumn) -> tuple[np.ndarray, np.ndarray]:
    """Which surfaces are `triggered`, and which are `visited`."""
    count = len(surfaces)
    following = pl.when(pl.col("next").is_null()).then(count).otherwise(surfaces.index_of(pl.col("next")))
    columns = transitions.select(surfaces.index_of(pl.col("surface")), "clicked", next=following)
    index = tuple(column.to_numpy().astype(np.intp) for column in columns)
    slates = np.zeros((count, 2, count + 1))
    np.add.at(slates, index, transitions["slates"].to_numpy())
    ignored, clicked = slates.swapaxes(0, 1)
    chance_if_ignored = ignored / np.maximum(ignored.sum(1, keepdims=True), 1)
    owed_to_clicks = (clicked - clicked.sum(1, keepdims=True) * chance_if_ignored).sum(0)[:-1]
    totals = slates.sum((1, 2))
    triggered = owed_to_clicks > _TRIGGERED_SHARE * np.maximum(totals, 50)
    if triggered.all():
        triggered[:] = False
    # A sent message holds one item, and a page holds several. If all hold one, any may be a page.
    is_page = np.bincount(index[0], transitions["rows"].to_numpy(), count) > 1.5 * totals
    return triggered, is_page if is_page.any() else ~is_page
