"""How a store holds the arms of experiments that a person was assigned to."""

from collections.abc import Collection, Iterable

import msgspec

from wearout.serving.state.layout import ASSIGNMENTS, user_key
from wearout.serving.stores.base import Transaction

_MOST_ASSIGNMENTS, _MOST_OTHER_IDS = 32, 100


class StoredAssignment(msgspec.Struct, array_like=True, gc=False):
    """One assignment to one arm."""

    experiment: str
    arm: str
    time: int
    """In microseconds."""
    split: int
    """The `id` of the `TrafficSplit` that was in force."""


class UserAssignments(msgspec.Struct, array_like=True, gc=False):
    """A person's assignments, oldest first. A person is assigned again once their arm has been removed."""

    user_id: str = ""
    assignments: list[StoredAssignment] = []
    other_ids: list[str] = []
    """The person's anonymous ids, which have no assignments of their own."""

    def current(self, experiment: str, arms: Collection[str]) -> StoredAssignment | None:
        """The first assignment to one of an experiment's present arms."""
        return next((a for a in self.assignments if a.experiment == experiment and a.arm in arms), None)


_decode = msgspec.msgpack.Decoder(UserAssignments).decode


def assignments_key(user_id: str) -> bytes:
    return user_key(user_id, ASSIGNMENTS)


def decode_assignments(value: bytes | None) -> UserAssignments:
    return _decode(value) if value else UserAssignments()


def add_assignments(
    transaction: Transaction, person: str, new: Iterable[StoredAssignment], other_ids: Iterable[str]
) -> None:
    """Give a person further assignments and ids. Nothing is stored for one who has never been assigned."""
    key = assignments_key(person)
    old = decode_assignments(_value_of(transaction, key))
    if assignments := sorted([*old.assignments, *new], key=lambda assignment: assignment.time):
        ids = list(dict.fromkeys([*old.other_ids, *other_ids]))[-_MOST_OTHER_IDS:]
        transaction.set(
            key, msgspec.msgpack.encode(UserAssignments(person, assignments[-_MOST_ASSIGNMENTS:], ids))
        )


def join_assignments(transaction: Transaction, user_id: str, person: str) -> None:
    """Move an id's assignments to its person, whose arm is then the one that was assigned first."""
    key = assignments_key(user_id)
    own = decode_assignments(_value_of(transaction, key))
    transaction.set(key, None)
    add_assignments(transaction, person, own.assignments, [user_id, *own.other_ids])


def _value_of(transaction: Transaction, key: bytes) -> bytes | None:
    """A key's value, including what the transaction itself has written."""
    if key not in transaction.watched:
        transaction.get([key])
    return transaction.writes.get(key, transaction.watched[key])
