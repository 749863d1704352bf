"""Who was assigned to which arm of an A/B test, and when: read from a table, or given by a store."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from wearout.data.identities import as_people, people_of
from wearout.data.labels import keys_of
from wearout.data.log import DAY
from wearout.errors import InputError
from wearout.experiments.statistics import ALARM, sample_ratio_p_value
from wearout.io.column_parser import ColumnParser
from wearout.io.columns import map_columns
from wearout.io.opening import open_side
from wearout.io.options import ReadOptions
from wearout.io.sources.table import listed, quoted
from wearout.runtime.progress import notes

MOST_ARMS = 20

_OTHER_NAMES = {
    "arm": ("arm", "variant", "experiment_arm", "variation", "treatment", "group", "bucket"),
    "timestamp": (
        *("assigned_at", "assigned_time", "assignment_time", "assignment_timestamp", "assigned_on"),
        *("assignment_date", "assigned", "enrolled_at", "entered_at", "exposed_at", "first_exposure"),
    ),
}
_MOST_PERIODS = 200


@dataclass(frozen=True, eq=False)
class Assignments:
    """Everyone who was assigned to an arm. The arrays have one value for each user, by ascending key."""

    arms: list[str]
    user: np.ndarray
    """int64: the key of the user's id."""
    arm: np.ndarray
    """An index into `arms`."""
    time: np.ndarray | None
    """When the user was assigned, in microseconds, if that is known."""
    period: np.ndarray
    """Numbers the spans of time in which the arms' shares stayed the same."""
    shares: np.ndarray | None = None
    """[periods, arms]: each arm's share of the users assigned in each period. None for one period."""
    shares_are_planned: bool = False
    """Whether `shares` were recorded by the server, and not estimated from the assignments themselves."""
    in_several_arms: int = 0
    """How many users were assigned again, to another arm. Their first assignment counts."""

    @classmethod
    def of(
        cls,
        table: pl.DataFrame,
        plans: Sequence[Mapping[str, float]] = (),
        identities: pl.DataFrame | None = None,
    ) -> "Assignments":
        """Check a table of assignments.

        Args:
            table: `user_id` and `arm`, and optionally `timestamp` in microseconds. A row without an arm is
                ignored.
            plans: The arms' shares in each period, if they were recorded. The table then has a `period`.
            identities: The log's links between ids. A person counts once, under their first assignment.
        """
        table = table.drop_nulls("arm").cast({"user_id": pl.String, "arm": pl.String})
        arms = sorted(set(table["arm"].unique()).union(*plans))
        check_arms(arms)
        table, in_several_arms = _first_assignments(table)
        if identities is not None:
            table, joined_across_arms = _one_for_each_person(table, identities)
            in_several_arms += joined_across_arms
        keys = keys_of(table["user_id"])
        table = table[np.argsort(keys)]
        arm = table["arm"].cast(pl.Enum(arms)).to_physical().to_numpy().astype(np.int64)
        time = table["timestamp"].to_numpy() if "timestamp" in table.columns else None
        if plans:
            planned = np.array([[plan.get(name, 0.0) for name in arms] for plan in plans])
            period, shares = table["period"].to_numpy(), _as_shares(planned)
            return cls(arms, np.sort(keys), arm, time, period, shares, True, in_several_arms)
        period, estimated = _periods_of(arm, len(arms), time)
        return cls(arms, np.sort(keys), arm, time, period, estimated, False, in_several_arms)

    @property
    def periods(self) -> int:
        return 1 if self.shares is None else len(self.shares)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Where each user's key stands in the arrays, or -1."""
        places = np.searchsorted(self.user, keys)
        return np.where((places < len(self.user)) & (np.append(self.user, 0)[places] == keys), places, -1)

    def before(self, end: int) -> "Assignments":
        """Without the users who were assigned at `end` or later."""
        if self.time is None:
            return self
        kept = self.time < end
        return replace(
            self, user=self.user[kept], arm=self.arm[kept], time=self.time[kept], period=self.period[kept]
        )


def check_arms(names: Sequence[str]) -> None:
    """Refuse an `arm` column that cannot be an experiment's."""
    if not 2 <= len(names) <= MOST_ARMS:
        raise InputError(
            f"An A/B test needs 2 to {MOST_ARMS} arms, but the 'arm' column has {len(names):,}"
            f"{': ' + ', '.join(names[:3]) if names else ''}. Name the right one with --column arm=NAME."
        )


def read_assignments(source: Any, options: ReadOptions) -> pl.DataFrame:
    """Read files or a frame as the table that `Assignments.of` takes."""
    options = options.checked()
    mappings = {
        table: map_columns(
            table, ("user_id", "arm", "timestamp"), ("user_id", "arm"), options.columns, _OTHER_NAMES
        )
        for table in open_side(source, "users", options)
    }
    has_times = any("timestamp" in mapping for mapping in mappings.values())
    parser, frames = ColumnParser(mappings, options), []
    for table, mapping in mappings.items():
        if has_times and "timestamp" not in mapping:
            raise InputError(f"{table.name} has no 'assigned_at' column, but other files of assignments do.")
        if not has_times and (unread := [name for name in table.columns if name not in mapping.values()]):
            notes.warning(
                f"{table.name} has no 'assigned_at' column. If the time of assignment is among "
                f"{listed(unread)}, rename that column."
            )
        for batch in table.batches(list(mapping.values())):
            rows = parser.data_rows(table, batch)
            has_arm = parser.typed(table, rows, ["arm"], {})[0]["arm"].is_not_null()
            typed, readable = parser.typed(
                table, rows, list(mapping), {"user_id": True, "timestamp": has_arm}
            )
            frames.append(typed.filter(readable).cast({"user_id": pl.String, "arm": pl.String}))
    if parser.tally.first_fault:
        count = parser.tally.set_aside.total()
        notes.warning(f"Set aside {count:,} assignments, such as {parser.tally.first_fault}.")
    if not frames:
        raise InputError("The assignments have no rows. Give 'user_id' and 'arm' of everyone assigned.")
    return pl.concat(frames, how="vertical_relaxed")


def _first_assignments(table: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """Each user's first assignment, and the number of users who have had several arms."""
    if table["user_id"].n_unique() == len(table):
        return table, 0
    in_several = table.filter(pl.col("arm").n_unique().over("user_id") > 1)
    undecided = in_several
    if "timestamp" in table.columns:
        table = table.sort("timestamp")
        earliest = in_several.filter(pl.col("timestamp") == pl.min("timestamp").over("user_id"))
        undecided = earliest.filter(pl.col("arm").n_unique().over("user_id") > 1)
    if len(undecided):
        user = undecided["user_id"][0]
        raise InputError(
            f"The assignments put user {quoted(user)} in more than one arm at once: "
            f"{listed(sorted(set(undecided.filter(user_id=user)['arm'])))}. Keep the rows of one experiment."
        )
    return table.unique("user_id", keep="first"), in_several["user_id"].n_unique()


def _one_for_each_person(table: pl.DataFrame, identities: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """As `_first_assignments`, for ids of one person. Without times, the person's own id comes first."""
    table = table.with_columns(person=as_people(table["user_id"], people_of(identities)))
    in_several = table.filter(pl.col("arm").n_unique().over("person") > 1)["person"].n_unique()
    times = ["timestamp"] if "timestamp" in table.columns else []
    table = table.sort(*times, pl.col("user_id") != pl.col("person"), "user_id").unique(
        "person", keep="first"
    )
    return table.with_columns(user_id="person").drop("person"), in_several


def _periods_of(arm: np.ndarray, arms: int, time: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Each user's period, and the shares in each: one period, or one a day if the shares clearly changed.

    When a test is ramped up, early users are mostly in the control. They are the more active ones, and have
    been in the test for longer, so a comparison across periods would favour the control.
    """
    if time is not None and len(time):
        day = time // DAY - time.min() // DAY
        period = day // (day.max() // _MOST_PERIODS + 1)
        users = np.bincount(period * arms + arm, minlength=(period.max() + 1) * arms).reshape(-1, arms)
        if sample_ratio_p_value(users, _as_shares(users.sum(axis=0, keepdims=True))) < ALARM:
            return period, _as_shares(users)
    return np.zeros(len(arm), np.int64), None


def _as_shares(sizes: np.ndarray) -> np.ndarray:
    """Scale each row to add up to 1, unless it is all zeros."""
    totals = sizes.sum(axis=1, keepdims=True)
    return sizes / np.where(totals > 0, totals, 1)
