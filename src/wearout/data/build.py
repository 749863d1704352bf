"""Building a `Log` from typed frames, wherever those came from.

A typed frame has our column names: `user_id`, `item_id` and other labels as integers or text, which may be
categorical; `timestamp`, `click_time` (`NEVER` without a click) and `published` as Int64 microseconds;
numbers and outcomes as Float32; `viewed` as a Boolean; and, where some rows are not impressions, `shown` and
`history` as Booleans. Only an outcome's own event may lack an `item_id`.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import polars as pl

from wearout.data.attributes import column_of, with_columns
from wearout.data.labels import Labels
from wearout.data.log import NEVER, Column, Layout, Log, ReadReport
from wearout.data.merge import Events, Merged, event_order, merge_events
from wearout.data.ordering import gather, sort_order
from wearout.data.schema import OUTCOMES
from wearout.data.viewed import count_views
from wearout.runtime.threads import in_threads

NEVER_VIEWED, LONE_OUTCOMES = "rows that were never viewed", "outcomes with no impression"
"""Keys of `set_aside`."""


def stack(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """One frame from batches. A column that some lack is null there; integers beside text become text."""
    return pl.concat(frames, how="diagonal_relaxed", rechunk=False)


class Compactor:
    """Makes each batch's text categorical as it arrives, so that it is held only once."""

    def __init__(self) -> None:
        self._kinds = defaultdict[str, pl.Categorical](lambda: pl.Categorical(pl.Categories.random()))

    def __call__(self, frame: pl.DataFrame, also: Container[str] = ()) -> pl.DataFrame:
        """The frame with its text columns, and those named in `also`, as categories."""
        changing = [name for name, kind in frame.schema.items() if kind == pl.String or name in also]
        return frame.with_columns(pl.col(name).cast(pl.String).cast(self._kinds[name]) for name in changing)

    def stack(self, compacted: Sequence[pl.DataFrame]) -> pl.DataFrame:
        """Like `stack`. With no batches, the frame has no columns."""
        columns = [column for frame in compacted for column in frame.schema.items()]
        texts = {name: kind for name, kind in columns if isinstance(kind, pl.Categorical | pl.Enum)}
        mixed = {name for name, kind in columns if texts.get(name, kind) != kind}
        return stack(self(frame, mixed) for frame in compacted) if compacted else pl.DataFrame()


def stack_compactly(frames: Iterable[pl.DataFrame]) -> pl.DataFrame:
    """Like `stack`, with text as categories."""
    compact = Compactor()
    return compact.stack([compact(frame) for frame in frames])


def build_log(
    frame: pl.DataFrame,
    layout: Layout,
    groups: Iterable[str] = (),
    by: Iterable[str] = (),
    outcomes: Iterable[str] = (),
    view_counts: Counter[str] | None = None,
    *,
    raw: bool = False,
    all_outcomes: bool = False,
) -> Log:
    """Sort and merge the rows of a typed frame, which is emptied along the way to save memory.

    Columns that are not in the schema, `groups`, `by` or `outcomes` are features. Rows that were never viewed
    and outcomes that have no impression are left out. `view_counts` is updated with `count_views`.

    With `all_outcomes`, an outcome that has no impression stays as a row, which may have no item.
    `raw` events are sorted, but none is merged or left out: in a store, they may yet meet other events.
    """
    count, has_separate_events = len(frame), "shown" in frame.columns

    def pop(name: str, missing: int | bool) -> np.ndarray:
        if name not in frame.columns:
            return np.full(count, missing)
        column = frame.drop_in_place(name)
        return (column.fill_null(missing) if column.has_nulls() else column).to_numpy()

    history = pop("history", False) if "history" in frame.columns else None
    viewed = pop("viewed", True) if frame.schema.get("viewed") == pl.Boolean else None
    time, click_time, shown = pop("timestamp", NEVER), pop("click_time", NEVER), pop("shown", True)
    labels = [name for name in ("user_id", "item_id", "impression_id") if name in frame.columns]
    ids = dict(zip(labels, in_threads(Labels.encode, map(frame.drop_in_place, labels)), strict=True))
    columns = {name: column_of(frame.drop_in_place(name)) for name in frame.columns}
    user, item, impression = ids["user_id"], ids["item_id"], ids.get("impression_id")

    position = columns.get("position")
    assert not isinstance(position, Labels)
    events = Events(
        time, item.codes, click_time, shown, None if impression is None else impression.codes + 1,
        position, user.codes, history, viewed, item.codes < 0 if outcomes else None,
    )  # fmt: skip
    merged = _unmerged(events) if raw or layout == "candidates" else merge_events(events)
    rows, reading = merged.rows, _report(events, merged)
    viewed = None if viewed is None else merged.viewed(events)
    del events, position, click_time
    amounts, outcome_times = {}, {}
    for name in outcomes:
        given = columns.get(name) if name in OUTCOMES else columns.pop(name, None)
        given = np.zeros(count, np.float32) if given is None else cast(np.ndarray, given)
        amounts[name], happened = merged.outcome(given, time)
        if has_separate_events:
            outcome_times[name] = happened
    for name in columns:
        columns[name] = _attribute(merged, columns[name], outcome=name in OUTCOMES)

    def ordered(labels: Labels) -> Labels:
        return Labels(gather(labels.codes, rows), labels.vocabulary)

    log = Log(
        layout, ordered(user), ordered(item), gather(time, rows), merged.click_time,
        shown[: len(rows)] if shown.all() else gather(shown, rows), rows,
        None if impression is None else ordered(impression),
        outcomes=amounts, outcome_times=outcome_times, reading=reading,
    )  # fmt: skip
    log = with_columns(log, columns, set(groups), set(by))
    del columns, merged
    if viewed is not None and view_counts is not None:
        view_counts.update(count_views(log, viewed))
    if raw:
        return replace(log, viewed=viewed, outcome_times={})
    if viewed is not None:
        log = _keeping(log, viewed, NEVER_VIEWED)
    return _keeping(log, log.shown | log.clicked, LONE_OUTCOMES) if amounts and not all_outcomes else log


def _keeping(log: Log, rows: np.ndarray, reason: str) -> Log:
    """The masked rows, with the others counted as set aside for `reason`."""
    if rows.all():
        return log
    set_aside = {**log.reading.set_aside, reason: len(rows) - int(rows.sum())}
    return replace(log.take(rows), reading=replace(log.reading, set_aside=set_aside))


def spread_ties(log: Log) -> Log:
    """Move a user's simultaneous events a microsecond apart, in file order. Slates with an id stay whole."""
    if not len(log):
        return log
    slates = np.arange(len(log) + 1)
    if log.impression is not None:
        slates = np.union1d(log.slate_offsets(), np.flatnonzero(log.impression.codes < 0))
    user, time = log.user.codes[slates[:-1]], log.time[slates[:-1]]
    order = sort_order(user, time, np.minimum.reduceat(log.source_row, slates[:-1]))
    # Each slate moves to at least a microsecond after the one before: a running maximum of time minus rank.
    steps = pl.DataFrame({"user": user, "slack": time - np.arange(len(time))})
    slack = steps.select(pl.col("slack").cum_max().over("user"))["slack"].to_numpy()
    time[order] = slack + np.arange(len(time))
    spread = np.repeat(time, np.diff(slates))
    outcome_times = {name: np.maximum(times, spread) for name, times in log.outcome_times.items()}
    log = replace(
        log, time=spread, click_time=np.maximum(log.click_time, spread), outcome_times=outcome_times
    )
    return log.take(sort_order(log.user.codes, spread))


def with_outcome_events(log: Log) -> Log:
    """Undo the joining of outcome events: each outcome with a time of its own becomes a row, at the end."""
    plain, rows, times, names = replace(log, outcome_times={}), [np.arange(len(log))], [log.time], [""]
    for name, happened in log.outcome_times.items():
        rows.append(np.flatnonzero(happened != plain.outcome_time(name)))
        times.append(happened[rows[-1]])
        names.append(name)
    reports = np.repeat(names, list(map(len, rows)))
    if len(reports) == len(log):
        return plain
    plain, is_original = plain.take(np.concatenate(rows)), reports == ""
    outcomes = {name: values * (is_original | (reports == name)) for name, values in plain.outcomes.items()}
    for name, moved in zip(names[1:], rows[1:], strict=True):
        outcomes[name][moved] = 0
    click_time, shown = np.where(is_original, plain.click_time, NEVER), plain.shown & is_original
    return replace(plain, time=np.concatenate(times), click_time=click_time, shown=shown, outcomes=outcomes)


def _unmerged(events: Events) -> Merged:
    """The events in order, with no copies and no clicks folded away."""
    rows = event_order(events)
    none = rows[:0]
    return Merged(rows, events.click_time[rows], copies=none, originals=none, clicks=none, targets=none)


def _attribute(merged: Merged, column: Column, *, outcome: bool) -> Column:
    """`Merged.attribute` for a column of any kind."""
    if isinstance(column, Labels):
        return Labels(merged.attribute(column.codes), column.vocabulary)
    if column.dtype.kind == "i":  # A time: the earliest wins, and `NEVER` loses.
        return -merged.attribute(-column)
    return merged.attribute(column, outcome=outcome)


def _report(events: Events, merged: Merged) -> ReadReport:
    lone_clicks = merged.rows[:0]
    if not events.shown.all():
        lone_clicks = merged.rows[~events.shown[merged.rows] & (merged.click_time != NEVER)]
    joined_outcomes = int((events.click_time[merged.clicks] == NEVER).sum())
    history, repeated = (
        0 if events.history is None else int(events.history[rows].sum())
        for rows in (lone_clicks, merged.clicks)
    )
    folded = {
        "duplicates": len(merged.copies) + repeated,
        "clicks joined to their showing": len(merged.clicks) - repeated - joined_outcomes,
        "outcomes joined to their impression": joined_outcomes,
    }
    aside = {"clicks with no showing": len(lone_clicks) - history, "history": history}
    return ReadReport(
        merged={reason: count for reason, count in folded.items() if count},
        set_aside={reason: count for reason, count in aside.items() if count},
    )
