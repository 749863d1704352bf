"""Events as a store holds them: rows of int64 words, in which each label stands as its key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import NEVER
from wearout.data.merge import Events
from wearout.data.schema import LABEL_KINDS, ExtraColumns, Kind

TIME, CLICK_TIME, OWN_CLICK_TIME, ITEM, IMPRESSION, _POSITION_AND_FLAGS, FIXED_WORDS = range(7)
"""The words that every row starts with. One word follows for each of `Header.record_columns`.

`OWN_CLICK_TIME` is what the event itself said. `CLICK_TIME` also reflects its copies and its click events.
"""
FIXED_COLUMNS: dict[str, Kind] = {"item_id": "id", "impression_id": "label", "position": "number"}
"""The columns of `Incoming.columns` that are held in the fixed words."""
ORIGIN = "@origin"
"""A column of labels: the id under which an event was sent, if that is not its person's."""
OUTCOME_TIME = "@time of "
"""Followed by an outcome's name, the column that says when it happened."""


class Records:
    """A table of stored events. Its properties and columns are views of `words`."""

    def __init__(self, words: np.ndarray, columns: ExtraColumns):
        self.words, self.columns = words, columns

    @classmethod
    def blank(cls, count: int, columns: ExtraColumns) -> "Records":
        """Rows in which every optional value is missing."""
        return cls(_blank_row(columns).repeat(count, axis=0), columns)

    @classmethod
    def decode(cls, data: bytes, width: int, columns: ExtraColumns) -> "Records":
        """Decode rows of `width` words. They may have been written when the store had other columns."""
        words = np.frombuffer(data, "<i8").reshape(-1, width)
        if width == FIXED_WORDS + len(columns):
            return cls(words, columns)
        records, shared = cls.blank(len(words), columns), min(width, FIXED_WORDS + len(columns))
        records.words[:, :shared] = words[:, :shared]
        return records

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, word: int) -> np.ndarray:
        return self.words[:, word]

    def take(self, rows: np.ndarray) -> "Records":
        """A copy of the rows that a mask or indices select."""
        rows = np.flatnonzero(rows) if rows.dtype == bool else rows
        return Records(self.words.take(rows, axis=0), self.columns)

    def followed_by(self, other: "Records") -> "Records":
        return Records(np.concatenate((self.words, other.words)), self.columns)

    def column(self, name: str) -> np.ndarray | None:
        """A column as rankers read it (keys, float32 or microseconds); None if the rows do not have it."""
        if name not in (places := _places(self.columns)):
            return None
        word, is_number = places[name]
        return self.words.view(np.float32)[:, 2 * word] if is_number else self.words[:, word]

    def fill(self, name: str, values: np.ndarray) -> None:
        """Set a column that the rows have."""
        column = self.column(name)
        assert column is not None
        column[:] = values

    def kinds(self) -> dict[str, Kind]:
        """The kind of each column that `column` has."""
        return FIXED_COLUMNS | dict(self.columns)

    @property
    def position(self) -> np.ndarray:
        return self.words.view(np.float32)[:, 2 * _POSITION_AND_FLAGS]

    @property
    def shown(self) -> np.ndarray:
        """False for a click that is an event of its own."""
        return self._flag(0)

    @property
    def merged(self) -> np.ndarray:
        """True for a row that counts for nothing by itself, and is kept because a late event may change that.

        It is a click or a near copy that has been merged into an impression, an outcome's own event, or an
        impression that nothing shows to have been on screen.
        """
        return self._flag(1)

    @property
    def history(self) -> np.ndarray:
        """True for a click that came with a data set as a user's history."""
        return self._flag(2)

    @property
    def unviewed(self) -> np.ndarray:
        """True for an impression that was reported as served, but not on screen."""
        return self._flag(3)

    @property
    def outcomes(self) -> list[str]:
        """The outcomes that the rows have."""
        return [name.removeprefix(OUTCOME_TIME) for name, _ in self.columns if name.startswith(OUTCOME_TIME)]

    def outcome(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """One of `outcomes` after merging, and its time. `column` gives what each event itself said."""
        places = _places(self.columns)
        return self.words.view(np.float32)[:, 2 * places[name][0] + 1], self[places[OUTCOME_TIME + name][0]]

    def _flag(self, number: int) -> np.ndarray:
        return self.words.view(bool)[:, 8 * _POSITION_AND_FLAGS + 4 + number]

    def alive(self, horizon: int) -> np.ndarray:
        return is_alive(self[TIME], self[CLICK_TIME], horizon)

    def as_events(self, owner: np.ndarray | None = None) -> Events:
        """The rows as `data.merge` takes them. `owner` numbers their users, if there are several."""
        return Events(
            time=self[TIME],
            item=self[ITEM],
            click_time=self[OWN_CLICK_TIME],
            shown=self.shown,
            impression=self[IMPRESSION],
            position=self.position,
            user=owner,
            history=self.history,
            viewed=~self.unviewed if np.count_nonzero(self.unviewed) else None,
            itemless=self[ITEM] == NO_KEY,
        )


def is_alive(time: np.ndarray, click_time: np.ndarray, horizon: int) -> np.ndarray:
    """Which events have not expired. An impression stays as long as its click counts."""
    return (time >= horizon) | ((click_time != NEVER) & (click_time >= horizon))


@lru_cache(16)
def _places(columns: ExtraColumns) -> dict[str, tuple[int, bool]]:
    """Each column's word, and whether that holds a float32 in its first half."""
    places = {"item_id": (ITEM, False), "impression_id": (IMPRESSION, False)}
    places["position"] = (_POSITION_AND_FLAGS, True)
    for word, (name, kind) in enumerate(columns, FIXED_WORDS):
        places[name] = (word, kind in ("number", "outcome", "flag"))
    return places


@lru_cache(16)
def _blank_row(columns: ExtraColumns) -> np.ndarray:
    row = Records(np.zeros((1, FIXED_WORDS + len(columns)), np.int64), columns)
    for name, kind in row.kinds().items():
        row.fill(name, as_array([None], kind))
    return row.words


def as_array(values: Sequence[Any], kind: Kind) -> np.ndarray:
    """Parsed values as rankers read them: keys, float32 or microseconds."""
    if kind in LABEL_KINDS:
        return keys_of(values)
    if kind == "time":
        return np.array([NEVER if time is None else time for time in values], np.int64)
    return np.array(values, np.float32)


def lacking(column: np.ndarray, kind: Kind) -> np.ndarray:
    """Which values of an `as_array` column are missing."""
    return np.isnan(column) if column.dtype.kind == "f" else column == (NEVER if kind == "time" else NO_KEY)


@dataclass(frozen=True, eq=False)
class Incoming:
    """Validated events on their way into a store."""

    user: Sequence[str]
    time: np.ndarray
    click_time: np.ndarray
    shown: np.ndarray
    columns: Mapping[str, Any]
    """`item_id` and the optional columns, as sequences of text, floats or microseconds; None if missing."""
    clicks_only: bool = False
    """Whether they come from a feed that logs nothing but clicks."""
    history: bool = False
    """Whether the clicks without an impression came with a data set, and so belong to no impression."""
    viewed: np.ndarray | None = None
    """False for an impression that was not on screen. None if all were."""
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    """The `as_array` form of those `columns` for which a log has it already."""

    def __len__(self) -> int:
        return len(self.time)

    @classmethod
    def joined(cls, parts: Sequence["Incoming"]) -> "Incoming":
        """Several batches that came as requests, as one."""
        if len(parts) == 1:
            return parts[0]
        names = dict.fromkeys(chain.from_iterable(part.columns for part in parts))
        viewed = [np.ones(len(part), bool) if part.viewed is None else part.viewed for part in parts]
        return cls(
            user=list(chain.from_iterable(part.user for part in parts)),
            time=np.concatenate([part.time for part in parts]),
            click_time=np.concatenate([part.click_time for part in parts]),
            shown=np.concatenate([part.shown for part in parts]),
            columns={
                name: list(
                    chain.from_iterable(part.columns.get(name) or [None] * len(part) for part in parts)
                )
                for name in names
            },
            clicks_only=all(part.clicks_only for part in parts),
            viewed=np.concatenate(viewed) if any(part.viewed is not None for part in parts) else None,
        )

    def take(self, rows: np.ndarray | slice) -> "Incoming":
        """The events that a mask or a slice selects."""
        places = [] if isinstance(rows, slice) else np.flatnonzero(rows).tolist()

        def selected(values: Any) -> Any:
            if isinstance(rows, slice) or isinstance(values, np.ndarray):
                return values[rows]
            return [values[place] for place in places]

        return replace(
            self,
            user=selected(self.user),
            time=self.time[rows],
            click_time=self.click_time[rows],
            shown=self.shown[rows],
            columns={name: selected(values) for name, values in self.columns.items()},
            viewed=None if self.viewed is None else self.viewed[rows],
            arrays={name: values[rows] for name, values in self.arrays.items()},
        )

    def as_records(self, columns: ExtraColumns) -> Records:
        records = Records.blank(len(self), columns)
        records[TIME][:] = self.time
        records[CLICK_TIME][:] = records[OWN_CLICK_TIME][:] = np.maximum(self.click_time, self.time)
        records.shown[:] = self.shown
        if self.history:
            records.history[:] = ~self.shown
        if self.viewed is not None:
            records.merged[:] = records.unviewed[:] = self.shown & ~self.viewed & (self.click_time == NEVER)
        for name, kind in records.kinds().items():
            if name in self.arrays:
                records.fill(name, self.arrays[name])
            elif name in self.columns:
                records.fill(name, as_array(self.columns[name], kind))
        return records

    def labels(self, columns: ExtraColumns) -> np.ndarray:
        """The texts that `as_records` replaces by keys: an object array with one row for each event."""
        kinds = FIXED_COLUMNS | dict(columns)
        return np.array([own for name, own in self.columns.items() if kinds[name] in LABEL_KINDS], object).T
