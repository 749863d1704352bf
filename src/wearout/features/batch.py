"""`Batch`, a ranker's input: candidates and their users' past, as plain arrays with keys for labels."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol, Self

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

    def __get__(self, rows: "BatchRows | None", owner: type) -> np.ndarray:
        return np.empty(0) if rows is None else rows.column(self._name)


@dataclass(frozen=True, eq=False)
class ValueLists:
    """A column in which each row has a list of values, such as an item's tags."""

    codes: np.ndarray
    """Each row's list, or -1 if it has none."""
    offsets: np.ndarray
    """List `c` is `keys[offsets[c] : offsets[c + 1]]`."""
    keys: np.ndarray

    def __getitem__(self, rows: np.ndarray | slice) -> "ValueLists":
        return ValueLists(self.codes[rows], self.offsets, self.keys)

    def expanded(self) -> tuple[np.ndarray, np.ndarray]:
        """Offsets by row, and the keys of all rows' values."""
        starts, offsets = self.offsets.take(self.codes), np.zeros(len(self.codes) + 1, np.int64)
        sizes = np.maximum(self.offsets.take(self.codes + 1) - starts, 0)  # The code -1 gives 0.
        sizes.cumsum(out=offsets[1:])
        return offsets, self.keys.take((starts - offsets[:-1]).repeat(sizes) + np.arange(offsets[-1]))


class BatchRows:
    """What `Past` and `Candidates` share. A missing value is `NO_KEY`, NaN or `NEVER`."""

    time: np.ndarray
    item: np.ndarray
    optional: Mapping[str, np.ndarray]
    groups: Mapping[str, np.ndarray]
    by: Mapping[str, np.ndarray]
    lists: Mapping[str, ValueLists]

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        def taken(value: Any) -> Any:
            return (
                value[rows] if isinstance(value, np.ndarray) else {name: value[name][rows] for name in value}
            )

        return type(self)(**{name: taken(value) for name, value in vars(self).items()})

    def column(self, name: str) -> np.ndarray:
        """An optional column of the schema. If it is unknown, every value is missing."""
        return self.optional[name] if name in self.optional else _all_missing(name, len(self.time))

    def labels(self, name: str) -> np.ndarray:
        """Each row's key for `item`, a group, a segment or another label. Of several, it is the first."""
        for columns in (self.groups, self.by, self.optional):
            if name in columns:
                return columns[name]
        return self.item if name == "item" else _all_missing("category", len(self.time))

    def members(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Like `labels`, with every value: row `r` has the distinct `keys[offsets[r] : offsets[r + 1]]`."""
        if name in self.lists:
            return self.lists[name].expanded()
        keys = self.labels(name)
        known = keys != NO_KEY
        return np.append(0, np.cumsum(known)), keys[known]


@dataclass(frozen=True, eq=False)
class Past(BatchRows):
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
    """The key of each row's first value. `members` gives them all."""
    by: Mapping[str, np.ndarray] = field(default_factory=dict)
    outcomes: Mapping[str, np.ndarray] = field(default_factory=dict)
    """float32: 0 where the outcome did not happen."""
    outcome_times: Mapping[str, np.ndarray] = field(default_factory=dict)
    """When each of `outcomes` happened, or `NEVER`. It is not known before then."""
    lists: Mapping[str, ValueLists] = field(default_factory=dict)
    """All values of those `groups` and `by` columns in which some row lists several."""

    category = SchemaColumn()
    position = SchemaColumn()

    @classmethod
    def of(cls, log: Log) -> "Past":
        return cls(
            log.time,
            log.click_time,
            log.shown,
            log.item.keys(),
            _arrays(log.optional, HISTORY_COLUMNS),
            outcomes=log.outcomes,
            outcome_times={name: log.outcome_time(name) for name in log.outcomes},
            **_groups_and_segments(log),
        )


@dataclass(frozen=True, eq=False)
class Candidates(BatchRows):
    """Rows to score, each user's together and in time order."""

    time: np.ndarray
    item: np.ndarray
    optional: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Those of the schema's `RANKER_INPUTS` that are known."""
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The key of each row's first value. `members` gives them all."""
    features: Mapping[str, np.ndarray] = field(default_factory=dict)
    """float32 for numbers, int64 keys for labels."""
    by: Mapping[str, np.ndarray] = field(default_factory=dict)
    lists: Mapping[str, ValueLists] = field(default_factory=dict)
    """All values of those `groups` and `by` columns in which some row lists several."""

    category = SchemaColumn()
    position = SchemaColumn()
    """The slot in which the row was shown: known in a log, but not when ranking live."""
    base_score = SchemaColumn()
    gender = SchemaColumn()
    age = SchemaColumn()
    published = SchemaColumn()

    @classmethod
    def of(cls, log: Log) -> "Candidates":
        optional, features = _arrays(log.optional, RANKER_INPUTS), _arrays(log.features)
        return cls(log.time, log.item.keys(), optional, features=features, **_groups_and_segments(log))

    def without(self, *names: str) -> "Candidates":
        """The same candidates, with the named optional columns unknown."""
        return replace(self, optional={name: own for name, own in self.optional.items() if name not in names})

    def __len__(self) -> int:
        return len(self.time)


class ItemVectors(Protocol):
    """The items' embeddings, as a log or a store holds them."""

    @property
    def vectors(self) -> np.ndarray:
        """float32 [items, width], of unit length."""

    def rows_of(self, item_keys: np.ndarray) -> np.ndarray:
        """Each item's row in `vectors`, or -1 if it has no embedding."""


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
    embeddings: ItemVectors | None = None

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
        cls,
        past: Past,
        candidates: Candidates,
        items: ItemRateSource,
        user: int = NO_KEY,
        embeddings: ItemVectors | None = None,
    ) -> "Batch":
        """One user's candidates, as in a live request."""
        bounds = np.array([0, len(candidates), 0, len(past.time), user])
        return cls(candidates, bounds[:2], past, bounds[2:3], bounds[3:4], items, bounds[4:], embeddings)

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
            users = self.users[first:stop]
            yield (
                span,
                Batch(self.candidates[span], offsets, self.past, *bounds, self.items, users, self.embeddings),
            )


class Everyone(ItemRateSource, Protocol):
    """The item rates of all users of a log, for the rows of a `UserSample` of it."""

    def among(self, rows: Callable[[Log], np.ndarray]) -> "Everyone":
        """The rates over fewer rows. `rows` gives their mask for any bucket of whole users."""


@dataclass(frozen=True, eq=False)
class Spilled:
    """A whole log on this machine, in memory or on disk."""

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
        embeddings = candidates.embeddings or self.log.embeddings
        return Batch(
            Candidates.of(candidates), offsets, self.past, start, stop, self.items, users, embeddings
        )


def _arrays(columns: Mapping[str, Column], names: Container[str] | None = None) -> dict[str, np.ndarray]:
    """The named columns (by default, all) as plain arrays, with keys in place of labels."""
    return {
        name: column.keys() if isinstance(column, Labels) else column
        for name, column in columns.items()
        if names is None or name in names
    }


def _groups_and_segments(log: Log) -> dict[str, Any]:
    """The fields `groups`, `by` and `lists` of a `Past` or `Candidates`."""
    groups, lists = {}, {}
    for name, labels in log.groups.items():
        groups[name] = labels.first().keys()
        if labels.vocabulary.split is not None:
            offsets, values = labels.vocabulary.split
            lists[name] = ValueLists(labels.codes, offsets, values.keys())
    for name, labels in log.by.items():
        if name not in groups and (listed := labels.vocabulary.segment_lists):
            lists[name] = ValueLists(labels.codes, *listed)
    return {"groups": groups, "by": _arrays(log.by), "lists": lists}


@lru_cache(1024)
def _all_missing(name: str, rows: int) -> np.ndarray:
    missing = {"number": np.array(np.nan, np.float32), "time": np.array(NEVER)}
    return np.broadcast_to(missing.get(SCHEMA[name].kind, np.array(NO_KEY)), rows)
