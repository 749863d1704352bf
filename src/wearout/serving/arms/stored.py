"""A store's record of the shares that experiments have had, and reading an experiment back."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import polars as pl
from xxhash import xxh3_64_intdigest

from wearout.serving.state.assignments import UserAssignments, decode_assignments
from wearout.serving.state.layout import ASSIGNMENTS, SHARED
from wearout.serving.state.state import batched
from wearout.serving.stores.base import Store

SPLITS = SHARED + b"experiment-splits"
"""The key of the store's `TrafficSplit`s, as JSON. The one that was started last comes last."""
_KEYS_AT_ONCE = 1024


class TrafficSplit(msgspec.Struct, frozen=True):
    """An experiment's arms, with their shares of new users."""

    experiment: str
    shares: dict[str, float]
    started: int
    """When a server last changed over to it, in microseconds."""

    @property
    def id(self) -> int:
        return xxh3_64_intdigest(msgspec.msgpack.encode([self.experiment, self.shares], order="sorted"))


def decode_splits(value: bytes | None) -> list[TrafficSplit]:
    return msgspec.json.decode(value or b"[]", type=list[TrafficSplit])


def all_assignments(store: Store) -> Iterator[UserAssignments]:
    """Every assigned user, at least once. The store may be in use meanwhile."""
    for keys in batched(store.keys(ASSIGNMENTS), _KEYS_AT_ONCE):
        yield from (decode_assignments(value) for value in store.read(keys, patient=True) if value)


@dataclass(frozen=True, eq=False)
class StoredExperiment:
    """The last experiment that was run on a store."""

    arms: list[str]
    """In the order in which they were configured."""
    table: pl.DataFrame
    """Each user's `user_id`, `arm`, `timestamp` and `period`, which is an index into `shares`."""
    shares: list[dict[str, float]]
    end: int | None
    """When a server went on with one arm alone, if one has."""


def stored_experiment(store: Store) -> StoredExperiment | None:
    """Read the last experiment with several arms, or return None if the store has had none.

    It covers the arms that were configured last, and the users who could have been assigned to at least two
    of them.
    """
    splits = decode_splits(store.read([SPLITS], patient=True)[0])
    last = max((place for place, split in enumerate(splits) if len(split.shares) > 1), default=None)
    if last is None:
        return None
    experiment, arms = splits[last].experiment, list(splits[last].shares)
    shares = {
        split.id: {arm: split.shares.get(arm, 0.0) for arm in arms}
        for split in splits
        if split.experiment == experiment and sum(split.shares.get(arm, 0) > 0 for arm in arms) > 1
    }
    periods = {split_id: period for period, split_id in enumerate(shares)}
    rows = (
        (user.user_id, own.arm, own.time, periods[own.split])
        for user in all_assignments(store)
        if (own := user.current(experiment, arms)) and own.split in periods
    )
    schema = {"user_id": pl.String, "arm": pl.String, "timestamp": pl.Int64, "period": pl.Int64}
    table = pl.DataFrame(rows, schema, orient="row")
    end = splits[last + 1].started if last + 1 < len(splits) else None
    return StoredExperiment(arms, table, list(shares.values()), end)
