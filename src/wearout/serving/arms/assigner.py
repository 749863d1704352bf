"""Assigning users to arms, so that each user keeps their arm and the store records it."""

import math
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

import msgspec
from xxhash import xxh3_64_intdigest

from wearout.runtime.progress import notes
from wearout.serving.arms.stored import SPLITS, TrafficSplit, all_assignments, decode_splits
from wearout.serving.ingest import now
from wearout.serving.state.assignments import (
    StoredAssignment,
    UserAssignments,
    add_assignments,
    assignments_key,
    decode_assignments,
)
from wearout.serving.state.layout import user_key
from wearout.serving.state.user_history import decode_user
from wearout.serving.stores.base import Store, StoreUnavailable, Transaction

_SECOND = 1_000_000
_MOST_UNSAVED, _USERS_PER_COMMIT = 500_000, 200
_MOST_REMEMBERED = 2_000_000
_SECONDS_TO_WAIT_AT_START = 5


class ArmAssigner:
    """Says which arm a user is in. It is safe to share between threads.

    A new user's arm is a hash of their id, so all processes agree on it without asking each other. `save`
    then records it, and from that moment the record decides, whatever the shares become.

    Args:
        store: Where assignments are recorded.
        experiment: The experiment's name. Another name gives other, independent assignments.
        shares: Each arm's share of new users. They add up to 1.
    """

    def __init__(self, store: Store, experiment: str, shares: Mapping[str, float]):
        self._store, self._split = store, TrafficSplit(experiment, dict(shares), now())
        self._split_id = self._split.id
        self._unsaved: dict[str, tuple[int, int]] = {}
        """For each newly assigned user, the time of the assignment and the server's clock at that moment."""
        self._remembered: dict[int, str] = {}
        """For use during an outage: by a hash of the id, the arms that differ from a new user's."""
        self._saving, self._closing = threading.Lock(), threading.Event()
        self._loader = threading.Thread(target=self._remember_all, daemon=True)
        store.update(self._start_split, frees_space=True)
        if len(shares) > 1:
            self._loader.start()
            self._loader.join(_SECONDS_TO_WAIT_AT_START)

    @property
    def has_unsaved(self) -> bool:
        return bool(self._unsaved)

    def assign(self, user_id: str, time: int) -> str:
        """The user's arm. A user who has none is assigned as of `time`, which the next `save` records."""
        if len(self._split.shares) == 1:
            return next(iter(self._split.shares))
        try:
            person, user = self._read(user_id)
        except StoreUnavailable:
            self._note_unsaved(user_id, time)
            return self._remembered.get(_hash(user_id)) or self._draw(user_id, 0)
        if self._current(user) is None:
            self._note_unsaved(person, time)
        return self._remember(user_id, self._arm_of(person, user))

    def save(self) -> None:
        """Record the new assignments. After `StoreUnavailable`, they wait for the next call."""
        with self._saving:
            unsaved = iter(self._unsaved.copy().items())
            while part := dict(islice(unsaved, _USERS_PER_COMMIT)):
                # No fsync is needed: a power cut cannot undo this commit and keep the user's later events.
                self._store.update(partial(self._write, part), durable=False)
                for user_id in part:
                    del self._unsaved[user_id]

    def close(self) -> None:
        """Record the last assignments, if the store allows it."""
        self._closing.set()
        if self._loader.is_alive():
            self._loader.join()
        try:
            self.save()
        except StoreUnavailable as error:
            notes.warning(f"{error} {len(self._unsaved):,} users are recorded at their next rank instead.")

    def _read(self, user_id: str) -> tuple[str, UserAssignments]:
        """The person whom an id belongs to, and their assignments."""
        if value := self._store.read([assignments_key(user_id)])[0]:
            return user_id, decode_assignments(value)
        if person := decode_user(self._store.read([user_key(user_id)])[0]).person:
            return person, decode_assignments(self._store.read([assignments_key(person)])[0])
        return user_id, UserAssignments()

    def _current(self, user: UserAssignments) -> StoredAssignment | None:
        return user.current(self._split.experiment, self._split.shares)

    def _arm_of(self, user_id: str, user: UserAssignments) -> str:
        if current := self._current(user):
            return current.arm
        # Users whose arm was removed need a fresh draw. The one that put them there would favour some arms.
        return self._draw(user_id, sum(own.experiment == self._split.experiment for own in user.assignments))

    def _draw(self, user_id: str, attempt: int) -> str:
        """Weighted rendezvous hashing: when the shares change, as few users as possible draw another arm."""

        def waiting_time(arm: str) -> float:
            uniform = (_hash(f"{self._split.experiment}\0{attempt}\0{arm}\0{user_id}") + 1) / 2**64
            return -math.log(uniform) / self._split.shares[arm]

        return min((arm for arm, share in self._split.shares.items() if share), key=waiting_time)

    def _remember(self, user_id: str, arm: str) -> str:
        if arm == self._draw(user_id, 0):
            self._remembered.pop(_hash(user_id), None)
        elif len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[_hash(user_id)] = arm
        return arm

    def _remember_all(self) -> None:
        with suppress(StoreUnavailable):  # The others are remembered at their next rank.
            for user in all_assignments(self._store):
                if self._closing.is_set():
                    return
                arm = self._arm_of(user.user_id, user)
                for user_id in (user.user_id, *user.other_ids):
                    self._remember(user_id, arm)

    def _note_unsaved(self, user_id: str, time: int) -> None:
        if len(self._unsaved) < _MOST_UNSAVED:
            # Clients often report whole seconds, and the first slate must not seem to precede the assignment.
            clock = now()
            self._unsaved.setdefault(user_id, (min(time, clock) // _SECOND * _SECOND, clock))

    def _start_split(self, transaction: Transaction) -> None:
        splits = decode_splits(transaction.get([SPLITS])[0])
        if not splits or splits[-1].id != self._split_id:
            splits = [*(split for split in splits if split.id != self._split_id), self._split]
            transaction.set(SPLITS, msgspec.json.encode(splits))

    def _write(self, unsaved: Mapping[str, tuple[int, int]], transaction: Transaction) -> None:
        if all(split.id != self._split_id for split in decode_splits(transaction.peek([SPLITS])[0])):
            self._start_split(transaction)  # The store has been emptied since.
        stored = map(decode_assignments, transaction.get(list(map(assignments_key, unsaved))))
        records = map(decode_user, transaction.get(list(map(user_key, unsaved))))
        for (user_id, (time, clock)), user, record in zip(unsaved.items(), stored, records, strict=True):
            # Since the rank, the user may have been assigned elsewhere, deleted, or joined to a person.
            if self._current(user) is None and record.deleted_until < clock:
                # A rank with an old timestamp must not put this assignment before one that it follows.
                since = max([time, *(earlier.time for earlier in user.assignments)])
                new = StoredAssignment(
                    self._split.experiment, self._arm_of(user_id, user), since, self._split_id
                )
                other_ids = [user_id] if record.person else record.members
                add_assignments(transaction, record.person or user_id, [new], other_ids)


def _hash(text: str) -> int:
    return xxh3_64_intdigest(text.encode())
