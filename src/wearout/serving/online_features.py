"""Building a live request's `Batch` from the store, equal to the one that an offline run would build."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from wearout.data.labels import keys_of
from wearout.data.log import MINUTE, NEVER
from wearout.data.scalars import id_text
from wearout.data.schema import (
    HISTORY_COLUMNS,
    ITEM_ATTRIBUTES,
    RANKER_INPUTS,
    SCHEMA,
    SIMILAR,
    USER_ATTRIBUTES,
    Kind,
)
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, Past
from wearout.policies.columns import Reserved
from wearout.policies.rule import ITEM
from wearout.serving.columns import read_vectors
from wearout.serving.ingest import RankRequest, now
from wearout.serving.served_model import ServedModel
from wearout.serving.state import records
from wearout.serving.state.embeddings import KnownEmbeddings
from wearout.serving.state.identities import attributes_of_person
from wearout.serving.state.item_cache import ItemCache, LiveRates
from wearout.serving.state.layout import EMBEDDINGS, HEADER, MIN_TIME, decode_header, user_key
from wearout.serving.state.records import Records, as_array, lacking
from wearout.serving.state.reservations import in_force
from wearout.serving.state.state import item_attributes
from wearout.serving.state.user_history import UserRecord, decode_user, page_key, page_records, read_pages
from wearout.serving.stores.base import LOG_END, Store, retrying


class OnlineFeatures:
    """Everything that is known for one request.

    Without a store, that is the request itself and whatever is still cached about its items.

    Attributes:
        online: Whether there is a store.
        header: The store's header, as of this request.
        person: The id under which the user's events are kept.
        stored_user: That id's record, as this request read it.
        missing: After `batch`, the inputs that were unknown for some candidate or for the user's past.
    """

    def __init__(self, request: RankRequest, served: ServedModel, store: Store | None, cache: ItemCache):
        self._request, self._served, self._cache, self.online = request, served, cache, store is not None
        self.missing: list[str] = []
        self._never_sent: list[str] = []
        self.person, self._store = request.user, store
        self.stored_user: bytes | None = None
        self._clusters: KnownEmbeddings | None = None
        """After `batch`, the embeddings that gave the key `similar`, if any did."""
        if store is None:
            self.header, self._user = cache.header, UserRecord()
            self._events = Records.blank(0, self.header.record_columns)
        else:
            self._events = retrying(lambda: self._read_events(store))

    def _read_events(self, store: Store) -> Records:
        """Read the header and the user's record, and return the events that the request can see."""
        self.person, time = self._request.user, self._request.time
        further_keys = [EMBEDDINGS] if self._served.reads_embeddings else []
        while True:
            key = user_key(self.person)
            stored_header, log_end, self.stored_user, *further = store.read(
                [HEADER, LOG_END, key, *further_keys]
            )
            user = self._user = decode_user(self.stored_user)
            if not user.person:
                break
            self.person = user.person
        header = self.header = decode_header(stored_header)
        self._cache.catch_up(header, int(log_end or 0))
        if further:
            self._cache.embeddings.catch_up(header.identity, further[0])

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
            outcome_times = (events.outcome(name)[1] for name in events.outcomes)
            for column in (events[records.TIME], events[records.CLICK_TIME], *outcome_times):
                column[(column >= time) & (column != NEVER)] = time - 1
        return events

    def batch(self) -> Batch:
        request, served = self._request, self._served
        columns = dict(request.columns)
        columns |= {name: self._candidate_column(name, kind) for name, kind in served.inputs.items()}
        embeddings = self._embeddings() if served.reads_embeddings else None
        if self._has_own_similar:
            columns[SIMILAR] = self._candidate_column(SIMILAR, "group")
        elif served.clusters_items:
            self._clusters = embeddings
        labels = self._groups_and_segments(columns, request.item)
        candidates = Candidates(
            time=np.full(len(request.item), request.time),
            item=request.item,
            optional={name: columns[name] for name in RANKER_INPUTS if name in columns},
            features={name: columns[name] for name in served.ranker.feature_kinds},
            **labels,
        )
        user, rates = int(keys_of([self.person])[0]), LiveRates(self._cache, self.online)
        vectors = embeddings if embeddings is not None and len(embeddings.vectors) else None
        return Batch.for_user(self._past(), candidates, rates, user, vectors)

    @property
    def _has_own_similar(self) -> bool:
        """Whether a rule's `similar` is a column that the user gives, which overrules the embeddings."""
        if not self._served.clusters_items or SIMILAR not in self.header.groups:
            return False
        return SIMILAR in {*self.header.event_columns, *self.header.item_columns, *self._request.columns}

    def _embeddings(self) -> KnownEmbeddings:
        """The store's embeddings, once those that the candidates bring for new items have joined them."""
        request, cache = self._request, self._cache.embeddings
        new = np.flatnonzero(cache.known.rows_of(request.item) < 0).tolist()
        if new and request.embeddings and self.online:
            ids, vectors = read_vectors(
                {id_text(request.item_ids[row]): request.embeddings[row] for row in new}
            )
            if ids:
                cache.add_missing(self.header.identity, ids, vectors)
        known = (
            cache.clustered(self._served.similar_threshold, self.online)
            if self._served.clusters_items
            else cache.known
        )
        if new and not self._has_own_similar and (known.rows_of(request.item) < 0).any():
            self.missing.append("embedding")
            if self.online and not len(known.vectors) and not request.embeddings:
                self._never_sent.append("embedding")
        return known

    def _groups_and_segments(self, columns: dict[str, np.ndarray], item: np.ndarray) -> dict[str, Any]:
        """The fields `groups`, `by` and `lists` of the candidates or the past.

        In `columns`, a group's label that lists several values is replaced by its first.
        """
        served, lists = self._served, {}
        if not (served.groups or served.segments or self.header.list_columns):
            return {}
        listed_in_request = {name for name, given in self._request.lists.items() if given}
        for name in columns.keys() & (self.header.list_columns | listed_in_request):
            given = self._request.lists.get(name, {})
            if name in served.groups or name in self.header.groups:
                columns[name], lists[name] = self._cache.lists.split(columns[name], given, self.online)
            elif name in served.policy.segments:
                _, lists[name] = self._cache.lists.split(columns[name], given, self.online)
        if self._clusters is not None:
            columns[SIMILAR] = self._clusters.similar_of(item)
        groups, by = (
            {name: columns[name] for name in names if name in columns}
            for names in (served.groups, served.segments)
        )
        return {"groups": groups, "by": by, "lists": lists}

    def reserved(self) -> Reserved | None:
        """After `batch`, what earlier ranks have reserved for the user, if anything."""
        if not self._user.reservations:
            return None
        columns = {ITEM, *self._served.engine.columns}
        reserved = in_force(self._user.reservations, columns, self._request.time, now())
        if reserved is None or self._clusters is None:
            return reserved
        # A cluster's key can change when an item joins it, so the key that was reserved may be outdated.
        _, items = reserved.members(ITEM)
        return replace(
            reserved, columns={**reserved.columns, SIMILAR: (None, self._clusters.similar_of(items))}
        )

    def warning(self) -> str | None:
        """After `batch`, advice on what to send, if an input was found nowhere, not even as null."""
        return _advice(tuple(self._never_sent), self._served.segments) if self._never_sent else None

    def _candidate_column(self, name: str, kind: Kind) -> np.ndarray:
        """An input from the request, else from the tables of items and users, else from the newest event."""
        header, item, ranker = self.header, self._request.item, self._served.ranker
        column = self._request.columns.get(name)
        if column is not None and not np.count_nonzero(lacking(column, kind)):
            return column
        if name in header.item_columns:
            column = _filled(column, self._cache.from_table(name, item, self.online), kind)
        if name in header.user_columns or (name in USER_ATTRIBUTES and name in header.event_columns):
            column = _filled(column, self._user_attribute(name, kind, len(item)), kind)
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

    def _given_attribute(self, name: str) -> Any:
        """What a table or a PUT gave for the user, if anything."""
        value = self._user.attributes.values.get(name) if self._user.attributes else None
        if (
            value is None
            and self._user.members
            and self._store is not None
            and name in self.header.user_columns
        ):
            return attributes_of_person(self._user, self._store.read).get(name)
        return value

    def _user_attribute(self, name: str, kind: Kind, count: int) -> np.ndarray:
        """One value, repeated: from the table of users, else from the user's newest event that has it."""
        value = self._given_attribute(name)
        of_events = self._events.column(name) if value is None and name in USER_ATTRIBUTES else None
        if of_events is not None and len(known := np.flatnonzero(~lacking(of_events, kind))):
            return of_events[known[-1:]].repeat(count)
        return _repeated(self._user.last_known.get(name) if value is None else value, kind, count)

    def _past(self) -> Past:
        header, events, served = self.header, self._events, self._served
        memory = served.needs.retention
        if memory is not None and max(header.oldest, self._request.time - memory) < header.horizon:
            self.missing.append("expired events")
        columns = {name: column for name in HISTORY_COLUMNS if (column := events.column(name)) is not None}
        for name in sorted(served.past_inputs | {SIMILAR} if self._has_own_similar else served.past_inputs):
            columns[name] = self._past_column(name)
        outcomes, outcome_times = {}, {}
        for name in served.outcomes:
            never = np.zeros(len(events), np.float32), np.full(len(events), NEVER)
            outcomes[name], outcome_times[name] = events.outcome(name) if name in events.outcomes else never
        labels = self._groups_and_segments(columns, events[records.ITEM])
        return Past(
            events[records.TIME],
            events[records.CLICK_TIME],
            events.shown,
            events[records.ITEM],
            optional={name: columns[name] for name in HISTORY_COLUMNS if name in columns},
            outcomes=outcomes,
            outcome_times=outcome_times,
            **labels,
        )

    def _past_column(self, name: str) -> np.ndarray:
        """A column of the past events. Gaps are filled from the tables, then from the candidates."""
        header, request, item = self.header, self._request, self._events[records.ITEM]
        is_of_item = name in header.groups or name in self._served.groups or name in ITEM_ATTRIBUTES
        kind: Kind = SCHEMA[name].kind if name in SCHEMA and not is_of_item else "label"
        column = self._events.column(name)
        column = _repeated(None, kind, len(item)) if column is None else column
        if not np.count_nonzero(lacking(column, kind)):
            return column
        if name in header.item_columns:
            column = _filled(column, self._cache.from_table(name, item, self.online), kind)
        if name in header.user_columns:
            column = _filled(column, _repeated(self._given_attribute(name), kind, len(item)), kind)
        if not is_of_item:
            if self._events.shown.any() and lacking(column, kind)[self._events.shown].all():
                self.missing.append(f"{name} of past events")
            return column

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
def _advice(names: tuple[str, ...], segments: frozenset[str]) -> str:
    ways: dict[str, list[str]] = {}
    for name in names:
        if name in USER_ATTRIBUTES:
            way = "beside user_id, or once by PUT /users, put_users or --users"
        elif name in SCHEMA and SCHEMA[name].owner == "impression":
            way = "beside user_id" if SCHEMA[name].per_request else "with each candidate"
        elif name in segments and name not in SCHEMA:  # It may describe the user, the request or the item.
            way = "beside user_id or with each candidate, or once by PUT /users or /items, --users or --items"
        else:
            way = "with each candidate, or once by PUT /items, put_items or --items"
        ways.setdefault(way, []).append(repr(name))
    advice = " ".join(f"Send {', '.join(group)} {way}." for way, group in ways.items())
    return f"Ranked without inputs that the model or a rule needs. {advice} Send null for what is unknown."
