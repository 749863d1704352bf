"""How a store holds one user: a record with the newest events, and pages with the older ones.

Most writes only add a few events to the end, and touch nothing but the small record. A page is never changed
in place. Its successor gets a new number, so a reader who finds all pages of a record has a consistent view.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from wearout.data.labels import keys_of
from wearout.data.log import NEVER
from wearout.data.schema import ExtraColumns
from wearout.features.sweep import MAX_EVENTS
from wearout.serving.state.layout import EVENTS, MIN_TIME, USER, Attributes
from wearout.serving.state.records import FIXED_WORDS, Records
from wearout.serving.state.reservations import Reservation
from wearout.serving.stores.base import Conflict, ReadValues


class EventPage(msgspec.Struct, array_like=True, gc=False):
    """Consecutive events of one user, in the order of a `Log`."""

    width: int = FIXED_WORDS
    """The number of words in each row."""
    rows: bytes = b""
    labels: bytes = b""
    """The texts of the keys in `rows`, as lines of JSON arrays. Only an export needs them."""

    def __len__(self) -> int:
        return len(self.rows) // (8 * self.width)


class PageEntry(msgspec.Struct, array_like=True, gc=False):
    """What a user's record says about one of the user's pages."""

    number: int
    first_time: int
    last_time: int
    size: int
    unmerged: int
    """How many of its rows count towards the `MAX_EVENTS` that a candidate sees."""


class UserRecord(msgspec.Struct, array_like=True, gc=False):
    """Everything about one user but the older events."""

    user_id: str = ""
    """Held only while the user has events."""
    newest_time: int = MIN_TIME
    tail: EventPage = msgspec.field(default_factory=EventPage)
    """The events after those of the last page."""
    pages: list[PageEntry] = []
    pages_written: int = 0
    unmatched_clicks: dict[int, int] = {}
    """Items with a click whose `impression_id` no impression has had yet, and the time of that click."""
    attributes: Attributes | None = None
    deleted_until: int = MIN_TIME
    """The tombstone of a deleted user: events up to this time are ignored."""
    last_known: dict[str, Any] = {}
    """Attributes that came with events which the store does not have. A stored event's values win."""
    last_known_time: int = NEVER
    """`last_known` expires as an event of this time would."""
    reservations: list[Reservation] = []
    person: str = ""
    """The id whose record holds this id's events, if that is another. See `identities`."""
    members: list[str] = []
    """The ids whose `person` this is."""
    linked_to: list[str] = []
    linked_from: list[str] = []

    @property
    def size(self) -> int:
        return sum(page.size for page in self.pages) + len(self.tail)

    @property
    def oldest_time(self) -> int:
        if self.pages:
            return self.pages[0].first_time
        return int.from_bytes(self.tail.rows[:8], "little", signed=True) if self.tail.rows else NEVER

    def pages_around(self, start: int, stop: int) -> range:
        """The pages from time `start` to `stop`, and enough on either side to hold `MAX_EVENTS` events."""
        if sum(page.unmerged for page in self.pages) <= MAX_EVENTS:
            return range(len(self.pages))
        first, last, seen_before, seen_after = 0, len(self.pages), 0, 0
        for place, page in reversed(list(enumerate(self.pages))):
            seen_before += page.unmerged if page.last_time < start else 0
            if seen_before > MAX_EVENTS:
                first = place
                break
        for place, page in enumerate(self.pages):
            seen_after += page.unmerged if page.first_time > stop else 0
            if seen_after > MAX_EVENTS:
                last = place + 1
                break
        return range(first, last)


_decode_user = msgspec.msgpack.Decoder(UserRecord).decode
_decode_page = msgspec.msgpack.Decoder(EventPage).decode
_decode_lines = msgspec.json.Decoder().decode_lines


def decode_user(value: bytes | None) -> UserRecord:
    return _decode_user(value) if value else UserRecord()


def encode_user(user: UserRecord) -> bytes | None:
    """The value to store; None if the record holds nothing worth keeping."""
    if (
        user.user_id
        or user.attributes
        or user.last_known
        or user.reservations
        or user.linked_to
        or user.linked_from
        or user.deleted_until > MIN_TIME
    ):
        return msgspec.msgpack.encode(user)
    return None


def page_key(user_key: bytes, page: PageEntry) -> bytes:
    return b"%s%s%d" % (EVENTS, user_key.removeprefix(USER), page.number)


def read_pages(read: ReadValues, keys: Sequence[bytes]) -> list[EventPage]:
    """Read pages, or raise `Conflict` if one has been replaced since its user's record was read."""
    values = read(keys) if keys else []
    pages = [_decode_page(value) for value in values if value]
    if len(pages) < len(keys):
        raise Conflict("A user's events changed while they were being read.")
    return pages


def page_records(pages: Sequence[EventPage], columns: ExtraColumns) -> Records:
    """The events of some pages as one read-only table."""
    width = FIXED_WORDS + len(columns)
    rows = [
        page.rows if page.width == width else Records.decode(page.rows, page.width, columns).words.tobytes()
        for page in pages
        if page.rows
    ]
    return Records.decode(b"".join(rows), width, columns)


def encode_labels(texts: list[str | None]) -> bytes:
    """One line for `EventPage.labels`."""
    return msgspec.json.encode(list(dict.fromkeys(texts))) + b"\n"


def decode_labels(labels: bytes) -> tuple[np.ndarray, np.ndarray]:
    """The distinct texts in `EventPage.labels`, as ascending keys and the text of each."""
    texts = np.array(list(set().union(*_decode_lines(labels)) - {None}), object)
    keys = keys_of(texts)
    order = np.argsort(keys)
    return keys[order], texts[order]
