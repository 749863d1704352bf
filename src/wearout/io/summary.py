"""What was read: the counts of `wearout check`, and the notes that every command prints."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from wearout.data.attributes import has_own_similar
from wearout.data.build import LONE_OUTCOMES, NEVER_VIEWED
from wearout.data.labels import Labels
from wearout.data.log import Layout, Log
from wearout.io.sources.table import listed
from wearout.runtime.progress import notes

STRAYS = "rows with a timestamp years from the rest"
"""Their key in `set_aside`."""

_NEEDED_FOR = {
    "category": "category fatigue",
    "position": "the adjustment for display position",
    "published": "items' true age",
}


@dataclass(frozen=True)
class Summary:
    """The counts that `wearout check` prints.

    `rows` counts impressions after merging, and `impressions` counts slates. A data set's history, and clicks
    with no impression, are counted only in `set_aside`.
    """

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
        impressions=len(log.slate_offsets(rows)) - 1,
        clicks=int(log.clicked[rows].sum()),
        start=_iso(time.min()) if len(time) else None,
        end=_iso(time.max()) if len(time) else None,
        merged=dict(log.reading.merged),
        set_aside=dict(log.reading.set_aside),
        columns=dict(log.reading.mapping),
    )


def announce(log: Log, purpose: str) -> None:
    """Log how a source was read.

    What changes the meaning of the data is a warning, because Python's default logging hides INFO.
    """
    reading = log.reading
    columns = (name if name == own else f"{name}={own}" for name, own in reading.mapping.items())
    notes.info("Columns of the %s: %s", purpose, ", ".join(columns))
    if purpose == "log":
        if reading.unread:
            notes.info("Not read: %s.", listed(reading.unread))
        for name, use in _NEEDED_FOR.items():
            if name not in log.columns and (log.has_non_clicks or name == "category"):
                notes.info("No %s column, so %s is left out.", name, use)
        if not log.shown.any():
            notes.warning(
                "These clicks have no impressions. To read them as a log of clicks only: --column event="
            )
    if log.layout == "clicks":
        notes.warning(
            "Every row is taken as a click: nothing records what was shown and ignored.%s",
            " If a column does, name it with --column clicked=NAME or --column event=NAME."
            if reading.unread
            else "",
        )
    if purpose == "log" and (embeddings := log.embeddings) is not None and not has_own_similar(log):
        notes.info(
            "%s of %s embedded items have a near-duplicate, at a cosine similarity of %s or more.",
            f"{embeddings.grouped_items:,}",
            f"{len(embeddings.keys):,}",
            embeddings.threshold,
        )
    for reason in ("unreadable rows", STRAYS, NEVER_VIEWED, LONE_OUTCOMES):
        if reason in reading.set_aside:
            notes.warning("Set aside %s %s.", f"{reading.set_aside[reason]:,}", reason)
    events = [
        f"{count:,} {reason}" for reason, count in reading.set_aside.items() if reason.endswith("events")
    ]
    if events and purpose != "candidates":
        notes.warning("Neither impressions nor clicks, so set aside: %s.", ", ".join(events))
    for note in reading.notes:
        notes.warning("%s", note)


def _distinct(labels: Labels) -> int:
    return int(np.count_nonzero(np.bincount(labels.codes)))


def _iso(microseconds: int) -> str:
    """ISO 8601 in UTC. A whole second has no fraction."""
    return str(np.datetime64(int(microseconds), "us")).removesuffix(".000000") + "+00:00"
