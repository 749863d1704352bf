"""Keeping all of a person's events under one id, as links between ids arrive, and deleting a person.

`data.identities` defines which ids are one person. The record of an id that belongs to someone else names
that `person`, and holds no events. An event that was sent under such an id remembers it in the column
`ORIGIN`, so it can be moved again if the id turns out to be a shared device.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from wearout.data.identities import resolve_links
from wearout.data.labels import NO_KEY, keys_of
from wearout.data.schema import LABEL_KINDS, ExtraColumns
from wearout.serving.state import cells
from wearout.serving.state.assignments import assignments_key, join_assignments
from wearout.serving.state.history_writer import HistoryWriter
from wearout.serving.state.layout import MIN_TIME, user_key
from wearout.serving.state.records import ORIGIN, TIME, Incoming, Records
from wearout.serving.state.user_history import UserRecord, decode_labels, decode_user, encode_user
from wearout.serving.stores.base import ReadValues, Transaction

_MOST_TARGETS = 100
"""An id with this many links, such as a placeholder that all devices send, is shared whatever follows."""
_DELETED = " deleted "
"""With a number, it stands for a deleted user among a shared device's links. No id starts with a space."""


def under_people(events: Incoming, people: Mapping[str, str]) -> Incoming:
    """The events under their people's ids, given the person of each id that belongs to another."""
    origins = [user if user in people else None for user in events.user]
    users = [people.get(user, user) for user in events.user]
    return replace(events, user=users, columns={**events.columns, ORIGIN: origins})


def attributes_of_person(user: UserRecord, read: ReadValues) -> dict[str, Any]:
    """The attributes that tables and PUTs gave for a person. Those of their other ids fill the gaps."""
    others = (
        map(decode_user, read([user_key(member) for member in sorted(user.members)])) if user.members else ()
    )
    values: dict[str, Any] = {}
    for record in (user, *others):
        values = (record.attributes.values if record.attributes else {}) | values
    return values


class People:
    """Changes who is who within one transaction. Each method returns the changes to items' counts.

    Args:
        transaction: It watches every record that is read.
        columns: The store's `Header.record_columns`. To `link`, they must include `ORIGIN`.
    """

    def __init__(self, transaction: Transaction, columns: ExtraColumns):
        self._transaction, self._columns = transaction, columns
        self._users: dict[str, UserRecord] = {}

    def link(self, links: Sequence[tuple[str, str]], *, skip_deleted: bool) -> np.ndarray:
        """Add links from anonymous ids to user ids. `skip_deleted` passes over ids that were deleted."""
        self._read(each for link in links for each in link)
        changed = set()
        for source, target in links:
            own, other = self._users[source], self._users[target]
            if (
                source == target
                or source in other.linked_from
                or (skip_deleted and own.deleted_until > MIN_TIME)
            ):
                continue
            other.linked_from.append(source)
            if len(own.linked_to) < _MOST_TARGETS:
                own.linked_to.append(target)
                changed.add(source)

        # Only an id that leads to a new link can now belong to someone else.
        affected = self._leading_to(changed)
        edges = [(source, target) for source in affected for target in self._users[source].linked_to]
        self._read(target for _, target in edges)
        people = resolve_links(
            (source, target if target in affected else self._person(target)) for source, target in edges
        )
        moves = {
            id_: people.get(id_, id_) for id_ in sorted(affected) if people.get(id_, id_) != self._person(id_)
        }
        changes = self._move(moves)
        self._save()
        return changes

    def delete(self, user_id: str, now: int) -> np.ndarray:
        """Replace all of a person's ids by tombstones.

        The events of a device that the person shared go too, since some of them are the person's. The device
        keeps its other links, and stays shared.
        """
        self._read([user_id])
        person = self._person(user_id)
        erased = sorted(self._leading_to([person]))
        own = {person, *self._users[person].members}
        self._read(target for id_ in own for target in self._users[id_].linked_to)
        for record in self._users.values():
            record.linked_from = [source for source in record.linked_from if source not in own]

        # The newest event may be ahead of the clock, and a retry of it must be ignored too.
        until = max(
            now, *(max(self._users[id_].newest_time, self._users[id_].deleted_until) for id_ in erased)
        )
        events, _, _ = self._writer(erased).remove_all()
        for id_ in erased:
            old = self._users[id_]
            new = self._users[id_] = UserRecord(pages_written=old.pages_written, deleted_until=until)
            self._transaction.set(assignments_key(id_), None)
            if id_ not in own:
                new.person, new.members, new.linked_from = old.person, old.members, old.linked_from
                new.linked_to = [f"{_DELETED}{n}" if to in own else to for n, to in enumerate(old.linked_to)]
        self._save()
        return cells.counts_of(events, -1)

    def _move(self, moves: Mapping[str, str]) -> np.ndarray:
        """Give some ids another person, and take their events, reservations and arms along."""
        losers = sorted({self._person(id_) for id_ in moves})
        self._read([*losers, *moves.values()])
        self._transaction.get([assignments_key(id_) for id_ in {*moves, *moves.values()}])  # In one read.
        for id_, person in moves.items():
            record, before, after = self._users[id_], self._users[self._person(id_)], self._users[person]
            before.members = [member for member in before.members if member != id_]
            record.person = "" if person == id_ else person
            if record.person:
                after.members.append(id_)
                join_assignments(self._transaction, id_, person)
                after.reservations, record.reservations = [*after.reservations, *record.reservations], []

        events, loser, labels = self._writer(losers).remove_all()
        removed = cells.counts_of(events, -1)
        if not len(events):
            return removed
        texts = _label_texts(events, labels)
        origins = [
            origin or losers[place] for origin, place in zip(texts[ORIGIN], loser.tolist(), strict=True)
        ]
        self._read(origins)
        people = list(map(self._person, origins))
        texts[ORIGIN] = [
            None if origin == person else origin for origin, person in zip(origins, people, strict=True)
        ]
        events.fill(ORIGIN, keys_of(texts[ORIGIN]))

        winners, owner = np.unique(np.array(people, object), return_inverse=True)
        kept = events[TIME] > np.array([self._users[winner].deleted_until for winner in winners])[owner]
        if not kept.any():
            return removed
        labels_by_event = np.array(list(texts.values()), object).T[kept]
        added = self._writer(winners.tolist()).add(
            events.take(kept), owner[kept], labels_by_event, winners.tolist()
        )
        return np.concatenate((removed, added.count_changes))

    def _person(self, id_: str) -> str:
        return self._users[id_].person or id_

    def _leading_to(self, ids: Collection[str]) -> set[str]:
        """Some ids, and all whose links lead to one of them."""
        found, newest = set[str](), set(ids)
        while newest:
            self._read(newest)
            found |= newest
            newest = {source for id_ in newest for source in self._users[id_].linked_from} - found
        return found

    def _read(self, ids: Iterable[str]) -> None:
        if unread := [id_ for id_ in dict.fromkeys(ids) if id_ not in self._users]:
            values = self._transaction.get(list(map(user_key, unread)))
            self._users.update(zip(unread, map(decode_user, values), strict=True))

    def _writer(self, ids: Sequence[str]) -> HistoryWriter:
        records = [self._users[id_] for id_ in ids]
        return HistoryWriter(self._transaction, self._columns, list(map(user_key, ids)), records)

    def _save(self) -> None:
        for id_, user in self._users.items():
            self._transaction.set(user_key(id_), encode_user(user))


def _label_texts(events: Records, labels: bytes) -> dict[str, list[str | None]]:
    """The text of each label of the events, by column."""
    keys, texts = decode_labels(labels)
    text_of = dict(zip(keys.tolist(), texts, strict=True)) | {NO_KEY: None}
    columns = {name: events.column(name) for name, kind in events.kinds().items() if kind in LABEL_KINDS}
    return {
        name: list(map(text_of.get, column.tolist()))
        for name, column in columns.items()
        if column is not None
    }
