"""`Log`, the validated table of impressions and clicks that every analysis and ranker reads."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np
import polars as pl

from wearout.data.labels import Labels
from wearout.data.similar.embeddings import Embeddings

MINUTE = 60_000_000
"""Times are int64 microseconds since 1970, UTC."""
HOUR = 60 * MINUTE
DAY = 24 * HOUR
NEVER = np.iinfo(np.int64).max
"""The click time of a row that was not clicked, and any other time that is not known."""

Layout = Literal["rows", "events", "clicks", "candidates"]
"""`clicks`: every row is a click. `candidates`: rows to be ranked, with no outcome, never merged."""

TableKind = Literal["polars", "pandas", "arrow"]

Column = np.ndarray | Labels
"""Labels; or float32 numbers, NaN where missing; or int64 times, `NEVER` where missing."""

SIDE_TABLES = ("item_table", "user_table", "identities", "embeddings")
"""The fields of a `Log` that describe all of its items or users. Buckets leave them to their outline."""

Held = TypeVar("Held", np.ndarray, Labels)


@dataclass(frozen=True)
class ReadReport:
    """How a log was read: what `wearout check` reports beside the counts."""

    mapping: Mapping[str, str] = field(default_factory=dict)
    """Our column name -> the user's."""
    merged: Mapping[str, int] = field(default_factory=dict)
    """Rows folded into others, by reason."""
    set_aside: Mapping[str, int] = field(default_factory=dict)
    """Rows that are not impressions, by reason."""
    notes: tuple[str, ...] = ()
    """What else the user was warned of."""
    table_kind: TableKind = "polars"
    """The kind of table to hand back to a Python caller."""
    simulated: bool = False
    """Whether the log has the columns that only our simulator writes."""
    unread: tuple[str, ...] = ()
    """The log's other columns."""


class OptionalColumn(Generic[Held]):
    """A typed shorthand: `log.age` is `log.optional.get("age")`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, log: "Log | None", owner: type) -> Held | None:
        return None if log is None else cast("Held | None", log.optional.get(self._name))


@dataclass(frozen=True, eq=False, repr=False)
class Log:
    """Validated events as columns of equal length. An optional column that the log lacks is None.

    Rows are ordered by user code, time, impression code, position (missing last) and item code. Codes follow
    keys, so this order does not depend on the order of the input.
    """

    layout: Layout
    user: Labels
    item: Labels
    time: np.ndarray
    """int64: when the item was shown."""
    click_time: np.ndarray
    """int64: never before `time`; `NEVER` without a click."""
    shown: np.ndarray
    """bool: false for a click that has no impression. Such a row is history, and never a training example."""
    source_row: np.ndarray
    """Integers that put the rows back in the order of the input."""
    impression: Labels | None = None
    """The column `impression_id`."""
    optional: Mapping[str, Column] = field(default_factory=dict)
    """Those of the schema's optional columns that the log has."""
    groups: Mapping[str, Labels] = field(default_factory=dict)
    """The columns named by `--group`, and `similar`. A label may list several values: see `members`."""
    features: Mapping[str, np.ndarray | Labels] = field(default_factory=dict)
    """The columns named by `--feature`: float32 or labels."""
    by: Mapping[str, Labels] = field(default_factory=dict)
    """The columns that split the log into segments, besides `surface`."""
    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)
    """float32: numbers or flags that follow an impression, such as revenue or a hide; 0 where none did."""
    outcome_times: Mapping[str, np.ndarray] = field(default_factory=dict)
    """int64: when each outcome first happened, or `NEVER`. Only a log with separate events has these."""
    item_table: pl.DataFrame | None = None
    """The side table, already joined to the rows: a unique text `item_id`, and attributes under our names."""
    user_table: pl.DataFrame | None = None
    identities: pl.DataFrame | None = None
    """The links that were applied to `user`: `anonymous_id` and `user_id`, as text."""
    embeddings: Embeddings | None = None
    """The items' vectors, and the near-duplicates that give `groups["similar"]`."""
    reading: ReadReport = field(default_factory=ReadReport)
    index: Any = None
    """If it was read from a pandas table: the index label for each value of `source_row`."""
    viewed: np.ndarray | None = None
    """Only in raw events for a store: false for a row that was not on screen. Other logs leave those out."""

    position = OptionalColumn[np.ndarray]()
    category = OptionalColumn[Labels]()
    base_score = OptionalColumn[np.ndarray]()
    dwell = OptionalColumn[np.ndarray]()
    gender = OptionalColumn[Labels]()
    age = OptionalColumn[np.ndarray]()
    published = OptionalColumn[np.ndarray]()
    arm = OptionalColumn[Labels]()

    def __len__(self) -> int:
        return len(self.time)

    def __repr__(self) -> str:
        return f"<Log: {len(self):,} events, {self.layout} layout, {len(self.user_offsets) - 1:,} users>"

    @property
    def has_non_clicks(self) -> bool:
        """Whether the log records what was shown and ignored."""
        return self.layout in ("rows", "events")

    @property
    def columns(self) -> frozenset[str]:
        """The optional columns that the log has."""
        embedding = () if self.embeddings is None else ("embedding",)
        return frozenset((*self.optional, *self.groups, *self.features, *self.by, *self.outcomes, *embedding))

    @property
    def side_tables(self) -> dict[str, Any]:
        """The `SIDE_TABLES` by name, to hand on with `dataclasses.replace`."""
        return {name: getattr(self, name) for name in SIDE_TABLES}

    @property
    def segments(self) -> Mapping[str, Labels]:
        """The columns that say where an impression was made: `surface`, if there is one, and each of `by`."""
        surface = self.optional.get("surface")
        return {"surface": surface, **self.by} if isinstance(surface, Labels) else self.by

    @cached_property
    def clicked(self) -> np.ndarray:
        return self.click_time != NEVER

    def outcome_time(self, name: str) -> np.ndarray:
        """When each row's outcome happened, or `NEVER`. Without a time of its own, it follows any click."""
        if name in self.outcome_times:
            return self.outcome_times[name]
        return np.where(self.outcomes[name] == 0, NEVER, np.where(self.clicked, self.click_time, self.time))

    @cached_property
    def user_offsets(self) -> np.ndarray:
        """int64: each user's rows are `[offsets[i], offsets[i + 1])`. Only users with rows count."""
        return run_offsets(self.user.codes)

    def slate_offsets(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """int64: where each slate starts among `rows` (a mask or ascending indices), then their number."""
        impression = [] if self.impression is None else [self.impression.codes[rows]]
        return run_offsets(self.user.codes[rows], self.time[rows], *impression)

    def take(self, rows: np.ndarray | slice) -> "Log":
        """The log of some rows: a mask, ascending indices or a slice. Codes keep their meaning."""
        changes: dict[str, Any] = {}
        for name in (column.name for column in fields(self)):
            value = getattr(self, name)
            if isinstance(value, np.ndarray | Labels):
                changes[name] = value[rows]
            elif isinstance(value, Mapping):
                changes[name] = {key: column[rows] for key, column in value.items()}
        return replace(self, **changes)


def run_offsets(*columns: np.ndarray) -> np.ndarray:
    """int64: where each run of rows that are equal in every column starts, then the number of rows."""
    starts = np.zeros(len(columns[0]) + 1, bool)
    starts[0] = starts[-1] = True
    for column in columns:
        starts[1:-1] |= column[1:] != column[:-1]
    return np.flatnonzero(starts)
