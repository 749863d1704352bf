"""Store format 2: what each key holds, and the header that describes the whole store.

    header                  a `Header`
    user/USER               a user's newest events, attributes, links and tombstone (`UserRecord`)
    events/USER NUMBER      a page of that user's older events
    log/POSITION            one commit's changes to items, until they are folded into the next two
    counts/ITEM             an item's counts over time (`item_counters`)
    minutes/ITEM PERIOD     a page of that item's counts by minute, for a busy period
    item/ITEM               the attributes that a table or a PUT gave for an item
    list/LABEL              the values of a group's label that lists several (`group_lists`)
    embeddings              the number and width of all embeddings (`embeddings.EmbeddingsHeader`)
    embedding/ITEM          an item's embedding
    embedding-batch/NUMBER  the items whose embeddings one commit changed
    experiment/USER         the arms that a user was assigned to (`arms.stored.UserAssignments`)
    shared/NAME             a small value that workers share

USER, ITEM and LABEL are hashes, so no key holds an id. The format grows without a new version: the header
lists the columns of stored events, and a record may gain trailing fields that have defaults.
"""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from xxhash import xxh32_intdigest

from wearout.data.log import DAY, NEVER
from wearout.data.schema import ExtraColumns, Kind
from wearout.errors import InputError
from wearout.serving.state.event_clock import EventClock

FORMAT_VERSION = 2

HEADER = b"header"
USER, EVENTS = b"user/", b"events/"
COUNTS, MINUTES, ITEM = b"counts/", b"minutes/", b"item/"
LISTS, EMBEDDINGS, EMBEDDING, EMBEDDING_BATCH = b"list/", b"embeddings", b"embedding/", b"embedding-batch/"
ASSIGNMENTS, SHARED = b"experiment/", b"shared/"

MIN_TIME = -(1 << 58)
"""Earlier than any event."""


@dataclass(frozen=True)
class Needs:
    """What a model, a policy or a log needs a store to keep. `a | b` meets both."""

    retention: int | None = 0
    """In microseconds; None for ever."""
    extra_columns: Mapping[str, Kind] = field(default_factory=dict)

    def __or__(self, other: "Needs") -> "Needs":
        columns = {**self.extra_columns, **other.extra_columns}
        columns |= {
            name: kind
            for name, kind in self.extra_columns.items()
            if (kind, columns[name]) == ("group", "label")
        }
        return Needs(_longer(self.retention, other.retention), columns)


class Header(msgspec.Struct, frozen=True):
    """The settings and the shape of a store. Every request reads it, and it seldom changes."""

    version: int = FORMAT_VERSION
    identity: str = ""
    """Random, so that a store that was emptied and filled again can be told from the original."""
    retention: int | None = 0
    """How long events are kept, in microseconds; None for ever."""
    clock: EventClock = EventClock()
    oldest: int = NEVER
    """The start of the day of the oldest event that was ever stored or loaded."""
    swept: int = MIN_TIME
    """The events before this time have been removed."""
    log_start: int = 0
    """The log entries up to this position have been folded into the items' counts, and removed."""
    extra_columns: ExtraColumns = ()
    """The groups, features, segments and outcomes that the store accepts beside the columns of the schema."""
    record_columns: ExtraColumns = ()
    """The columns that follow the fixed words of a stored event. The list is only ever appended to."""
    event_columns: frozenset[str] = frozenset()
    """The names of all columns that stored events have had."""
    item_columns: frozenset[str] = frozenset()
    """The names of the attributes that tables and PUTs have given for items."""
    user_columns: frozenset[str] = frozenset()
    clicks_only: bool = True
    """Whether every event so far was a click that stands for its own impression."""
    loaded: dict[str, str] = {}
    """The fingerprints of the start-up files, such as `history`, that were last loaded to the end."""
    migrating: str = ""
    """While a store of an earlier format is being migrated, its original header."""
    list_columns: frozenset[str] = frozenset()
    """The `label_columns` in which some stored label lists several values."""
    has_unviewed: bool = False
    """Whether some stored impression was served without being on screen."""

    @property
    def groups(self) -> list[str]:
        return [name for name, kind in self.extra_columns if kind == "group"]

    @property
    def label_columns(self) -> dict[str, Kind]:
        """The groups, and the extra columns of labels, such as segments."""
        return {name: kind for name, kind in self.extra_columns if kind in ("group", "label")}

    @property
    def outcomes(self) -> list[str]:
        return [name for name, kind in self.extra_columns if kind == "outcome"]

    @property
    def horizon(self) -> int:
        """Events before this time have expired. A day is added, so that requests may lag the traffic."""
        if self.retention is None or self.clock.settled_day is None:
            return MIN_TIME
        return (self.clock.settled_day - 1) * DAY - self.retention

    @property
    def sweep_due(self) -> bool:
        return max(self.oldest, self.swept) < self.horizon

    def meeting(self, needs: Needs) -> "Header":
        """This header, widened so that it meets `needs` as well as all that it met before."""
        columns = dict(self.extra_columns)
        for name, kind in needs.extra_columns.items():
            held = columns.setdefault(name, kind)
            if kind == "number":  # Stored events may have a label of the schema under this name.
                held = dict(self.record_columns).get(name, held)
            if {held, kind} == {"label", "group"}:  # A group serves as a label too, by its first value.
                columns[name] = "group"
            elif held != kind:
                raise InputError(
                    f"The store holds '{name}' as {_a(held)}, and it is now wanted as {_a(kind)}. "
                    "Rename the column, or use another store."
                )
        header = replace(
            self, identity=self.identity or secrets.token_hex(8), extra_columns=tuple(columns.items())
        )
        return header.with_retention(_longer(self.retention, needs.retention))

    def with_retention(self, retention: int | None) -> "Header":
        """This header with another retention. The history may then be loaded again, to restore events."""
        if retention == self.retention:
            return self
        loaded = {name: fingerprint for name, fingerprint in self.loaded.items() if name != "history"}
        header = replace(self, retention=retention, loaded=loaded)
        return replace(header, swept=min(header.swept, header.horizon))


class Attributes(msgspec.Struct, array_like=True, gc=False):
    """What a table or a PUT gave for one item or user."""

    values: dict[str, Any] = {}
    table_hashes: dict[str, int] = {}
    """A hash of each value that a start-up table last had."""

    def with_table_row(self, row: Mapping[str, Any]) -> "Attributes":
        """These attributes after a start-up table's row is applied. `row` holds no missing values.

        A stored value gives way only if the table has changed its own since the last load. Otherwise the
        stored one came by a PUT, which a restart must not undo.
        """
        hashes = {name: xxh32_intdigest(msgspec.msgpack.encode(value)) for name, value in row.items()}
        outdated = {name for name, earlier in self.table_hashes.items() if hashes.get(name) != earlier}
        kept = {name: value for name, value in self.values.items() if name not in outdated}
        new = {name: value for name, value in row.items() if hashes[name] != self.table_hashes.get(name)}
        return Attributes(new | kept, hashes)


_decode_attributes = msgspec.msgpack.Decoder(Attributes).decode


def decode_attributes(value: bytes | None) -> Attributes:
    return _decode_attributes(value) if value else Attributes()


def format_version(header: bytes) -> int:
    return msgspec.json.decode(header)["version"]


@lru_cache(8)
def decode_header(value: bytes | None) -> Header:
    """Decode a header of the current format. An empty store gives a header without an `identity`."""
    if value is None:
        return Header()
    if (version := format_version(value)) != FORMAT_VERSION:
        advice = "Upgrade wearout." if version > FORMAT_VERSION else "Restart, to migrate it."
        raise InputError(
            f"The store has format version {version}, and this wearout uses {FORMAT_VERSION}. {advice}"
        )
    return msgspec.json.decode(value, type=Header)


def user_key(user_id: str, prefix: bytes = USER) -> bytes:
    return prefix + blake2b(user_id.encode(), digest_size=16).digest()


def item_keys(prefix: bytes, items: np.ndarray) -> list[bytes]:
    return [prefix + item.to_bytes(8, "little", signed=True) for item in items.tolist()]


def _a(kind: Kind) -> str:
    return "an outcome" if kind == "outcome" else f"a {kind}"


def _longer(one: int | None, other: int | None) -> int | None:
    return None if one is None or other is None else max(one, other)
