"""`Batch`, a ranker's input: candidates and their users' past, as plain arrays with keys for labels."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Protocol

import numpy as np

from wearout.data.labels import NO_KEY, Labels
from wearout.data.log import NEVER, Column, Log
from wearout.data.schema import HISTORY_COLUMNS, RANKER_INPUTS, SCHEMA
from wearout.features.items import ItemRates, ItemRateSource, LogItemRates
from wearout.runtime.threads import group_spans, in_threads

ROWS_IN_CACHE = 16_384


class SchemaColumn:
    """A shorthand: `candidates.age` is `candidates.column("age")`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, rows: "Past | Candidates | None", owner: type) -> np.ndarray:
        return np.empty(0) if rows is None else rows.column(self._name)


@dataclass(frozen=True, eq=False)
class Past:
    """Users' events, each user's together and in the order of a `Log`. Arrays may be strided or read-only.

    It may hold events from after a candidate's time. Code that reads it must skip those.
    """

    time: np.ndarray
    click_time: np.ndarray
    shown: np.ndarray
    item: np.ndarray
    optional: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Those of the schema's `HISTORY_COLUMNS` that are known."""
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)

    category = SchemaColumn()
    position = SchemaColumn()

    @classmethod
    def of(cls, log: Log) -> "Past":
        optional = _arrays(log.optional, HISTORY_COLUMNS)
        return cls(log.time, log.click_time, log.shown, log.item.keys(), optional, _arrays(log.groups))

    def column(self, name: str) -> np.ndarray:
        """An optional column of the schema. If it is unknown, every value is missing."""
        return self.optional[name] if name in self.optional else _all_missing(name, len(self.time))


@dataclass(frozen=True, eq=False)
class Candidates:
    """Rows to score, each user's together and in time order. A missing value is `NO_KEY`, NaN or `NEVER`."""

    time: np.ndarray
    item: np.ndarray
    optional: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Those of the schema's `RANKER_INPUTS` that are known."""
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    features: Mapping[str, np.ndarray] = field(default_factory=dict)
    """float32 for numbers, int64 keys for labels."""

    category = SchemaColumn()
    position = SchemaColumn()
    """The slot in which the row was shown: known in a log, but not when ranking live."""
    base_score = SchemaColumn()
    gender = SchemaColumn()
    age = SchemaColumn()
    published = SchemaColumn()

    @classmethod
    def of(cls, log: Log) -> "Candidates":
        optional = _arrays(log.optional, RANKER_INPUTS)
        return cls(log.time, log.item.keys(), optional, _arrays(log.groups), _arrays(log.features))

    def column(self, name: str) -> np.ndarray:
        """An optional column of the schema. If it is unknown, every value is missing."""
        return self.optional[name] if name in self.optional else _all_missing(name, len(self.time))

    def without(self, *names: str) -> "Candidates":
        """The same candidates, with the named optional columns unknown."""
        return replace(self, optional={name: own for name, own in self.optional.items() if name not in names})

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, rows: np.ndarray | slice) -> "Candidates":
        mappings = (
            {name: column[rows] for name, column in columns.items()}
            for columns in (self.optional, self.groups, self.features)
        )
        return Candidates(self.time[rows], self.item[rows], *mappings)


@dataclass(frozen=True, eq=False)
class Batch:
    """The candidates of one or more users, with those users' past.

    User `u` has the candidates `[offsets[u], offsets[u + 1])` and the events `[past_start[u], past_stop[u])`.
    """

    candidates: Candidates
    offsets: np.ndarray
    past: Past
    past_start: np.ndarray
    past_stop: np.ndarray
    items: ItemRateSource
    """What all users together have done with each item."""
    users: np.ndarray
    """Each user's key."""

    @classmethod
    def of(cls, log: Log, rows: np.ndarray | None = None) -> "Batch":
        """The log's own rows as candidates (all, or a mask or ascending indices), with the log as past."""
        return LogHistory(log).own(rows)

    @classmethod
    def between(cls, history: Log, candidates: Log) -> "Batch":
        """The rows of one log as candidates, with another as their past."""
        return LogHistory(history).batch(candidates)

    @classmethod
    def for_user(
        cls, past: Past, candidates: Candidates, items: ItemRateSource, user: int = NO_KEY
    ) -> "Batch":
        """One user's candidates, as in a live request."""
        bounds = np.array([0, len(candidates), 0, len(past.time), user])
        return cls(candidates, bounds[:2], past, bounds[2:3], bounds[3:4], items, bounds[4:])

    def __len__(self) -> int:
        return len(self.candidates)

    def item_rates(self, retention: int, spans: tuple[int, ...] = ()) -> ItemRates:
        """The rates of each candidate's item, at its time."""
        return self.items.rates(self.candidates.item, self.candidates.time, retention, spans)

    def in_parts(self, work: Callable[[slice, "Batch"], object]) -> None:
        """Call `work` with each of some `parts` that are small enough to stay in cache, on all cores."""
        in_threads(lambda part: work(*part), self.parts(ROWS_IN_CACHE))

    def parts(self, rows: int) -> Iterator[tuple[slice, "Batch"]]:
        """Batches of whole users, of about `rows` candidates, each with its place among the candidates."""
        if len(self) <= rows:
            yield slice(0, len(self)), self
            return
        for first, stop in group_spans(self.offsets, rows):
            span = slice(int(self.offsets[first]), int(self.offsets[stop]))
            offsets = self.offsets[first : stop + 1] - span.start
            bounds = self.past_start[first:stop], self.past_stop[first:stop]
            yield (
                span,
                Batch(self.candidates[span], offsets, self.past, *bounds, self.items, self.users[first:stop]),
            )


class Everyone(ItemRateSource, Protocol):
    """The item rates of all users of a log, for the rows of a `UserSample` of it."""

    def among(self, rows: Callable[[Log], np.ndarray]) -> "Everyone":
        """The rates over fewer rows. `rows` gives their mask for any bucket of whole users."""


@dataclass(frozen=True, eq=False)
class Spilled:
    """A log on this machine's disk."""

    buckets: Iterable[Log]
    """Whole users, in the order of a `Log`. It can be gone through many times."""
    folder: Path
    """Where more files of that size may be kept."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UserSample(Log):
    """Some whole users of a log that is too large to train on."""

    everyone: Everyone | None
    """Item rates over all users. None with sampled negatives, which use the sample's own rates."""
    note: str
    """The sentence in which a report says that this is a sample."""
    whole: Spilled | None = None
    """All users, for a ranker that can stream them."""

    def take(self, rows: np.ndarray | slice) -> Log:
        """The result has no `whole`, through which a ranker could read the rows that were left out."""
        return Log.take(replace(self, whole=None), rows)


class LogHistory:
    """A log as the past of any number of batches, prepared once."""

    def __init__(self, log: Log, items: ItemRateSource | None = None):
        """`items` replaces the log's own item rates, for a log that holds only some of the users."""
        items = items or (log.everyone if isinstance(log, UserSample) else None)
        self.log, self.past, self.items = log, Past.of(log), items or LogItemRates(log)

    def own(self, rows: np.ndarray | None = None) -> Batch:
        """The log's own rows as candidates: all, or a mask or ascending indices."""
        if rows is None or (rows.dtype == bool and rows.all()):
            return self.batch(self.log)
        return self.batch(self.log.take(rows))

    def batch(self, candidates: Log) -> Batch:
        offsets = candidates.user_offsets
        users = candidates.user[offsets[:-1]].keys()
        codes = self.log.user.vocabulary.codes_of(users)
        start, stop = (np.searchsorted(self.log.user.codes, codes, side) for side in ("left", "right"))
        return Batch(Candidates.of(candidates), offsets, self.past, start, stop, self.items, users)


def _arrays(columns: Mapping[str, Column], names: Container[str] | None = None) -> dict[str, np.ndarray]:
    """The named columns (by default, all) as plain arrays, with keys in place of labels."""
    return {
        name: column.keys() if isinstance(column, Labels) else column
        for name, column in columns.items()
        if names is None or name in names
    }


@lru_cache(1024)
def _all_missing(name: str, rows: int) -> np.ndarray:
    missing = {"number": np.array(np.nan, np.float32), "time": np.array(NEVER)}
    return np.broadcast_to(missing.get(SCHEMA[name].kind, np.array(NO_KEY)), rows)
