"""Parsing the bodies of requests: rank requests, events, and the attributes of items and users."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, compress, pairwise
from time import time_ns
from typing import Annotated, Any

import msgspec
import numpy as np

from wearout.data.clicks import UNSTATED, click_times, event_name
from wearout.data.log import HOUR, NEVER
from wearout.data.scalars import python_value
from wearout.data.schema import REQUIRED, ExtraColumns
from wearout.errors import InputError
from wearout.io.side_tables import KEYS, Side
from wearout.io.sources.table import quoted
from wearout.serving.columns import Dialect, RequestRows, is_missing_id
from wearout.serving.messages import MAX_CANDIDATES, MAX_REJECTIONS, Receipt, Rejection, body_types, row_kinds
from wearout.serving.state.group_lists import PackedLists
from wearout.serving.state.records import Incoming, as_array, lacking

Body = bytes | dict[str, Any]
"""JSON, or the Python values that it stands for."""

CLOCK_SKEW = 15 * HOUR
"""How far ahead of the server's clock an event may be. Local time that was taken for UTC still passes."""
_MOST_EVENT_NAMES = 20
_FORMS = {
    "rank": '{"user_id": ..., "candidates": [{"item_id": ..., "base_score": ...}]}',
    "events": '{"events": [{"user_id": ..., "item_id": ..., "timestamp": ..., "clicked": ...}]}',
    "items": '{"items": [{"item_id": ..., "category": ...}]}',
    "users": '{"users": [{"user_id": ..., "age": ...}]}',
    "identities": '{"identities": [{"anonymous_id": ..., "user_id": ...}]}',
}


class _RankOptions(msgspec.Struct):
    k: Annotated[int, msgspec.Meta(ge=1)] | None
    explain: bool | None


@dataclass(frozen=True, eq=False)
class RankRequest:
    """A checked rank request."""

    user: str
    time: int
    item_ids: Sequence[Any]
    """As the caller gave them."""
    item: np.ndarray
    """Each candidate's key."""
    columns: Mapping[str, np.ndarray]
    """The optional and extra columns that the request gives, with a value for each candidate."""
    k: int | None = None
    explain: bool = False
    surface: str | None = None
    """The surface that is given beside `user_id`, as text."""
    lists: Mapping[str, PackedLists] = field(default_factory=dict)
    """For each group or segment in `columns` that has labels with several values, those values."""
    embeddings: Sequence[Any] = ()
    """Each candidate's `embedding` as it was sent, if any has one. Only a new item's is worth parsing."""


@dataclass(frozen=True, eq=False)
class ParsedEvents:
    """The impressions, clicks and outcomes of a batch, and what became of its other rows."""

    events: Incoming
    sent: int
    rejected: list[Rejection]
    unknown_events: dict[str, int]

    def receipt(self, accepted: int, missing: list[str]) -> Receipt:
        """The reply to the batch, of whose `events` the store has accepted that many."""
        rejected_count = len(self.rejected)
        ignored = self.sent - accepted - rejected_count
        return Receipt(
            accepted, ignored, missing, rejected_count, self.rejected[:MAX_REJECTIONS], self.unknown_events
        )


class RequestParser:
    """Parses requests for a store with certain extra columns. A bad body raises `InputError`."""

    def __init__(self, extra_columns: ExtraColumns, dialect: Dialect):
        self._extra_columns, self._dialect, self._kinds = extra_columns, dialect, row_kinds(extra_columns)
        self._outcomes = {event_name(name): name for name, kind in extra_columns if kind == "outcome"}
        self._may_list = {name for name, kind in extra_columns if kind in ("group", "label")}

    @cached_property
    def bodies(self) -> dict[str, Any]:
        """The type of each request's body, for the API's description."""
        return body_types(self._extra_columns)

    def rank(self, body: Body, now: int) -> RankRequest:
        """A rank request. A value beside `user_id` holds for each candidate that has none of its own."""
        fields = _decode("rank", body)
        if not isinstance(fields, dict) or not isinstance(fields.get("candidates"), list | tuple):
            raise _wrong_form("rank", "The body has no list of candidates")
        fields = dict(fields)
        rows, options = fields.pop("candidates"), {name: fields.pop(name, None) for name in ("k", "explain")}
        if len(rows) > MAX_CANDIDATES:
            raise InputError(f"There are {len(rows)} candidates, and the limit is {MAX_CANDIDATES}.")
        asked = _rank_options(**options)

        kinds = self._kinds["rank"]
        request = RequestRows([fields], kinds, self._dialect, "")
        self._use_anonymous_ids(request)
        shared = {name: request.values(name)[0] for name in {"user_id": None, **request.raw}}
        if not fields.keys() <= kinds.keys():
            paths = [path for own in request.mappings[0].values() for path in (own, *own.split("|"))]
            used = {*kinds, *paths, *(path.partition(".")[0] for path in paths)}
            if unknown := [name for name in fields if name not in used]:
                request.raise_first_fault()
                raise _wrong_form("rank", f"The field {quoted(unknown[0])} is unknown")
        candidates = RequestRows(rows, self._kinds["candidates"], self._dialect, "candidates[{}]")
        columns, lists, embeddings = {}, dict[str, PackedLists](), list[Any]()
        for name in {"item_id": None, **candidates.raw}:
            if name in self._may_list:
                columns[name], lists[name] = candidates.with_lists(name)
            elif self._kinds["candidates"][name] == "vector":
                embeddings = candidates.raw[name]
            else:
                columns[name] = candidates.array(name)
        request.raise_first_fault()
        candidates.raise_first_fault()

        user, time = shared.pop("user_id"), shared.pop("timestamp", None)
        for name, value in shared.items():
            if name in self._may_list:
                lists[name] = {**lists.get(name, {}), **request.with_lists(name)[1]}
            if name != "impression_id":
                own, spare = columns.get(name), as_array([value], kinds[name]).repeat(len(rows))
                columns[name] = spare if own is None else np.where(lacking(own, kinds[name]), spare, own)
        ids = candidates.raw.get("item_id", [])
        ids = ids if set(map(type, ids)) <= {str, int} else list(map(python_value, ids))
        item = columns.pop("item_id")
        surface = None if shared.get("surface") is None else str(shared["surface"])
        return RankRequest(
            user,
            now if time is None else time,
            ids,
            item,
            columns,
            asked.k,
            bool(asked.explain),
            surface,
            lists,
            embeddings,
        )

    def events(self, body: Body, *, bare_is_click: bool, clicks_so_far: bool) -> ParsedEvents:
        """The events of a batch, which mean what a file's rows do. A bad one is left out and reported.

        Args:
            body: The batch. It is refused only if it has the wrong form, or if every event in it is bad.
            bare_is_click: Take a row that states no outcome as a click, as in a log of clicks only.
            clicks_so_far: The store holds a log of clicks only. Each click then stands for its impression.
        """
        return self._events(self._rows("events", body), bare_is_click, clicks_so_far)

    def event_batches(
        self, bodies: Sequence[Body], *, bare_is_click: bool, clicks_so_far: bool
    ) -> list[ParsedEvents | InputError]:
        """`events` for each of several batches, or why it is refused."""
        # In a store of clicks only, what a row means depends on the other rows of its batch.
        if len(bodies) > 1 and not (bare_is_click and clicks_so_far):
            with suppress(InputError):
                if together := self._faultless_batches(bodies, bare_is_click):
                    return list(together)
        outcomes: list[ParsedEvents | InputError] = []
        for body in bodies:
            try:
                outcomes.append(self.events(body, bare_is_click=bare_is_click, clicks_so_far=clicks_so_far))
            except InputError as error:
                outcomes.append(error)
        return outcomes

    def _faultless_batches(self, bodies: Sequence[Body], bare_is_click: bool) -> list[ParsedEvents] | None:
        """Parse small batches as one, which costs little more than one of them does.

        Returns None unless all have the same columns, and each of their rows gives one event.
        """
        batches = [_listed_rows("events", body) for body in bodies]
        offsets = [0, *accumulate(map(len, batches))]
        spans = [slice(*bounds) for bounds in pairwise(offsets)]
        rows = RequestRows(list(chain.from_iterable(batches)), self._kinds["events"], self._dialect, "")
        if any(set().union(*rows.mappings[span]) != rows.raw.keys() for span in spans):
            return None
        parsed = self._events(rows, bare_is_click, clicks_so_far=False)
        if not len(parsed.events) == parsed.sent == offsets[-1]:
            return None
        return [ParsedEvents(parsed.events.take(span), span.stop - span.start, [], {}) for span in spans]

    def _events(self, rows: RequestRows, bare_is_click: bool, clicks_so_far: bool) -> ParsedEvents:
        empty_lists = rows.split_item_lists()
        self._use_anonymous_ids(rows)
        sent, known_names = len(rows.mappings), self._dialect.events
        names = list(map(event_name, rows.values("event"))) if "event" in rows.raw else [""] * sent
        read_apart = ("event", "item_id")
        columns = {
            name: rows.values(name)
            for name in dict.fromkeys((*REQUIRED, *rows.raw))
            if name not in read_apart
        }
        is_click = np.array([name in known_names.clicks for name in names], bool)
        shown = np.array([not name or name in known_names.shown for name in names], bool)
        shown &= np.array([flag is not False for flag in columns.pop("shown", [None] * sent)], bool)
        has_outcome = self._add_outcome_events(columns, names)
        # Only an impression or a click needs an item.
        columns = {
            "item_id": rows.values("item_id", set(np.flatnonzero(~shown & ~is_click).tolist())),
            **columns,
        }
        if None in columns["timestamp"]:
            for index in [index for index, time in enumerate(columns["timestamp"]) if time is None]:
                rows.reject(index, "timestamp", "it is missing. Say when the event happened")
        time = np.array([each or 0 for each in columns.pop("timestamp")], np.int64)

        clicked = np.array(
            [UNSTATED if flag is None else flag for flag in columns.pop("clicked", [None] * sent)]
        )
        for index in np.flatnonzero(clicked == UNSTATED).tolist():
            if (
                shown[index]
                and not names[index]
                and rows.mappings[index].keys().isdisjoint(("clicked", "click_time"))
            ):
                clicked[index] = 1
                if not bare_is_click:
                    rows.reject(index, "", "it has neither 'clicked' nor 'event'. Say whether it was clicked")
        given = as_array(columns.pop("click_time"), "time") if "click_time" in columns else None
        click_time = click_times(time, given, np.where(is_click, 1, clicked))
        if not (shown | is_click).all():
            click_time[[item is None for item in columns["item_id"]]] = NEVER
            click_time[[name != "" and name not in known_names for name in names]] = NEVER
        for name, column in (("timestamp", time), ("click_time", click_time)):
            for index in np.flatnonzero(is_in_future(column)).tolist():
                rows.reject(index, name, in_future(column[index]).removesuffix("."))

        kept = shown | (click_time != NEVER) | has_outcome
        unknown = {
            index: name
            for index, name in enumerate(names)
            if name and name not in known_names and name not in self._outcomes and not has_outcome[index]
        }
        unsent = [*self._rows_without_item(rows), *(row for row in empty_lists if not has_outcome[row])]
        kept[[*unknown, *unsent, *rows.faults]] = False
        rejected = [rows.faults[index] for index in sorted(rows.faults.keys() - {*unknown, *unsent})]
        if len(rejected) == sent:
            rows.raise_first_fault()
        if not kept.all():
            columns = {name: list(compress(column, kept)) for name, column in columns.items()}
            time, click_time, shown = time[kept], click_time[kept], shown[kept]
        clicks_only = bare_is_click and clicks_so_far and bool((click_time != NEVER).all())
        viewed = None
        if "viewed" in columns and self._kinds["events"]["viewed"] == "flag":
            viewed = np.array([flag is not False for flag in columns.pop("viewed")], bool)
        users = columns.pop("user_id")
        events = Incoming(users, time, click_time, shown | clicks_only, columns, clicks_only, viewed=viewed)
        return ParsedEvents(
            events, sent, rejected, dict(Counter(unknown.values()).most_common(_MOST_EVENT_NAMES))
        )

    def _use_anonymous_ids(self, rows: RequestRows) -> None:
        """Put `anonymous_id` in place of each `user_id` that is missing."""
        if "anonymous_id" in rows.raw and "anonymous_id" not in dict(self._extra_columns):
            spares = rows.raw.pop("anonymous_id")
            pairs = zip(rows.raw.get("user_id") or [None] * len(spares), spares, strict=True)
            rows.raw["user_id"] = [spare if is_missing_id(user) else user for user, spare in pairs]

    def _add_outcome_events(self, columns: dict[str, list[Any]], names: list[str]) -> np.ndarray:
        """An event that is named after an outcome counts 1, by default. Returns which rows have one."""
        has_outcome = np.zeros(len(names), bool)
        for event, outcome in self._outcomes.items():
            if event in names:
                pairs = zip(names, columns.get(outcome) or [None] * len(names), strict=True)
                columns[outcome] = [
                    1.0 if name == event and value is None else value for name, value in pairs
                ]
            if outcome in columns:
                has_outcome |= np.array(list(map(bool, columns[outcome])), bool)
        return has_outcome

    def _rows_without_item(self, rows: RequestRows) -> list[int]:
        """The rows whose item is one of `--nothing-sent`."""
        if not (words := self._dialect.nothing_sent):
            return []
        items = rows.raw.get("item_id") or [None] * len(rows.mappings)
        texts = ("" if is_missing_id(item) else str(item).strip() for item in items)
        return [index for index, text in enumerate(texts) if text in words]

    def identities(self, body: Body) -> list[tuple[str, str]]:
        """Pairs of an anonymous id and a user id. Half a link is skipped, and a bad id refuses the body."""
        fields = _decode("identities", body)
        is_one_link = isinstance(fields, dict) and "identities" not in fields
        # `--column user_id=...` describes events, where it may well name the anonymous id.
        parser = request_parser((), replace(self._dialect, columns=()))
        rows = parser._rows("identities", {"identities": [fields]} if is_one_link else body)
        if rows.mappings and len(rows.raw) < 2:
            raise _wrong_form("identities", "A link has two ids")
        ids = [rows.values(name, optional=range(len(rows.mappings))) for name in self._kinds["identities"]]
        rows.raise_first_fault()
        return [(source, target) for source, target in zip(*ids, strict=True) if source and target]

    def attributes(self, side: Side, body: Body) -> dict[str, dict[str, Any]]:
        """The attributes of items or users, by id. One bad row refuses the whole body.

        An `embedding` is left as it was sent, for `read_vectors`.
        """
        rows = self._rows(side, body)
        columns = {
            name: rows.raw[name] if self._kinds[side][name] == "vector" else rows.values(name)
            for name in {KEYS[side]: None, **rows.raw}
        }
        rows.raise_first_fault()
        return by_id(columns, KEYS[side])

    def _rows(self, name: str, body: Body) -> RequestRows:
        return RequestRows(_listed_rows(name, body), self._kinds[name], self._dialect, name + "[{}]")


request_parser = lru_cache(8)(RequestParser)


def _rank_options(k: Any, explain: Any) -> _RankOptions:
    try:
        given = {"k": python_value(k), "explain": python_value(explain)}
        return msgspec.convert(given, _RankOptions, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{error}.".replace("`$.", "`")) from None


def _listed_rows(name: str, body: Body) -> Sequence[Any]:
    """The rows of a body such as `{"events": [...]}`, or of a bare list."""
    rows = _decode(name, body)
    if isinstance(rows, dict) and rows.keys() == {name}:
        rows = rows[name]
    if not isinstance(rows, list | tuple):
        raise _wrong_form(name, f"The body must hold a list of {name} and nothing else")
    return rows


def _decode(name: str, body: Body) -> Any:
    try:
        return body if isinstance(body, dict) else msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _wrong_form(name, str(error)[:400]) from None


def _wrong_form(name: str, fault: str) -> InputError:
    return InputError(f"{fault}. The form is {_FORMS[name]}")


def by_id(columns: dict[str, list[Any]], key: str) -> dict[str, dict[str, Any]]:
    """Each item's or user's attributes, by the id in `key`. Of two rows for one id, the later counts."""
    ids = columns.pop(key)
    return {
        id_: dict(zip(columns, row, strict=True)) for id_, *row in zip(ids, *columns.values(), strict=True)
    }


def now() -> int:
    """The server's clock, in microseconds since 1970."""
    return time_ns() // 1000


def dated(time: int) -> str:
    """A time to the minute, for a message."""
    return f"{np.datetime64(int(time), 'us').astype('datetime64[m]')} UTC".replace("T", " ", 1)


def in_future(time: int) -> str:
    """The message for a time that is too far ahead."""
    return f"{dated(time)} is in the future. Check its unit, and the sender's clock."


def is_in_future(times: np.ndarray) -> np.ndarray:
    """Which times are too far ahead of the server's clock."""
    return (times > now() + CLOCK_SKEW) & (times != NEVER)
