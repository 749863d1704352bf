"""What was read: the counts of `wearout check`, and the notes that every command prints."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np

from wearout.data.labels import Labels
from wearout.data.log import Layout, Log
from wearout.io.sources.table import listed
from wearout.runtime.progress import notes

_WITHOUT = {
    "category": "category fatigue",
    "position": "the adjustment for display position",
    "published": "items' true age",
}


@dataclass(frozen=True)
class Summary:
    """Counts of showings after merging. History, and clicks with no showing, are only in `set_aside`."""

    layout: Layout
    rows: int
    users: int
    items: int
    impressions: int
    clicks: int
    start: str | None
    """ISO 8601, UTC."""
    end: str | None
    merged: Mapping[str, int]
    set_aside: Mapping[str, int]
    columns: Mapping[str, str]
    """Our name -> the user's."""


def summarise(log: Log) -> Summary:
    rows = slice(None) if log.shown.all() else log.shown
    time = log.time[rows]
    return Summary(
        layout=log.layout,
        rows=len(time),
        users=_distinct(log.user[rows]),
        items=_distinct(log.item[rows]),
        impressions=len(log.list_offsets(rows)) - 1,
        clicks=int(log.clicked[rows].sum()),
        start=_iso(time.min()) if len(time) else None,
        end=_iso(time.max()) if len(time) else None,
        merged=dict(log.reading.merged),
        set_aside=dict(log.reading.set_aside),
        columns=dict(log.reading.mapping),
    )


def tell(log: Log, purpose: str) -> None:
    """Note the column mapping, and what the log's gaps switch off. Lost rows are a warning."""
    reading = log.reading
    columns = (ours if ours == theirs else f"{ours}={theirs}" for ours, theirs in reading.mapping.items())
    notes.info("Columns of the %s: %s", purpose, ", ".join(columns))
    if purpose == "log":
        if reading.unread:
            notes.info("Not read: %s.", listed(reading.unread))
        if log.layout == "clicks":
            way_out = " If a column does, name it with --column clicked=NAME or --column event=NAME."
            notes.info(
                "Every row is taken as a click: nothing records what was shown and ignored.%s",
                way_out if reading.unread else "",
            )
        elif not log.shown.any():
            notes.info("These clicks have no showings. To read them as a log of clicks only: --column event=")
        for name, use in _WITHOUT.items():
            if name not in log.columns and (log.has_non_clicks or name == "category"):
                notes.info("No %s column, so %s is left out.", name, use)
    if unreadable := reading.set_aside.get("unreadable rows"):
        notes.warning("Set aside %s unreadable rows.", f"{unreadable:,}")
    aside = [
        f"{count:,} {reason}" for reason, count in reading.set_aside.items() if reason.endswith("events")
    ]
    if aside and purpose != "candidates":
        notes.info("Neither showings nor clicks, so set aside: %s.", ", ".join(aside))
    if labelled := [name for name, column in log.features.items() if isinstance(column, Labels)]:
        notes.info("Read as labels, not numbers: %s.", ", ".join(labelled))
    for note in reading.notes:
        notes.info("%s", note)


def _distinct(labels: Labels) -> int:
    return int(np.count_nonzero(np.bincount(labels.codes)))


def _iso(microseconds: int) -> str:
    return (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(microseconds))).isoformat()
