"""Stored events: a fixed-width record that ranking reads, and a line of text for `export`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from wearout.data.labels import keys_of
from wearout.data.log import NEVER
from wearout.serving.state.layout import Further, Header

TIME, CLICK_TIME, OWN_CLICK_TIME, ITEM, IMPRESSION, _PACKED, CATEGORY, FIRST_GROUP = range(8)
"""A record's int64 words. `CLICK_TIME` follows from merging; `OWN_CLICK_TIME` is what the event said."""

_TEXT_COLUMNS = (
    *("item_id", "impression_id", "category", "base_score", "dwell"),
    *("gender", "age", "published", "arm"),
)
VARIANTS = b"\t"
"""Parts the texts of an event's copies where they disagree. JSON holds no raw tab or line break."""


class Records:
    """Events as rows of int64 words. The properties are views."""

    def __init__(self, words: np.ndarray):
        self.words = words

    @classmethod
    def decode(cls, data: bytes, groups: int) -> "Records":
        return cls(np.frombuffer(data, "<i8").reshape(-1, FIRST_GROUP + groups))

    @classmethod
    def decode_each(cls, values: Sequence[bytes], groups: int) -> tuple["Records", np.ndarray]:
        """The records in several values, and how many each holds."""
        sizes = np.fromiter(map(len, values), np.int64, len(values)) // (8 * (FIRST_GROUP + groups))
        return cls.decode(b"".join(values), groups), sizes

    def __len__(self) -> int:
        return len(self.words)

    def __getitem__(self, word: int) -> np.ndarray:
        return self.words[:, word]

    def take(self, rows: np.ndarray) -> "Records":
        return Records(self.words.take(rows, axis=0))

    def for_groups(self, groups: int) -> "Records":
        """With a word for each of that many groups. A store takes on groups after events were written."""
        lacking = FIRST_GROUP + groups - self.words.shape[1]
        if not lacking:
            return self
        return Records(np.pad(self.words[:, : FIRST_GROUP + groups], ((0, 0), (0, max(lacking, 0)))))

    @property
    def position(self) -> np.ndarray:
        return self.words.view(np.float32)[:, 2 * _PACKED]

    @property
    def shown(self) -> np.ndarray:
        return self.words.view(bool)[:, 8 * _PACKED + 4]

    @property
    def joined(self) -> np.ndarray:
        """Click events that belong to a showing. They are kept because a late showing may claim them."""
        return self.words.view(bool)[:, 8 * _PACKED + 5]

    @property
    def history(self) -> np.ndarray:
        return self.words.view(bool)[:, 8 * _PACKED + 6]

    def alive(self, horizon: int) -> np.ndarray:
        """A showing stays as long as its click counts."""
        return np.where(self[CLICK_TIME] == NEVER, self[TIME], self[CLICK_TIME]) >= horizon


@dataclass(frozen=True, eq=False)
class Rows:
    """The events of several users."""

    owner: np.ndarray
    """Each event's place in a list of users."""
    records: Records
    texts: np.ndarray
    """bytes objects."""

    def __len__(self) -> int:
        return len(self.owner)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return cls(
            np.concatenate([part.owner for part in parts]),
            Records(np.concatenate([part.records.words for part in parts])),
            np.concatenate([part.texts for part in parts]),
        )

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(self.owner[rows], self.records.take(rows), self.texts[rows])


@dataclass(frozen=True, eq=False)
class Incoming:
    """Checked events on their way into a store."""

    user: Sequence[str]
    time: np.ndarray
    click_time: np.ndarray
    shown: np.ndarray
    columns: Mapping[str, Sequence[Any]]
    """`item_id` and the optional columns given: text, floats or microseconds; None where missing."""
    clicks_only: bool = False
    """Whether they come from a feed that logs nothing but clicks."""
    history: bool = False
    """Whether the clicks without a showing came with a data set, and so belong to no showing."""

    @classmethod
    def joined(cls, parts: Sequence["Incoming"]) -> "Incoming":
        """Several batches, none of them with history, as one."""
        if len(parts) == 1:
            return parts[0]
        columns = {
            name: list(
                chain.from_iterable(part.columns.get(name) or [None] * len(part.time) for part in parts)
            )
            for name in set().union(*(part.columns for part in parts))
        }
        arrays = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("time", "click_time", "shown")
        )
        time, click_time, shown = arrays
        user = list(chain.from_iterable(part.user for part in parts))
        return cls(user, time, click_time, shown, columns, all(part.clicks_only for part in parts))

    def pack(self, header: Header) -> tuple[list[str], Rows]:
        """The distinct users, and their events as a store with this header holds them."""
        count, columns = len(self.time), self.columns
        places = {user: place for place, user in enumerate(dict.fromkeys(self.user))}
        owner = np.fromiter(map(places.__getitem__, self.user), np.int64, count)

        groups = header.groups
        records = Records(np.zeros((count, FIRST_GROUP + len(groups)), np.int64))
        records[TIME][:] = self.time
        records[CLICK_TIME][:] = records[OWN_CLICK_TIME][:] = np.maximum(self.click_time, self.time)
        records.position[:] = np.array(columns.get("position", np.nan), np.float32)
        records.shown[:] = self.shown
        records.history[:] = self.history & ~self.shown
        labels = [
            (ITEM, "item_id"),
            (IMPRESSION, "impression_id"),
            *enumerate(["category", *groups], CATEGORY),
        ]
        for word, name in labels:
            if name in columns:
                records[word][:] = keys_of(columns[name])

        names = text_columns(header.further)
        while names[-1] not in columns:
            names.pop()
        blank = [None] * count
        lines = _LINES.encode_lines(zip(*(columns.get(name, blank) for name in names), strict=True))
        return list(places), Rows(owner, records, split_texts(lines))


_LINES = msgspec.json.Encoder()


def text_columns(further: Further) -> list[str]:
    """What an event's text holds, as a JSON array. It may stop early."""
    return [*_TEXT_COLUMNS, *(name for name, _ in further)]


def split_texts(lines: bytes) -> np.ndarray:
    texts = lines.split(b"\n")
    return np.fromiter(texts, object, len(texts) - 1)


def join_texts(texts: list[bytes]) -> bytes:
    return b"\n".join([*texts, b""])
