"""Turning the tables of a log into typed frames, batch by batch. `data.build` describes a typed frame."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import polars as pl

from wearout.data.clicks import UNSTATED, EventNames, click_times, event_name, is_placeholder
from wearout.data.identities import as_people
from wearout.data.log import NEVER, Layout
from wearout.data.scalars import FALSE, NULL_IDS
from wearout.data.schema import CLICK_EVENTS, OUTCOMES, RANKER_INPUTS, REQUIRED, SCHEMA, SHOWN_EVENTS
from wearout.errors import InputError
from wearout.io.column_parser import ColumnParser, ReadTally
from wearout.io.columns import map_columns
from wearout.io.formats import find_format
from wearout.io.options import ReadOptions
from wearout.io.sources.table import PLACE, Table, listed, quoted, read_ahead
from wearout.io.values import (
    as_text,
    integers_if_exact,
    null_unless,
    parse_flags,
    simplified,
    without_null_measures,
)

_MOST_EVENT_NAMES = 20


class LogParser:
    """Types the tables of one log, and decides which rows are impressions and which are clicked.

    In one process, run through `frames`. Across processes, each copy calls `frames_of` and `take_tally`, and
    the original is given the tallies in `finish`. Only then are `layout`, `tally` and `notes` final.

    Args:
        tables: The log's files or frames.
        options: How to read them.
        candidates: Whether the rows are to be ranked, so that no outcome is read.
        people: From `people_of`: the ids to replace in `user_id`.

    Attributes:
        mappings: For each table, the schema's name for a column -> the table's own.
        own_rows: For candidates: each frame's rows as the caller gave them.
        places: If it is set to a list, it collects the `PLACE` and `timestamp` of each frame's rows.
    """

    def __init__(
        self,
        tables: Sequence[Table],
        options: ReadOptions,
        *,
        candidates: bool = False,
        people: pl.DataFrame | None = None,
    ):
        self._options, self._format, self._candidates = options, find_format(options.format), candidates
        self._people, self._has_viewed = people, "viewed" not in options.extra_inputs
        self._outcomes = () if candidates else options.outcomes
        self._outcome_names = frozenset(map(event_name, options.outcomes))
        usual_events = EventNames(frozenset(self._format.shown_events), frozenset(self._format.click_events))
        self._events = usual_events.extended(options.shown_events, options.click_events)
        self.mappings = {table: self._mapping(table) for table in tables}
        self._columns = ColumnParser(self.mappings, options)
        self._layouts = self._table_layouts()
        self.layout: Layout = "candidates" if candidates else self._log_layout()
        self.own_rows: list[pl.DataFrame] = []
        self.places: list[pl.DataFrame] | None = None
        self.notes = [note for table in tables for note in table.notes]

    @property
    def tally(self) -> ReadTally:
        return self._columns.tally

    def frames(self) -> Iterator[pl.DataFrame]:
        for table in self.mappings:
            yield from self.frames_of(table, table.batches(self.wanted(table)))
        self.finish()

    def frames_of(self, table: Table, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Type some of a table's batches, which hold the columns `wanted`."""
        for batch in read_ahead(batches):
            frame = self._frame(table, self._columns.data_rows(table, batch))
            if self.places is not None:
                self.places.append(frame.select(PLACE, "timestamp"))
            yield frame.drop(PLACE)

    def wanted(self, table: Table) -> list[str]:
        """The table's columns that must be read."""
        return list(table.columns if self._candidates else dict.fromkeys(self.mappings[table].values()))

    def take_tally(self) -> ReadTally:
        """What was counted since the last call."""
        tally, self._columns.tally = self.tally, ReadTally()
        return tally

    def finish(self, tallies: Iterable[ReadTally] = ()) -> None:
        """Count events of unknown kinds, and refuse a log whose impressions or clicks may hide among them."""
        for tally in tallies:
            self.tally.add(tally)
        options, seen = self._options, self.tally.events
        has_shown = bool(
            seen.pop("", 0) or self._layouts.keys() - {"events"} or self._events.shown & seen.keys()
        )
        has_clicks = self._events.clicks & seen.keys() or any(
            "clicked" in own for own in self.mappings.values()
        )
        names_only_clicks = options.click_events and not options.shown_events
        clicks_only = not has_shown and (names_only_clicks or not self._events.shown)
        lacking = {}
        if not (has_shown or clicks_only or _names_the_usual(options.shown_events, SHOWN_EVENTS)):
            lacking["shown"] = "--shown-event NAME"
        if not (has_clicks or self._candidates or _names_the_usual(options.click_events, CLICK_EVENTS)):
            lacking["clicked"] = "--click-event NAME"

        by_count = sorted(seen, key=lambda name: (-seen[name], name))
        unknown = [name for name in by_count if name not in self._events and name not in self._outcome_names]
        if unknown and lacking:
            table = self._layouts["events"]
            found = ", ".join(f"{quoted(name)} ({seen[name]:,})" for name in by_count[:_MOST_EVENT_NAMES])
            raise InputError(
                f"{table.name}, column {quoted(self.mappings[table]['event'])}: no event is known to mean "
                f"{' or '.join(lacking)}. It holds {found}. Name yours with "
                f"{' and '.join(lacking.values())}, or ignore the column with --column event= "
                "(a public data set may need --format instead)."
            )
        for rank, name in enumerate(unknown):
            kind = quoted(name) if rank < _MOST_EVENT_NAMES else "other"
            self.tally.set_aside[f"{kind} events"] += seen[name]
        if self.layout == "events" and clicks_only:
            self.layout = "clicks"
            if unknown and self._events.shown:
                self.notes.append(
                    "No event means shown, so this is a log of clicks only; --shown-event names one."
                )

    def check_outcomes_occur(self) -> None:
        """After `finish`, refuse an `--outcome` that is neither a column nor an event."""
        for name in self._outcomes:
            if not (
                any(name in own for own in self.mappings.values()) or self.tally.events[event_name(name)]
            ):
                raise InputError(
                    f"--outcome {name} names no column or event of {self._layouts['events'].name}. "
                    f"Its events are {listed(sorted(self.tally.events))}."
                )

    def _mapping(self, table: Table) -> dict[str, str]:
        if table.role == "history":
            return map_columns(table, REQUIRED, REQUIRED, {}, self._format.columns)
        options, extra = self._options, self._options.extra_inputs
        wanted = [
            name for name in SCHEMA if not (self._candidates and name in OUTCOMES) and name != "embedding"
        ]
        wanted += [*extra, *options.outcomes]
        mapping = map_columns(table, dict.fromkeys(wanted), REQUIRED, options.columns, self._format.columns)
        later = [name for name in (*OUTCOMES, "event", *options.outcomes) if name not in extra]
        outcomes = {mapping[name]: name for name in later if name in mapping}
        for name in extra:
            if name in mapping and mapping[name] in outcomes:
                raise InputError(
                    f"{table.name}: {quoted(name)} is the outcome {outcomes[mapping[name]]}, which is "
                    "not known when items are ranked. Leave it out of --feature, --group and --by."
                )
        # An outcome that is called `score`, say, must not be taken for the base_score as well.
        unknowable = {mapping[name] for name in options.outcomes if name in mapping}
        return {
            name: own
            for name, own in mapping.items()
            if own not in unknowable or not (self._candidates or name in RANKER_INPUTS)
        }

    def _table_layouts(self) -> dict[Layout, Table]:
        """The layouts that occur, each with its first table."""
        layouts: dict[Layout, Table] = {}
        for table, mapping in self.mappings.items():
            if table.role != "history":
                has_outcome = "clicked" in mapping or "click_time" in mapping
                layouts.setdefault(
                    "events" if "event" in mapping else "rows" if has_outcome else "clicks", table
                )
        return layouts

    def _log_layout(self) -> Layout:
        if "clicks" not in self._layouts:
            return "events" if "events" in self._layouts else "rows"
        name = self._layouts["clicks"].name
        if other := self._layouts.get("rows") or self._layouts.get("events"):
            raise InputError(
                f"{other.name} tells impressions from clicks, but {name} has no clicked "
                "or event column. Add one, or leave the file out."
            )
        if self._options.shown_events or self._options.click_events:
            raise InputError(f"{name} has no event column. Name it with --column event=NAME.")
        if "viewed" in (mapping := self.mappings[self._layouts["clicks"]]) and self._has_viewed:
            raise InputError(
                f"{name} has {quoted(mapping['viewed'])}, but no clicked or event column. If it is the "
                f"click, give --column clicked={mapping['viewed']}. If all rows are clicks: --column viewed="
            )
        return "clicks"

    def _frame(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        mapping = self.mappings[table]
        batch = self._without_unsent(table, batch)
        is_click = pl.repeat(table.role == "history", len(batch), eager=True)
        is_impression = needs_clicked = ~is_click
        if "event" in mapping:
            batch, is_impression, is_click, needs_clicked = self._known_events(table, batch)
        is_shown = is_impression & ~self._is_unshown(table, batch) if "shown" in mapping else is_impression
        needed: dict[str, pl.Series | bool] = dict.fromkeys((*REQUIRED, "shown"), True)
        needed |= {"item_id": is_shown | is_click, "clicked": needs_clicked & is_shown}
        if self._has_viewed:
            needed["viewed"] = is_shown
        frame, readable = self._typed(table, batch, needed)
        if "event" in mapping and not self._candidates:
            frame = frame.with_columns(self._outcome_events(frame, batch[mapping["event"]]))
        frame = frame.with_columns(batch[PLACE]).filter(readable)
        if self._people is not None:
            frame = frame.with_columns(as_people(frame["user_id"], self._people))
        if self._candidates:
            given = [batch[name].filter(readable) for name in table.columns]
            self.own_rows.append(pl.DataFrame(list(map(_as_given, given)) if table.textual else given))
            return frame

        is_click, is_impression = is_click.filter(readable), is_impression.filter(readable)
        frame = frame.with_columns(click_time=self._click_times(frame, is_click, is_impression)).drop(
            "clicked", strict=False
        )
        if table.role == "history":
            frame = frame.with_columns(history=is_click)
        if "shown" not in mapping:
            return frame if is_impression.all() else frame.with_columns(shown=is_impression)
        has_outcome = (pl.col(name).fill_null(0) != 0 for name in self._outcomes if name in frame.columns)
        # Without an item, a row can only report an outcome.
        click_time = pl.when(pl.col("item_id").is_null()).then(NEVER).otherwise("click_time")
        happened = frame.with_columns(pl.col("shown") & is_impression, click_time=click_time).filter(
            pl.any_horizontal("shown", pl.col("click_time") != NEVER, *has_outcome)
        )
        self.tally.set_aside["rows neither shown nor clicked"] += len(frame) - len(happened)
        return happened

    def _typed(
        self, table: Table, batch: pl.DataFrame, needed: dict[str, pl.Series | bool]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """`ColumnParser.typed` for all columns but `event`, with `anonymous_id` where `user_id` is empty."""
        mapping, extra = self.mappings[table], self._options.extra_inputs
        names = [name for name in mapping if name not in ("event", "anonymous_id") or name in extra]
        if (
            "anonymous_id" not in mapping
            or "anonymous_id" in extra
            or not _lacks_id(batch[mapping["user_id"]]).any()
        ):
            return self._columns.typed(table, batch, names, needed)
        needed = needed | {"user_id": _lacks_id(batch[mapping["anonymous_id"]])}
        frame, readable = self._columns.typed(table, batch, [*names, "anonymous_id"], needed)
        user_id = pl.coalesce(pl.col("user_id", "anonymous_id").cast(pl.String))
        return frame.with_columns(user_id=user_id).drop("anonymous_id"), readable

    def _is_unshown(self, table: Table, batch: pl.DataFrame) -> pl.Series:
        return ~parse_flags(simplified(batch[self.mappings[table]["shown"]])).fill_null(True)

    def _without_unsent(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows whose item is one of `--nothing-sent`."""
        if not (words := self._options.nothing_sent):
            return batch
        items = as_text(simplified(batch[self.mappings[table]["item_id"]])).str.strip_chars().fill_null("")
        unsent = items.str.replace(r"^(-?[0-9]+)\.0+$", "$1").is_in(
            [*words, *(NULL_IDS if "" in words else ())]
        )
        self.tally.set_aside["rows where nothing was sent"] += int(unsent.sum())
        return batch.filter(~unsent)

    def _outcome_events(self, frame: pl.DataFrame, events: pl.Series) -> Iterator[pl.Series]:
        """Each outcome's column, with 1 for an event of that name which gives no value of its own."""
        events = as_text(simplified(events))
        spellings = events.unique().drop_nulls() if self._outcomes else ()
        for name in self._outcomes:
            is_named = events.is_in([each for each in spellings if event_name(each) == event_name(name)])
            ones = null_unless(is_named.cast(pl.Float32), is_named).alias(name)
            yield frame[name].fill_null(ones) if name in frame.columns else ones

    def _click_times(self, frame: pl.DataFrame, is_click: pl.Series, is_impression: pl.Series) -> np.ndarray:
        time, given = frame["timestamp"].to_numpy(), None
        clicked = np.full(len(frame), 1 if self.layout == "clicks" else UNSTATED, np.int8)
        if "clicked" in frame.columns:
            clicked = frame["clicked"].cast(pl.Int8).fill_null(UNSTATED).to_numpy()
        if "click_time" in frame.columns:
            given = frame["click_time"].fill_null(NEVER).to_numpy()
            known = (given > 0) & (given != NEVER)
            self.tally.far_click_times += int(is_placeholder(given[known], time[known]).sum())
        return click_times(time, given, np.where(is_impression.to_numpy(), clicked, is_click.to_numpy()))

    def _known_events(
        self, table: Table, batch: pl.DataFrame
    ) -> tuple[pl.DataFrame, pl.Series, pl.Series, pl.Series]:
        """Keep the impressions, clicks and outcomes of a batch; of candidates, only the impressions.

        Returns those rows, and masks of the impressions, of the clicks and of the rows that name no event.
        Such a row is an impression in the row layout, so it needs `clicked`.
        """
        mapping = self.mappings[table]
        events = as_text(simplified(batch[mapping["event"]])).fill_null("").alias("event")
        spellings = events.unique()
        shown, clicks, outcomes, unnamed = (
            events.is_in([event for event in spellings if event_name(event) in names])
            for names in (self._events.shown, self._events.clicks, self._outcome_names, {""})
        )
        # An event of any kind may carry an outcome's value, as a purchase carries its revenue.
        carries = pl.repeat(False, len(batch), eager=True)
        for name in filter(mapping.__contains__, self._outcomes):
            values = without_null_measures(as_text(simplified(batch[mapping[name]])))
            carries |= ~values.str.contains(FALSE).fill_null(True)
        carries &= ~(shown | clicks | outcomes | unnamed)
        takes_unnamed = "clicked" in mapping or self._candidates
        for event, count in events.filter(~carries).value_counts().iter_rows():
            if event_name(event) or takes_unnamed:
                self.tally.events[event_name(event)] += count
        if takes_unnamed:
            shown |= unnamed
        elif unnamed.any():
            # Segment's `identify` and `page` calls stand among its events, and have neither column.
            has_item = as_text(simplified(batch[mapping["item_id"]])).is_not_null()
            self.tally.set_aside["rows with no event and no item"] += int((unnamed & ~has_item).sum())
            if (unnamed & has_item).any():
                self._columns.refuse_rows(table, batch, "event", unnamed & has_item)
        known = shown if self._candidates else shown | clicks | outcomes | carries
        return batch.filter(known), shown.filter(known), clicks.filter(known), unnamed.filter(known)


def _names_the_usual(given: Sequence[str], usual: Sequence[str]) -> bool:
    """Naming only a usual event, as in `--click-event click`, confirms that the log may have none."""
    return bool(given) and all(event_name(name) in usual for name in given)


def _lacks_id(column: pl.Series) -> pl.Series:
    column = simplified(column)
    return (
        column.str.strip_chars().is_in(NULL_IDS).fill_null(True)
        if column.dtype == pl.String
        else column.is_null()
    )


def _as_given(column: pl.Series) -> pl.Series:
    """A text file's column of candidates, as integers if that is how it was written."""
    return integers_if_exact(column) if column.dtype == pl.String and column.count() else column
