"""Building a live request's `Batch` from the store, equal to the one that an offline run would build."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from wearout.data.labels import keys_of
from wearout.data.log import MINUTE, NEVER
from wearout.data.schema import HISTORY_COLUMNS, RANKER_INPUTS, SCHEMA, USER_ATTRIBUTES, Kind, kinds_of
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, Past
from wearout.policies.columns import Reserved
from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.serving.columns import as_array, lacking
from wearout.serving.ingest import RankRequest, now
from wearout.serving.state import records
from wearout.serving.state.item_cache import ItemCache, LiveRates
from wearout.serving.state.layout import HEADER, MIN_TIME, Needs, decode_header, user_key
from wearout.serving.state.records import Records
from wearout.serving.state.reservations import in_force
from wearout.serving.state.state import item_attributes
from wearout.serving.state.user_history import UserRecord, decode_user, page_key, page_records, read_pages
from wearout.serving.stores.base import LOG_END, Store, retrying


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A ranker with a policy, and what the two need from requests and from the store."""

    ranker: Ranker
    policy: Policy

    @cached_property
    def engine(self) -> PolicyEngine:
        return PolicyEngine(self.policy)

    @cached_property
    def needs(self) -> Needs:
        groups = sorted(self.ranker.groups | self.policy.groups | self.policy.segments)
        columns: dict[str, Kind] = {**dict.fromkeys(groups, "group"), **self.ranker.feature_kinds}
        return Needs(self.ranker.memory, columns) | Needs(self.policy.memory)

    @cached_property
    def inputs(self) -> dict[str, Kind]:
        """The columns that each candidate should have."""
        kinds = kinds_of(tuple(self.needs.extra_columns.items()), *SCHEMA)
        return {name: kinds[name] for name in sorted(self.ranker.candidate_inputs | self.policy.inputs)}

    @cached_property
    def past_inputs(self) -> frozenset[str]:
        """The columns that past events should have."""
        return self.ranker.history_inputs | self.policy.history_inputs


class OnlineFeatures:
    """Everything that is known for one request.

    Without a store, that is the request itself and whatever is still cached about its items.

    Attributes:
        online: Whether there is a store.
        header: The store's header, as of this request.
        stored_user: The user's record, as this request read it.
        missing: After `batch`, the inputs that were unknown for some candidate or for the user's past.
    """

    def __init__(self, request: RankRequest, served: ServedModel, store: Store | None, cache: ItemCache):
        self._request, self._served, self._cache, self.online = request, served, cache, store is not None
        self.missing: list[str] = []
        self._never_sent: list[str] = []
        self.stored_user: bytes | None = None
        if store is None:
            self.header, self._user = cache.header, UserRecord()
            self._events = Records.blank(0, self.header.record_columns)
        else:
            self._events = retrying(lambda: self._read_events(store))

    def _read_events(self, store: Store) -> Records:
        """Read the header and the user's record, and return the events that the request can see."""
        key, time = user_key(self._request.user), self._request.time
        stored_header, log_end, self.stored_user = store.read([HEADER, LOG_END, key])
        header = self.header = decode_header(stored_header)
        user = self._user = decode_user(self.stored_user)
        self._cache.catch_up(header, int(log_end or 0))

        # A client whose clock is ahead has reported impressions that seem to lie in the future. A rank for
        # the present must count them, or no cap would hold for that user.
        has_events_ahead = (
            user.newest_time >= time and abs(time - now()) <= MINUTE and user.newest_time > now()
        )
        # An impression that has ended its reservation must go on counting for parallel requests.
        has_events_ahead |= 0 <= user.newest_time - time < self._served.policy.reserve_time
        memory = self._served.needs.retention
        reads_user_attributes = any(
            name in header.event_columns for name in USER_ATTRIBUTES if name in self._served.inputs
        )
        start = MIN_TIME if memory is None or reads_user_attributes else time - memory
        stop = NEVER if has_events_ahead else time
        entries = [user.pages[place] for place in user.pages_around(time, time)]
        keys = [page_key(key, page) for page in entries if page.last_time >= start and page.first_time < stop]
        events = page_records([*read_pages(store.read, keys), user.tail], header.record_columns)

        hidden = events.merged
        if user.oldest_time < header.horizon:  # Expired events count for nothing, even before the sweep.
            hidden = hidden | ~events.alive(header.horizon)
        if has_events_ahead or np.count_nonzero(hidden):
            events = events.take(~hidden)
        if has_events_ahead:
            for column in (events[records.TIME], events[records.CLICK_TIME]):
                column[(column >= time) & (column != NEVER)] = time - 1
        return events

    def batch(self) -> Batch:
        request, extra_columns = self._request, self._served.needs.extra_columns
        columns = dict(request.columns)
        columns |= {name: self._candidate_column(name, kind) for name, kind in self._served.inputs.items()}
        candidates = Candidates(
            time=np.full(len(request.item), request.time),
            item=request.item,
            optional={name: columns[name] for name in RANKER_INPUTS if name in columns},
            groups={name: columns[name] for name, kind in extra_columns.items() if kind == "group"},
            features={name: columns[name] for name, kind in extra_columns.items() if kind != "group"},
        )
        user = int(keys_of([request.user])[0])
        return Batch.for_user(self._past(), candidates, LiveRates(self._cache, self.online), user)

    def reserved(self) -> Reserved | None:
        """What earlier ranks have reserved for the user, if anything."""
        if not self._user.reservations:
            return None
        return in_force(self._user.reservations, self._served.engine.columns, self._request.time, now())

    def warning(self) -> str | None:
        """After `batch`, advice on what to send, if an input was found nowhere, not even as null."""
        return _advice(tuple(self._never_sent)) if self._never_sent else None

    def _candidate_column(self, name: str, kind: Kind) -> np.ndarray:
        """An input from the request, else from the tables of items and users, else from the newest event."""
        header, item, ranker = self.header, self._request.item, self._served.ranker
        column = self._request.columns.get(name)
        if column is not None and not np.count_nonzero(lacking(column, kind)):
            return column
        if name in header.item_columns:
            column = _filled(column, self._cache.from_table(name, item, self.online), kind)
        if name in header.user_columns or (name in USER_ATTRIBUTES and name in header.event_columns):
            column = _filled(column, np.broadcast_to(self._user_attribute(name, kind), len(item)), kind)
        if name in header.event_columns and name in item_attributes(header):
            column = np.array(_repeated(None, kind, len(item)) if column is None else column)
            if len(rows := np.flatnonzero(lacking(column, kind))):
                column[rows] = self._cache.from_events(name, item[rows], self.online)
        if column is None and name in ranker.essential_inputs:
            raise InputError(f"'{ranker.name}' orders by '{name}' alone. Give it with each candidate.")
        column = _repeated(None, kind, len(item)) if column is None else column
        if count := np.count_nonzero(lacking(column, kind)):
            self.missing.append(name)
            if count == len(item) and self.online and name not in self._request.columns:
                self._never_sent.append(name)
        return column

    def _user_attribute(self, name: str, kind: Kind) -> np.ndarray:
        """An array of one value: from the table of users, else from the user's newest event that has it."""
        value = self._user.attributes.values.get(name) if self._user.attributes else None
        of_events = self._events.column(name) if value is None and name in USER_ATTRIBUTES else None
        if of_events is not None and len(known := np.flatnonzero(~lacking(of_events, kind))):
            return of_events[known[-1:]]
        return _repeated(self._user.last_known.get(name) if value is None else value, kind, 1)

    def _past(self) -> Past:
        header, events, memory = self.header, self._events, self._served.needs.retention
        if memory is not None and max(header.oldest, self._request.time - memory) < header.horizon:
            self.missing.append("expired events")
        groups = [name for name, kind in self._served.needs.extra_columns.items() if kind == "group"]
        columns = {}
        for name in (*HISTORY_COLUMNS, *groups):
            column = self._past_column(name) if name in self._served.past_inputs else events.column(name)
            if column is not None:
                columns[name] = column
        return Past(
            events[records.TIME],
            events[records.CLICK_TIME],
            events.shown,
            events[records.ITEM],
            optional={name: column for name, column in columns.items() if name in HISTORY_COLUMNS},
            groups={name: column for name, column in columns.items() if name in groups},
        )

    def _past_column(self, name: str) -> np.ndarray:
        """A column of the past events. Item attributes are filled from the table, else from the request."""
        header, request, item = self.header, self._request, self._events[records.ITEM]
        is_group = name in header.groups or name not in SCHEMA
        kind: Kind = "group" if is_group else SCHEMA[name].kind
        column = self._events.column(name)
        column = _repeated(None, kind, len(item)) if column is None else column
        if not np.count_nonzero(unknown := lacking(column, kind)):
            return column
        if not is_group and SCHEMA[name].owner != "item":
            if self._events.shown.any() and unknown[self._events.shown].all():
                self.missing.append(f"{name} of past events")
            return column

        if name in header.item_columns:
            column = _filled(column, self._cache.from_table(name, item, self.online), kind)
        if name in request.columns and len(rows := np.flatnonzero(lacking(column, kind))):
            order = np.argsort(request.item)
            places = order[np.searchsorted(request.item[order], item[rows]) % len(order)]
            is_candidate = request.item[places] == item[rows]
            column = column.copy()
            column[rows[is_candidate]] = request.columns[name][places[is_candidate]]
        if name not in header.item_columns | header.event_columns and lacking(column, kind).any():
            self.missing.append(f"{name} of past events")
        return column


@lru_cache(1024)
def _repeated(value: Any, kind: Kind, count: int) -> np.ndarray:
    return np.broadcast_to(as_array([value], kind), count)


def _filled(column: np.ndarray | None, spare: np.ndarray, kind: Kind) -> np.ndarray:
    return spare if column is None else np.where(lacking(column, kind), spare, column)


@lru_cache(64)
def _advice(names: tuple[str, ...]) -> str:
    ways: dict[str, list[str]] = {}
    for name in names:
        if name in USER_ATTRIBUTES:
            way = "beside user_id, or once by PUT /users, put_users or --users"
        elif name in SCHEMA and SCHEMA[name].owner == "impression":
            way = "beside user_id" if SCHEMA[name].per_request else "with each candidate"
        else:
            way = "with each candidate, or once by PUT /items, put_items or --items"
        ways.setdefault(way, []).append(repr(name))
    advice = " ".join(f"Send {', '.join(group)} {way}." for way, group in ways.items())
    return f"Ranked without inputs that the model or a rule needs. {advice} Send null for what is unknown."
