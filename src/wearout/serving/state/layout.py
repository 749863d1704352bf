"""What stands under which key of a store, and the header that describes the whole."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec.structs import replace

from wearout.data.log import DAY, HOUR, NEVER
from wearout.errors import InputError

FORMAT_VERSION = 1

HEADER = b"header"
# Followed by a user's id: the newest events; the older ones' records and texts; the attributes given.
RECENT, SEALED, TEXTS, USER = b"r:", b"s:", b"t:", b"u:"
# Between a user's id and an hour, it names an archive of that user's events. UTF-8 never holds it.
ARCHIVE = b"\xff"
# Followed by an item's key: its counts; the attributes given.
CELLS, ITEM = b"c:", b"i:"

GRACE = DAY
"""Events are kept this much longer than any model looks back, so that a request may lag the newest event."""
MIN_TIME = -(1 << 58)
"""Earlier than any event."""
MAX_GROUPS = 12
"""What a cell's kind has room for."""

Role = Literal["group", "label", "number"]
"""What a column beyond the standard ones is: a group, or a feature of either kind."""
Further = tuple[tuple[str, Role], ...]


@dataclass(frozen=True)
class Needs:
    """What one user of a store wants it to keep."""

    retention: int | None = 0
    """In microseconds; None for ever."""
    further: Mapping[str, Role] = field(default_factory=dict)

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(_longer(self.retention, other.retention), {**self.further, **other.further})


class Header(msgspec.Struct, frozen=True):
    """Every request reads it, and it changes about once an hour."""

    version: int = FORMAT_VERSION
    identity: str = ""
    """Tells a store from one that was emptied and filled again."""
    retention: int | None = 0
    """The longest that anyone has asked for."""
    oldest: int = NEVER
    """The hour of the oldest event ever sent; `newest` likewise."""
    newest: int = MIN_TIME
    horizon: int = MIN_TIME
    """Events before it have expired. It never moves back, or an expired event could count twice."""
    swept: int = MIN_TIME
    """The horizon when expired events were last removed."""
    further: Further = ()
    """Only ever added to: records and texts hold these columns by place."""
    recorded: frozenset[str] = frozenset()
    """The optional columns that events have had."""
    of_items: frozenset[str] = frozenset()
    """The attributes that have been given for items; `of_users` likewise."""
    of_users: frozenset[str] = frozenset()
    clicks_only: bool = True
    """Whether every event so far was a click that stands for its own showing."""

    @property
    def groups(self) -> list[str]:
        return [name for name, role in self.further if role == "group"]

    @property
    def oldest_kept(self) -> int:
        return max(self.oldest, self.horizon)

    @property
    def sweep_due(self) -> bool:
        return self.oldest < self.horizon and self.horizon - self.swept >= DAY

    def meeting(self, needs: Needs) -> "Header":
        """This header, widened so that it serves `needs` and all that it served before."""
        further = dict(self.further)
        for name, role in needs.further.items():
            if further.setdefault(name, role) != role:
                raise InputError(
                    f"The store holds '{name}' as a {further[name]}, and it is now wanted as a {role}. "
                    "Rename the column, or use another store."
                )
        if list(further.values()).count("group") > MAX_GROUPS:
            raise InputError(f"A store holds at most {MAX_GROUPS} groups. Use fewer, or another store.")
        return replace(
            self,
            identity=self.identity or secrets.token_hex(8),
            retention=_longer(self.retention, needs.retention),
            further=tuple(further.items()),
        )

    def after(self, times: np.ndarray) -> "Header":
        """This header once events at these times have come. Expiry follows them, not the clock."""
        oldest = min(self.oldest, int(times.min()) // HOUR * HOUR)
        newest = max(self.newest, int(times.max()) // HOUR * HOUR)
        horizon = MIN_TIME if self.retention is None else (newest - self.retention - GRACE) // HOUR * HOUR
        return replace(self, oldest=oldest, newest=newest, horizon=max(self.horizon, horizon))


@lru_cache(8)
def decode_header(value: bytes | None) -> Header:
    if value is None:
        return Header()
    version = msgspec.json.decode(value)["version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"The store has format version {version}, and this wearout reads up to {FORMAT_VERSION}. "
            "Upgrade wearout."
        )
    return msgspec.json.decode(value, type=Header)


def decode_attributes(values: Iterable[bytes | None]) -> list[dict[str, Any]]:
    """What was given for each of some items or users."""
    return msgspec.json.decode(b"[%s]" % b",".join([value or b"{}" for value in values]))


def user_keys(prefix: bytes, users: Iterable[str]) -> list[bytes]:
    return [prefix + user.encode() for user in users]


def item_keys(prefix: bytes, items: np.ndarray) -> list[bytes]:
    return [prefix + item.to_bytes(8, "little", signed=True) for item in items.tolist()]


def _longer(one: int | None, other: int | None) -> int | None:
    return None if one is None or other is None else max(one, other)
