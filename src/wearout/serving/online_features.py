"""A request and the store's state -> the `Batch` that an offline run would build for it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from wearout.data.labels import NO_KEY, keys_of
from wearout.data.log import MINUTE
from wearout.data.schema import RANKER_INPUTS, USER_ATTRIBUTES, Kind, kinds_of
from wearout.errors import InputError
from wearout.features.batch import Batch, Candidates, Past
from wearout.features.sweep import MAX_EVENTS
from wearout.policies.policy import Policy
from wearout.rankers.base import Ranker
from wearout.rankers.rules.simple import ByColumn
from wearout.serving.columns import as_array, lacking
from wearout.serving.ingest import RankRequest
from wearout.serving.state import layout, records
from wearout.serving.state.items import ItemCaches, LiveRates
from wearout.serving.state.layout import Needs, Role, decode_attributes, decode_header
from wearout.serving.state.records import Records
from wearout.serving.state.state import attribute_kinds
from wearout.serving.state.user_history import decode_recent
from wearout.serving.stores.base import JOURNAL, Store, Values

_STANDARD = kinds_of((), *RANKER_INPUTS)


@dataclass(frozen=True, eq=False)
class Served:
    """A ranker with a policy, and what the two need."""

    ranker: Ranker
    policy: Policy

    @cached_property
    def needs(self) -> Needs:
        groups = sorted(self.ranker.groups | self.policy.inputs - {"category"})
        further: dict[str, Role] = {**dict.fromkeys(groups, "group"), **self.ranker.feature_kinds}
        memory = self.ranker.memory
        return Needs(memory, further) | Needs(round(self.policy.memory_minutes * MINUTE))

    @cached_property
    def inputs(self) -> dict[str, Kind]:
        """What each candidate must have."""
        kinds = {**_STANDARD, **self.needs.further}
        return {name: kinds[name] for name in sorted(self.ranker.candidate_inputs | self.policy.inputs)}

    @cached_property
    def past_inputs(self) -> frozenset[str]:
        return self.ranker.history_inputs


class OnlineFeatures:
    """What is known for one request. Without a store, that is the request itself and what is still cached."""

    def __init__(self, question: RankRequest, served: Served, store: Store | None, caches: ItemCaches):
        self._question, self._served, self._caches, self._online = question, served, caches, store is not None
        self.missing: list[str] = []
        self._absent: list[str] = []
        user = question.user.encode()
        keys = [layout.HEADER, JOURNAL, layout.RECENT + user, layout.SEALED + user, layout.USER + user]
        values: Values = store.read(keys) if store else [None] * len(keys)
        header, journal, recent, self._sealed, given = values
        self._recent, (self._user,) = decode_recent(recent), decode_attributes([given])
        self.header = decode_header(header) if store else caches.header
        if store:
            caches.catch_up(self.header, int(journal or 0))

    def batch(self) -> Batch:
        question, served, count = self._question, self._served, len(self._question.item)
        columns = {
            **question.columns,
            **{name: self._input(name, kind) for name, kind in served.inputs.items()},
        }
        further = served.needs.further
        candidates = Candidates(
            time=np.full(count, question.time),
            item=question.item,
            optional={name: columns[name] for name in RANKER_INPUTS if name in columns},
            groups={name: columns[name] for name, role in further.items() if role == "group"},
            features={name: columns[name] for name, role in further.items() if role != "group"},
        )
        user = int(keys_of([question.user])[0])
        return Batch.for_user(self._past(), candidates, LiveRates(self._caches, self._online), user)

    def _input(self, name: str, kind: Kind) -> np.ndarray:
        """From the request, else the tables of items and users, else the newest event that had it."""
        header, item = self.header, self._question.item
        column = self._question.columns.get(name)
        if column is not None and not np.count_nonzero(lacking(column, kind)):
            return column
        if name in header.of_items:
            column = _filled(column, self._caches.given(name, item, self._online), kind)
        if name in header.of_users or (name in USER_ATTRIBUTES and name in header.recorded):
            value = self._user.get(name, self._recent.traits.get(name, (0, None))[1])
            column = _filled(column, _repeated(value, kind, len(item)), kind)
            if value is not None:
                return column
        if name in header.recorded and name in attribute_kinds(header):
            column = self._with_told(name, kind, column)
        if (
            column is None
            and isinstance(self._served.ranker, ByColumn)
            and name in self._served.ranker.inputs
        ):
            raise InputError(
                f"'{self._served.ranker.name}' orders by '{name}' alone. Give it with each candidate."
            )
        column = _repeated(None, kind, len(item)) if column is None else column
        if count := np.count_nonzero(lacking(column, kind)):
            self.missing.append(name)
            if count == len(item) and self._online and name not in self._question.columns:
                self._absent.append(name)
        return column

    def warning(self) -> str | None:
        """What to send, if `batch` found an input nowhere, not even as null."""
        return _advice(tuple(self._absent)) if self._absent else None

    def _with_told(self, name: str, kind: Kind, column: np.ndarray | None) -> np.ndarray:
        item = self._question.item
        column = (_repeated(None, kind, len(item)) if column is None else column).copy()
        if len(rows := np.flatnonzero(lacking(column, kind))):
            column[rows] = self._caches.told(name, item[rows], self._online)
        return column

    def _past(self) -> Past:
        header, recent, memory = self.header, self._recent, self._served.needs.retention
        groups = header.groups
        events = Records.decode((self._sealed or b"") + recent.records, recent.groups).for_groups(len(groups))
        hidden = events.joined
        if header.oldest < header.horizon and (
            memory is None or self._question.time - memory < header.horizon
        ):
            hidden = hidden | ~events.alive(header.horizon)  # Whether or not they have been swept yet.
            if memory is not None:
                self.missing.append("expired events")
        if np.count_nonzero(hidden):
            events = events.take(np.flatnonzero(~hidden))
        reaches_archives = recent.hours and (memory is None or self._question.time - memory <= recent.floor)
        if reaches_archives and events[records.TIME].searchsorted(self._question.time) < MAX_EVENTS:
            self.missing.append("archived events")

        item, wanted = events[records.ITEM], self._served.past_inputs
        labels = {name: events[word] for word, name in enumerate(["category", *groups], records.CATEGORY)}
        for name in sorted(wanted - {"position"}):
            labels[name] = self._past_labels(
                name, labels.get(name, _repeated(None, "group", len(item))), item
            )
        if "position" in wanted and len(item) and np.isnan(events.position[-1]):
            positions = events.position[events.shown]
            self.missing += (
                ["position of past events"] if len(positions) and np.isnan(positions).all() else []
            )
        category = labels.pop("category")
        return Past(
            events[records.TIME],
            events[records.CLICK_TIME],
            events.shown,
            item,
            {"category": category, "position": events.position},
            labels,
        )

    def _past_labels(self, name: str, own: np.ndarray, item: np.ndarray) -> np.ndarray:
        """An event's own label, else its item's in the table, else its item's in this request."""
        header, question = self.header, self._question
        if np.count_nonzero(own) == len(own):
            return own
        if name in header.of_items:
            own = _filled(own, self._caches.given(name, item, self._online), "group")
        if name in question.columns and len(rows := np.flatnonzero(own == NO_KEY)):
            order = np.argsort(question.item)
            places = order[np.searchsorted(question.item[order], item[rows]) % len(order)]
            own = own.copy()
            own[rows] = np.where(question.item[places] == item[rows], question.columns[name][places], NO_KEY)
        if name not in header.of_items and name not in header.recorded and not own.all():
            self.missing.append(f"{name} of past events")
        return own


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
        elif name == "base_score":
            way = "with each candidate"
        else:
            way = "with each candidate, or once by PUT /items, put_items or --items"
        ways.setdefault(way, []).append(repr(name))
    advice = " ".join(f"Send {', '.join(group)} {way}." for way, group in ways.items())
    return f"Ranked without inputs that the model was trained with. {advice} Send null for what is unknown."
