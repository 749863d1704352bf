"""A log's tables -> typed frames, batch by batch, as `build` describes them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from wearout.data.log import NEVER, Layout
from wearout.data.schema import CLICK_EVENTS, OUTCOMES, REQUIRED, SCHEMA, SHOWN_EVENTS
from wearout.errors import InputError
from wearout.io.column_parser import Parser
from wearout.io.columns import map_columns, named, require
from wearout.io.formats import find_format
from wearout.io.options import ReadOptions
from wearout.io.sources.table import PLACE, Table, listed, quoted, read_ahead
from wearout.io.values import as_text, integers_if_exact, plain

_MOST_EVENT_NAMES = 20


@dataclass(frozen=True)
class Noticed:
    """What was met while some of a log's batches were typed."""

    set_aside: dict[str, int]
    events: dict[str, int]
    has_rows: bool
    first_fault: str | None


class TypedLog:
    """Reads the tables of one log. `layout` and `set_aside` are final once `frames` has been run through.

    Instead of that, copies of it in other processes may each type a piece, and `hand_over` what they met.
    """

    def __init__(self, tables: Sequence[Table], options: ReadOptions, *, candidates: bool = False):
        self._options, self._form, self._candidates = options, find_format(options.format), candidates
        self.mappings = {table: self._mapping(table) for table in tables}
        self.parser = Parser(self.mappings, options)
        self.layout: Layout = "candidates" if candidates else self._layout()
        self.own_rows: list[pl.DataFrame] = []
        """For candidates: each frame's rows as the caller gave them."""
        self.places: list[pl.Series] | None = None
        """Once it is a list, it gets the `PLACE` of each frame's rows."""
        self.notes = [note for table in tables for note in table.notes]
        self._events: Counter[str] = Counter()
        self._has_rows = any("event" not in own for t, own in self.mappings.items() if t.role != "history")
        """Whether some showings come in the row layout."""
        shown, clicks = (
            set(map(_event_name, names)) for names in (options.shown_events, options.click_events)
        )
        if both := shown & clicks:
            raise InputError(f"{listed(sorted(both))} cannot be both a --shown-event and a --click-event.")
        self._shown = (set(self._form.shown_events) - clicks) | shown
        self._clicks = (set(self._form.click_events) - shown) | clicks

    def frames(self) -> Iterator[pl.DataFrame]:
        for table in self.mappings:
            yield from self.frames_of(table, table.batches(self.wanted(table)))
        self._settle_events()

    def frames_of(self, table: Table, batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
        """Type some of a table's batches, which hold the columns `wanted`."""
        for batch in read_ahead(batches):
            frame = self._frame(table, self.mappings[table], self.parser.sound_rows(table, batch))
            places = frame.drop_in_place(PLACE)
            if self.places is not None:
                self.places.append(places)
            yield frame

    def wanted(self, table: Table) -> list[str]:
        return list(table.columns if self._candidates else dict.fromkeys(self.mappings[table].values()))

    def hand_over(self) -> Noticed:
        """What was met since the last call."""
        parser = self.parser
        noticed = Noticed(dict(parser.set_aside), dict(self._events), self._has_rows, parser.first_fault)
        parser.set_aside, parser.first_fault, self._events = Counter(), None, Counter()
        return noticed

    def settle(self, pieces: Iterable[Noticed]) -> None:
        """End as `frames` does, given what all pieces met, in their order."""
        for noticed in pieces:
            self.parser.set_aside.update(noticed.set_aside)
            self.parser.first_fault = self.parser.first_fault or noticed.first_fault
            self._events.update(noticed.events)
            self._has_rows |= noticed.has_rows
        self._settle_events()

    def _mapping(self, table: Table) -> dict[str, str]:
        options, history = self._options, table.role == "history"
        wanted = [name for name in SCHEMA if not (self._candidates and name in OUTCOMES)]
        wanted = [*REQUIRED] if history else [*wanted, *options.groups, *options.features]
        chosen = {} if history else options.columns
        mapping = map_columns(table, wanted, chosen, self._form.columns)
        require(table, mapping, REQUIRED)
        outcomes = {mapping[name]: name for name in (*OUTCOMES, "event") if name in mapping}
        for name in (*options.groups, *options.features):
            if name in mapping and mapping[name] in outcomes:
                raise InputError(
                    f"{table.name}: {quoted(name)} is the outcome {outcomes[mapping[name]]}, which is "
                    "not known when items are ranked. Leave it out of --feature and --group."
                )
        # Beside `clicked`, a column such as `action` is something else.
        vague = "event" not in chosen and not mapping.get("event", "event").lower().startswith("event")
        if vague and map_columns(table, ["clicked"], chosen, {}):
            del mapping["event"]
        return mapping

    def _layout(self) -> Layout:
        layouts: dict[Layout, Table] = {}
        for table, mapping in self.mappings.items():
            if table.role != "history":
                has_outcome = "clicked" in mapping or "click_time" in mapping
                layouts.setdefault(
                    "events" if "event" in mapping else "rows" if has_outcome else "clicks", table
                )
        if "clicks" in layouts and len(layouts) > 1:
            other = layouts.get("rows") or layouts["events"]
            raise InputError(
                f"{other.name} tells showings from clicks, but {layouts['clicks'].name} has no clicked "
                "or event column. Add one, or leave the file out."
            )
        if "clicks" in layouts and (self._options.shown_events or self._options.click_events):
            raise InputError(
                f"{layouts['clicks'].name} has no event column. Name it with --column event=NAME."
            )
        return "events" if "events" in layouts else next(iter(layouts), "rows")

    def _frame(self, table: Table, mapping: Mapping[str, str], batch: pl.DataFrame) -> pl.DataFrame:
        is_click = pl.repeat(table.role == "history", len(batch), eager=True)
        needed: dict[str, pl.Series | bool] = dict.fromkeys((*REQUIRED, "shown", "clicked"), True)
        if "event" in mapping:
            batch, is_click, needed["clicked"] = self._known_events(table, batch)
        frame, sound = self.parser.typed(table, batch, [name for name in mapping if name != "event"], needed)
        frame = frame.with_columns(batch[PLACE])
        if self._candidates:
            given = [batch[name].filter(sound) for name in table.columns]
            self.own_rows.append(pl.DataFrame(list(map(_as_given, given)) if table.textual else given))
            return frame.filter(sound)

        when, clicked = pl.col("timestamp"), pl.lit(False)
        if "click_time" in mapping:
            own = pl.col("click_time")
            clicked = (own > 0) | (own >= when)  # Some logs write 0 or -1 for no click.
            when = pl.when(clicked).then(own).otherwise(when)
        if "clicked" in mapping:
            clicked = pl.col("clicked").fill_null(clicked)
        clicked = pl.lit(is_click) | clicked.fill_null(False) | (self.layout == "clicks")
        frame = frame.with_columns(click_time=pl.when(clicked).then(when).otherwise(NEVER))
        if "shown" in mapping or is_click.any():
            frame = frame.with_columns(shown=~is_click & frame["shown"] if "shown" in mapping else ~is_click)
        if table.role == "history":
            frame = frame.with_columns(history=is_click)
        frame = frame.drop("clicked", strict=False).filter(sound)
        if "shown" in mapping:
            happened = frame.filter(pl.col("shown") | (pl.col("click_time") != NEVER))
            self.parser.set_aside["rows neither shown nor clicked"] += len(frame) - len(happened)
            return happened
        return frame

    def _known_events(self, table: Table, batch: pl.DataFrame) -> tuple[pl.DataFrame, pl.Series, pl.Series]:
        """The showings and clicks in `batch` (for candidates, the showings), which are clicks, and which name
        no event. Those are showings in the row layout, so they need `clicked`.
        """
        mapping = self.mappings[table]
        events = as_text(plain(batch[mapping["event"]])).fill_null("").alias("event")
        names: dict[str, str] = {}
        for event, count in events.value_counts().iter_rows():
            names[event] = _event_name(event)
            self._events[names[event]] += count
        shown, clicks, unnamed = (
            events.is_in([event for event, name in names.items() if name in kind])
            for kind in (self._shown, self._clicks, {""})
        )
        if self._events.pop("", 0):
            if "clicked" in mapping or self._candidates:
                shown |= unnamed
                self._has_rows = True
            else:
                self.parser.refuse_rows(table, batch, "event", unnamed)
        known = shown if self._candidates else shown | clicks
        return batch.filter(known), clicks.filter(known), unnamed.filter(known)

    def _settle_events(self) -> None:
        """Count events of other kinds, and refuse a log whose showings or clicks probably hide among them."""
        seen, options = self._events, self._options
        others = [(name, count) for name, count in _by_count(seen) if name not in self._shown | self._clicks]
        has_shown = self._has_rows or bool(self._shown & seen.keys())
        has_clicks = bool(self._clicks & seen.keys()) or any(
            "clicked" in own for own in self.mappings.values()
        )
        clicks_only = not has_shown and (
            not self._shown or bool(options.click_events and not options.shown_events)
        )
        asked_clicks = set(map(_event_name, options.click_events))
        asked_shown = set(map(_event_name, options.shown_events))
        lacking = []
        if not has_shown and not clicks_only and not (asked_shown and asked_shown <= set(SHOWN_EVENTS)):
            lacking.append(("shown", "--shown-event NAME"))
        if (
            not has_clicks
            and not self._candidates
            and not (asked_clicks and asked_clicks <= set(CLICK_EVENTS))
        ):
            lacking.append(("clicked", "--click-event NAME"))
        if others and lacking:
            table, mapping = next((table, own) for table, own in self.mappings.items() if "event" in own)
            found = ", ".join(
                f"{quoted(name)} ({count:,})" for name, count in _by_count(seen)[:_MOST_EVENT_NAMES]
            )
            raise InputError(
                f"{table.name}, column {quoted(mapping['event'])}: no event is known to mean "
                f"{' or '.join(meaning for meaning, _ in lacking)}. It holds {found}. Name yours with "
                f"{' and '.join(flag for _, flag in lacking)}, or ignore the column with --column event= "
                "(a public data set may need --format instead)."
            )
        for rank, (name, count) in enumerate(others):
            self.parser.set_aside[
                f"{quoted(name)} events" if rank < _MOST_EVENT_NAMES else "other events"
            ] += count
        if self.layout == "events" and clicks_only:
            self.layout = "clicks"
            if others and self._shown:
                self.notes.append(
                    "No event means shown, so this is a log of clicks only; --shown-event names one."
                )


def check_chosen(options: ReadOptions, tables: Sequence[Table], mapped: set[str]) -> None:
    """Refuse a column that the user named and no table has."""
    columns = list(dict.fromkeys(column for table in tables for column in table.columns))
    absent = [
        f"--column {ours}={name}"
        for ours, name in options.columns.items()
        if name and not named(columns, name)
    ]
    absent += [f"--group {name}" for name in options.groups if name not in mapped]
    absent += [f"--feature {name}" for name in options.features if name not in mapped]
    if absent:
        raise InputError(f"{absent[0]} names no column of {tables[0].name}. There are {listed(columns, 40)}.")


def _event_name(event: str) -> str:
    return str(event).strip().casefold()


def _by_count(counts: Counter[str]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))


def _as_given(column: pl.Series) -> pl.Series:
    return integers_if_exact(column) if column.dtype == pl.String and column.count() else column
