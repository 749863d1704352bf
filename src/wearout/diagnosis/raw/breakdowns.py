"""Raw rates by one or two columns: tallied in each partition, then turned into a chart's numbers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from wearout.diagnosis.bins import Bins
from wearout.diagnosis.impressions import Impressions
from wearout.diagnosis.log_counts import LogColumns
from wearout.metrics.groups import GROUP_NAMES
from wearout.metrics.intervals import COUNT, TOTAL, USERS, Estimate, rate_of

ALL_USERS = "All users"


@dataclass(frozen=True, eq=False)
class Axis:
    """A way to sort rows into labelled bins: the x axis of a chart, or its series."""

    codes: np.ndarray
    """Each row's index among the labels; -1 leaves the row out."""
    labels: Sequence[str]

    @classmethod
    def binned(cls, bins: Bins, values: np.ndarray | None) -> "Axis":
        assert values is not None
        return cls(bins(values), bins.labels)

    @classmethod
    def where(cls, rows: np.ndarray, label: str) -> "Axis":
        """An axis with a single bin, which holds the masked rows."""
        return cls(rows.astype(np.int16) - 1, (label,))


@dataclass(frozen=True, eq=False)
class Cut:
    """Some lines of a chart. The cuts of one chart share the labels of `x`."""

    x: Axis
    series: Axis | str = ALL_USERS
    """Which line each row belongs to. A string is the name of a single line that holds all rows."""
    values: np.ndarray | None = None
    """What is averaged; the clicks unless given."""


@dataclass(frozen=True)
class Caption:
    """A chart's name, titles and notes."""

    name: str
    topic: str
    title: str
    source: str
    """The figure of a paper that the chart reproduces."""
    x_title: str
    at: str
    """The phrase that names a point of the x axis in a sentence, with `{}` for its label."""
    y_title: str = "Click rate"
    caution: str = ""


@dataclass(frozen=True, kw_only=True)
class Analysis(Caption):
    """How to make one chart."""

    cuts: Callable[[Impressions], Iterable[Cut]]
    needs: tuple[str, ...] = ("clicked",)
    """The columns that it needs. `clicked` means that the log must record ignored impressions too."""
    clicks_only: bool = False
    """Made only for logs without non-clicks."""

    def missing(self, contents: LogColumns) -> tuple[str, ...]:
        present = contents.columns | ({"clicked"} if contents.has_non_clicks else set())
        return tuple(name for name in self.needs if name not in present)


@dataclass(frozen=True)
class Point:
    x: str
    mean: Estimate
    rows: int
    users: int
    thin: bool
    """Whether it rests on too little data to be quoted."""


@dataclass(frozen=True)
class Line:
    name: str
    user_group: str
    """`all`, or one of the user groups."""
    points: tuple[Point, ...]

    @property
    def solid(self) -> tuple[Point, ...]:
        return tuple(point for point in self.points if not point.thin)


@dataclass(frozen=True)
class Breakdown(Caption):
    """The numbers of one chart."""

    missing: tuple[str, ...] = ()
    """The columns that it needs and the log lacks."""
    x: tuple[str, ...] = ()
    lines: tuple[Line, ...] = ()

    @classmethod
    def lacking(cls, caption: Caption, columns: tuple[str, ...]) -> "Breakdown":
        return cls(**_words(caption), missing=columns)

    @classmethod
    def of(
        cls, caption: Caption, x: Sequence[str], series: Sequence[str], moments: Mapping[str, np.ndarray]
    ) -> "Breakdown":
        """`moments` holds [series, x, 6] for `all` users, and for any user groups."""
        lines = tuple(
            _line(name, group, x, cells)
            for group, table in moments.items()
            for name, cells in zip(series, table, strict=True)
            if cells[:, COUNT].any()
        )
        present = (label for label, rows in zip(x, moments["all"][..., COUNT].sum(0), strict=True) if rows)
        return cls(**_words(caption), x=tuple(present), lines=lines)


@dataclass(frozen=True, eq=False)
class Tally:
    """One partition's sums for a chart."""

    x: tuple[str, ...]
    series: tuple[str, ...]
    moments: np.ndarray
    """[user group, series, x, 6]."""

    @classmethod
    def of(cls, rows: Impressions, analysis: Analysis) -> "Tally":
        x: Sequence[str] = ()
        names: list[str] = []
        moments = []
        for cut in analysis.cuts(rows):
            x, cell = cut.x.labels, cut.x.codes
            labels = [cut.series] if isinstance(cut.series, str) else cut.series.labels
            if isinstance(cut.series, Axis):
                series = cut.series.codes.astype(np.int16, copy=False)
                # The shift copies the sign bit into every bit, so the cell is -1 if either code is negative.
                cell = series * np.int16(len(x)) + cell | (series | cell) >> 15
            names += labels
            found = rows.tally(cell, len(labels) * len(x), cut.values)
            moments.append(found.reshape(len(GROUP_NAMES), len(labels), len(x), 6))
        return cls(tuple(x), tuple(names), np.concatenate(moments, axis=1))


def breakdown(analysis: Analysis, contents: LogColumns, tally: Tally | None) -> Breakdown:
    if tally is None:
        return Breakdown.lacking(analysis, analysis.missing(contents))
    by_group = {"all": tally.moments.sum(0), **dict(zip(GROUP_NAMES, tally.moments, strict=True))}
    return Breakdown.of(analysis, tally.x, tally.series, by_group)


def _words(caption: Caption) -> dict[str, Any]:
    return {field.name: getattr(caption, field.name) for field in fields(Caption)}


def _line(name: str, user_group: str, x: Sequence[str], moments: np.ndarray) -> Line:
    """From moments [x, 6] with at least one row."""
    overall = float(moments[:, TOTAL].sum() / moments[:, COUNT].sum())
    points = []
    for label, cell in zip(x, moments, strict=True):
        if mean := rate_of(cell):
            width = math.inf if mean.low is None or mean.high is None else mean.high - mean.low
            thin = bool(width > max(mean.value, overall, 0.01) or cell[COUNT] < 30)
            points.append(Point(label, mean, int(cell[COUNT]), int(cell[USERS]), thin))
    return Line(name, user_group, tuple(points))
