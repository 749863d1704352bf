"""Reading a log: files or a table in, one validated `Log` out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Unpack

import numpy as np
import polars as pl

from wearout.data.attributes import columns_of, rows_about, with_side_tables, with_similar
from wearout.data.build import build_log, spread_ties, stack, stack_compactly
from wearout.data.identities import people_of
from wearout.data.labels import Labels
from wearout.data.log import HOUR, Layout, Log, ReadReport
from wearout.data.schema import MOST_SEGMENTS, SIMILAR
from wearout.data.similar.embeddings import Embeddings
from wearout.data.strays import count_years, in_years, stray_years
from wearout.data.viewed import refuse_click_as_viewed
from wearout.errors import InputError
from wearout.io.columns import named, unknown_column
from wearout.io.log_parser import LogParser
from wearout.io.opening import open_log, open_side, parts_of
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.side_tables import KEYS, Side, read_identities, side_table, unit_embeddings, vectors_in_rows
from wearout.io.sources.memory import kind_of
from wearout.io.sources.table import listed, quoted
from wearout.io.summary import STRAYS, announce
from wearout.io.tables import log_frame
from wearout.runtime.progress import task

Purpose = Literal["log", "history", "candidates"]
"""A `history` may be empty. `candidates` are rows to be ranked: no outcome is read and nothing is merged."""

_NO_ROWS = pl.Schema({"user_id": pl.String, "item_id": pl.String, "timestamp": pl.Int64})
_SIMULATOR_COLUMNS = frozenset({"true_probability", "true_position_free"})
_MANY_ROWS = 200
_SEGMENT_OF = "segment of "
"""In a `LogBuilder`'s counts, this starts a key for each value of a `--by` column."""


def read_log(
    source: Any,
    options: ReadOptions | None = None,
    *,
    format: str | None = None,
    items: Any = None,
    users: Any = None,
    identities: Any = None,
    columns: Mapping[str, str] | None = None,
    groups: Sequence[str] | None = None,
    by: Sequence[str] | None = None,
    outcomes: Sequence[str] | None = None,
    similar_threshold: float | None = None,
    features: Sequence[str] | None = None,
    label_features: Sequence[str] | None = None,
    shown_events: Sequence[str] | None = None,
    click_events: Sequence[str] | None = None,
    nothing_sent: Sequence[str] | None = None,
    timezone: str | None = None,
    time_format: str | None = None,
    ties: Literal["together", "file-order"] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    skip_bad_rows: bool | None = None,
) -> Log:
    """Read a log of impressions and clicks, check it, and merge its duplicates.

    The log needs `user_id`, `item_id` and `timestamp`, under these names or usual others. docs/input.md lists
    the columns and layouts. Anything that changes what the data means, such as rows that were set aside, is
    logged as a warning by the `wearout` logger and kept in the result's `reading`.

    Args:
        source: A file, folder or glob; a pandas, Polars or Arrow table; or a list of these. A `Log` is
            returned as it is.
        options: The keywords below as one object. A keyword that is given overrules it.
        format: A public format, such as `kuairand`, `mind` or `recbole`.
        items: A file or table of item attributes, one row for each `item_id`. It fills what the log lacks.
            Its column `embedding` gives the key `similar`.
        users: The same for users.
        identities: A file or table of `anonymous_id` and `user_id`, which says that two ids are one person.
        columns: Our name for a column -> yours, as in `{"user_id": "visitor_key"}`. `""` ignores a column.
        groups: Columns of other things that users may tire of, such as an author or a brand. Every value of
            a list counts.
        by: Columns that split the log into segments, such as a country or a device.
        outcomes: Columns or events that follow an impression, such as `revenue` or `hide`.
        similar_threshold: The least cosine similarity of two near-duplicates. By default it is chosen from
            the embeddings.
        features: Further columns for rankers to read, as numbers or labels.
        label_features: Features that hold labels even if they look like numbers, such as a city's id.
        shown_events: More values of the `event` column that mean an impression.
        click_events: More values of the `event` column that mean a click.
        nothing_sent: Values of `item_id` that mean that no item was sent; `""` stands for an empty one.
        timezone: The zone of times that name none. The default is UTC.
        time_format: A strftime pattern, an epoch unit (`s`, `ms`, `us`, `ns`, `days`) or `spreadsheet`.
        ties: `file-order` moves a user's simultaneous events a microsecond apart, in the order of the input.
            By default they stay `together`, and none of them sees another.
        encoding: The encoding of text files, if it is not detected rightly.
        separator: The separator of text files, if it is not detected rightly.
        skip_bad_rows: Set unreadable rows aside and count them. By default the first one raises.

    Returns:
        The log, ordered by user and time. Every function that takes a log takes it without reading again.

    Raises:
        InputError: An option cannot be used, a column is absent or ambiguous, or a row is unreadable. The
            message names the file, line, column and value.
    """
    given = {name: value for name, value in locals().items() if name in ReadKeywords.__annotations__}
    options = read_options(options, {name: value for name, value in given.items() if value is not None})
    return already_read(source, options) if isinstance(source, Log) else _read(source, options, "log")[0]


def already_read(log: Log, options: ReadOptions) -> Log:
    """Return `log`, or raise `InputError` if `options` ask for something that it was read without."""
    absent = [name for name in (*options.groups, *options.features) if name not in log.columns]
    absent += [name for name in options.by if name not in log.by]
    absent += [name for name in options.outcomes if name not in log.outcomes]
    if log.embeddings is not None and options.similar_threshold not in (None, log.embeddings.threshold):
        absent.append(f"similar_threshold={options.similar_threshold}")
    for side, table in (("items", log.item_table), ("users", log.user_table), ("identities", log.identities)):
        if getattr(options, side) is not None and table is None:
            absent.append(side)
    if absent:
        raise InputError(f"This Log was read without '{absent[0]}'. Give that to read_log, with the source.")
    return log


def read_candidates(
    source: Any, options: ReadOptions | None = None, **reading: Unpack[ReadKeywords]
) -> tuple[Log, pl.DataFrame]:
    """Rows to be ranked, and the caller's own rows in their order, which the log's `source_row` indexes.

    No outcome is read and nothing is merged. Of a log in the event layout, the impressions are taken.
    """
    if isinstance(source, Log):
        shown = source.take(source.shown)
        order = shown.source_row.argsort()
        index = None if source.index is None else source.index[shown.source_row[order]]
        candidates = replace(shown, layout="candidates", source_row=order.argsort(), index=index)
        return candidates, log_frame(shown)[order]
    log, own_rows = _read(source, read_options(options, reading), "candidates")
    assert own_rows is not None
    return log, own_rows


def read_options(options: ReadOptions | None, keywords: Mapping[str, Any]) -> ReadOptions:
    """`options`, changed by a caller's keywords, and checked."""
    known = [option.name for option in fields(ReadOptions)]
    if unknown := sorted(keywords.keys() - set(known)):
        raise InputError(f"'{unknown[0]}' is not an option for reading. There are {', '.join(known)}.")
    return replace(options or ReadOptions(), **keywords).checked()


def stack_own_rows(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Batches of the caller's own candidate rows as one frame."""
    try:
        return stack(frames) if frames else pl.DataFrame(schema=_NO_ROWS)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The candidates' files differ in a column's type ({error}). Rank them one by one."
        ) from None


def _read(source: Any, options: ReadOptions, purpose: Purpose) -> tuple[Log, pl.DataFrame | None]:
    with task(f"Reading the {purpose}"):
        reader = Reader(source, options, purpose)
        frame = stack_compactly(reader.parser.frames())
    return reader.whole(frame, reader.parser.own_rows)


@dataclass(frozen=True, eq=False)
class LogBuilder:
    """Turns the typed rows of any whole users into their `Log`. It can be sent to other processes."""

    layout: Layout
    groups: tuple[str, ...]
    features: tuple[str, ...]
    by: tuple[str, ...]
    outcomes: tuple[str, ...]
    stray_years: list[int]
    """The caller drops the rows of these years first; see `data.strays`."""
    ignores_shown: bool
    spreads_ties: bool
    raw: bool
    all_outcomes: bool
    """For these two, see `build_log`."""
    items: pl.DataFrame | None
    users: pl.DataFrame | None
    duplicates: pl.DataFrame | None
    """`Embeddings.duplicates`, if they give the key `similar`."""

    def __call__(self, frame: pl.DataFrame) -> tuple[Log, Counter[str]]:
        """The log, without its side tables, and counts for `Reader.finish` that add up. Empties `frame`."""
        if self.ignores_shown and "history" not in frame.columns and "shown" in frame.columns:
            frame.drop_in_place("shown")
        early = int((frame["click_time"] < frame["timestamp"]).sum()) if "click_time" in frame.columns else 0
        counts = Counter[str]()
        columns_named = self.groups, self.by, self.outcomes
        log = build_log(
            frame, self.layout, *columns_named, counts, raw=self.raw, all_outcomes=self.all_outcomes
        )
        if self.spreads_ties:
            log = spread_ties(log)
        items, users = rows_about(self.items, log.item), rows_about(self.users, log.user)
        counts.update(
            rows=len(log),
            early_clicks=early,
            real_times=int(log.time.max(initial=0) > HOUR),
            unlisted_items=_count_unlisted(log.item, items, "item_id"),
            unlisted_users=_count_unlisted(log.user, users, "user_id"),
        )
        log = with_side_tables(log, items, users, self.groups, self.by)
        if self.duplicates is not None:
            log = with_similar(log, self.duplicates)
        for name, labels in log.by.items():  # One more than the limit is enough to show that it is passed.
            keys = labels.vocabulary.keys[np.flatnonzero(np.bincount(labels.codes + 1)[1:])]
            counts.update(f"{_SEGMENT_OF}{name}:{key}" for key in keys[: MOST_SEGMENTS + 1])
        columns = columns_of(log)
        features = {**log.features, **{name: columns[name] for name in self.features if name in columns}}
        by = {name: log.by[name] for name in self.by if name in log.by}
        return replace(log, features=features, by=by, item_table=None, user_table=None), counts


def _count_unlisted(owners: Labels, table: pl.DataFrame | None, key: str) -> int:
    """How many rows have an item or user that a side table lacks."""
    if table is None:
        return 0
    absent = ~owners.vocabulary.names.is_in(table[key].implode()).to_numpy()
    return int(np.append(absent, False)[owners.codes].sum()) if absent.any() else 0


class Reader:
    """An opened source and its side tables.

    Run through `parser.frames()`, then call `whole`. For a log that does not fit in memory, instead build
    the logs of some users at a time with `builder`, and then call `finish`.
    """

    def __init__(
        self,
        source: Any,
        options: ReadOptions,
        purpose: Purpose,
        *,
        for_store: bool = False,
        all_outcomes: bool = False,
    ):
        self._for_store, self._all_outcomes = for_store, all_outcomes
        tables = open_log(source, options)
        for side in KEYS:
            if (given := getattr(options, side)) is not None:
                tables = [table for table in tables if table.role != side] + open_side(given, side, options)
        roles = ("log", "unlabelled") if purpose == "candidates" else ("log", "history")
        logs = [table for table in tables if table.role in roles and table.columns]
        self._identities = None if for_store else read_identities(options.identities, options)
        people = None if self._identities is None else people_of(self._identities)
        self.parser = LogParser(logs, options, candidates=purpose == "candidates", people=people)
        self.purpose, self._options, self._tables = purpose, options, tables
        self._unlabelled = [
            table for table in tables if table.role == "unlabelled" and "unlabelled" not in roles
        ]
        self._stray_years: list[int] = []
        self._first_part, *other_parts = parts_of(source)
        if kind_of(self._first_part) == "pandas" and not other_parts:
            self.parser.places = []
        self._sides = {
            side: side_table([t for t in tables if t.role == side], side, options) for side in KEYS
        }
        self._sides["users"] = self._sides["users"].for_people(people)
        vectors = [self._sides["items"].vectors]
        if (
            purpose == "candidates" or options.columns.get("embedding")
        ) and "embedding" not in options.extra_inputs:
            vectors.append(vectors_in_rows([table for table in logs if table.role != "history"], options))
        self._embeddings = None
        if found := unit_embeddings(vectors):
            threshold = options.similar_threshold
            self._embeddings = (
                Embeddings.without_clusters(*found) if for_store else Embeddings.of(*found, threshold)
            )
        self._sides["items"] = replace(self._sides["items"], vectors=None)
        mappings = [own for table, own in self.parser.mappings.items() if table.role != "history"]
        self._mapping: dict[str, str] = {}
        for mapping in (*mappings, *(table.mapping for table in self._sides.values())):
            self._mapping |= {name: own for name, own in mapping.items() if name not in self._mapping}
        if purpose != "candidates" and logs:
            self._check_named_columns()

    @property
    def side_frames(self) -> list[pl.DataFrame]:
        """The typed tables of items and of users, as far as they were given."""
        return [side.frame for side in self._sides.values() if side.frame is not None]

    def whole(self, frame: pl.DataFrame, own_rows: Sequence[pl.DataFrame]) -> tuple[Log, pl.DataFrame | None]:
        """The log of all typed rows and, for candidates, the caller's own rows that remain in it."""
        frame = frame if frame.columns else _NO_ROWS.to_frame()
        own = stack_own_rows(own_rows) if self.purpose == "candidates" else None
        build = self.builder(count_years(frame["timestamp"]))
        if build.stray_years:
            kept = ~in_years(frame["timestamp"], build.stray_years)
            frame, own = frame.filter(kept), None if own is None else own.filter(kept)
        with task("Sorting and merging"):
            log, counts = build(frame)
        return self.finish(log, counts), own

    def builder(self, years: Mapping[int, int]) -> LogBuilder:
        """Call this once all rows are typed, with their `count_years`."""
        if not years and (self.purpose == "log" or self.parser.tally.first_fault):
            raise self._nothing_read()
        if self.purpose == "log":
            self.parser.check_outcomes_occur()
        embeddings = None if SIMILAR in self._mapping or self._for_store else self._embeddings
        may_leave_out = "viewed" in self._mapping or bool(self._options.outcomes)
        self._stray_years = stray_years(years)
        self.parser.tally.set_aside[STRAYS] = sum(years[year] for year in self._stray_years)
        return LogBuilder(
            layout=self.parser.layout,
            groups=tuple(self._options.groups),
            features=tuple(self._options.features),
            by=tuple(self._options.by),
            outcomes=() if self.purpose == "candidates" else tuple(self._options.outcomes),
            stray_years=self._stray_years,
            ignores_shown=self.parser.layout == "clicks" and "shown" not in self._mapping,
            spreads_ties=self._options.ties == "file-order" and self.purpose != "candidates",
            raw=self._for_store and may_leave_out and self._options.ties == "together",
            all_outcomes=self._all_outcomes,
            items=self._sides["items"].frame,
            users=self._sides["users"].frame,
            duplicates=None if embeddings is None else embeddings.duplicates,
        )

    def finish(self, log: Log, counts: Counter[str]) -> Log:
        """Attach the side tables and the report of how the log was read, and announce that report.

        A few rows may stand for a large log, if one is an impression and their `reading` counts all rows.
        """
        if self.purpose == "log" and self._unlabelled and not log.shown.any():
            raise self._nothing_read()
        refuse_click_as_viewed(counts, self._mapping.get("viewed", "viewed"))
        if self.purpose == "log" and not counts["rows"]:
            raise InputError(
                f"No impression is left of the log: it has only {listed(list(log.reading.set_aside))}."
            )
        for name in self._options.by:
            if sum(key.rpartition(":")[0] == _SEGMENT_OF + name for key in counts) > MOST_SEGMENTS:
                raise InputError(
                    f"--by {name} has more than {MOST_SEGMENTS:,} values. Give a coarser column, or name "
                    "this one with --group or --label-feature."
                )
        mappings = self.parser.mappings
        simulated = any(_SIMULATOR_COLUMNS.issubset(table.columns) for table in self._tables)
        unread = (
            name
            for table, mapping in mappings.items()
            for name in table.columns
            if name not in mapping.values() and not (simulated and name.startswith("true_"))
        )
        reading = ReadReport(
            mapping=self._mapping,
            merged=log.reading.merged,
            set_aside={**log.reading.set_aside, **+self.parser.tally.set_aside},
            notes=tuple(dict.fromkeys(self._notes(log, counts))),
            table_kind=kind_of(self._first_part) or "polars",
            simulated=simulated,
            unread=tuple(dict.fromkeys(unread)),
        )
        items, users = (table.frame for table in self._sides.values())
        log = replace(log, reading=reading, item_table=items, user_table=users)
        log = replace(log, identities=self._identities, embeddings=self._embeddings)
        if self.parser.places:
            places, times = pl.concat(self.parser.places)
            rows, index = (
                places.filter(~in_years(times, self._stray_years)).to_numpy() - 1,
                self._first_part.index,
            )
            log = replace(log, index=index if np.array_equal(rows, np.arange(len(index))) else index[rows])
        announce(log, self.purpose)
        return log

    def _check_named_columns(self) -> None:
        """Refuse a column that the user named and no table has."""
        columns = list(dict.fromkeys(column for table in self._tables for column in table.columns))
        for name, choice in self._options.columns.items():
            if choice and not named(columns, choice) and name != "anonymous_id":
                raise unknown_column(f"--column {name}=", choice, self._tables[0].name, columns)
        found = {*self._mapping, *([] if self._embeddings is None else [SIMILAR])}
        if "event" in self._mapping:  # Whether an outcome is an event is known only once all rows are read.
            found.update(self._options.outcomes)
        for name in (*self._options.extra_inputs, *self._options.outcomes):
            if name == SIMILAR and name not in found:
                raise InputError(
                    "The key 'similar' needs embeddings. Give --items with an 'embedding' column."
                )
            if name not in found:
                raise unknown_column(f"{self._options.flag_of(name)} ", name, self._tables[0].name, columns)

    def _notes(self, log: Log, counts: Counter[str]) -> list[str]:
        tally, notes = self.parser.tally, list(self.parser.notes)
        notes += self._side_notes("items", log.item, counts) + self._side_notes("users", log.user, counts)
        if early_clicks := counts["early_clicks"]:
            notes.append(f"{early_clicks:,} click times precede their impression and were moved up to it.")
        if not counts["real_times"] and counts["rows"] >= _MANY_ROWS and not self._options.time_format:
            notes.append(
                "The timestamps are small numbers, and were read as seconds, so the log spans under an hour. "
                "If they count days, give --time-format days."
            )
        if tally.far_click_times:
            notes.append(f"{tally.far_click_times:,} click times are years off, and were ignored.")
        if tally.first_fault:
            notes.append(f"The first row set aside: {tally.first_fault}.")
        for name, column in log.features.items():
            if isinstance(column, Labels) and name not in self._options.label_features:
                notes.append(f"Read as labels, not numbers: {name}.")
        return notes + [
            f"{table.name} has no labels, so its slates are left out." for table in self._unlabelled
        ]

    def _side_notes(self, side: Side, owners: Labels, counts: Counter[str]) -> list[str]:
        """Say what a side table lacks. One that fits no row of a log has its ids spelled another way."""
        table, unlisted = self._sides[side], counts[f"unlisted_{side}"]
        may_be_anonymous = side == "users" and self._for_store and self._options.identities is not None
        if table.frame is None or not table.mapping or not unlisted or may_be_anonymous:
            return list(table.notes)
        if unlisted == counts["rows"] and self.purpose == "log" and getattr(self._options, side) is not None:
            in_log, in_table = owners[:1].decode().item(), table.frame[KEYS[side]].head(3).to_list()
            raise InputError(
                f"None of the log's {side} is in {table.name}. The log has ids such as {quoted(in_log)}, the "
                f"table {listed(in_table)}. Save both with the same ids, as text: a spreadsheet drops "
                "leading zeros and rounds long ids."
            )
        return [*table.notes, f"{table.name} lacks the {side} of {unlisted:,} of {counts['rows']:,} rows."]

    def _nothing_read(self) -> InputError:
        if self.parser.tally.first_fault:
            return InputError(f"No row can be read. The first: {self.parser.tally.first_fault}.")
        if self._unlabelled:
            name = self._unlabelled[0].name
            return InputError(f"{name} has no labels. It can be ranked, but is no log to learn from.")
        name = "The table" if kind_of(self._first_part) else self._first_part
        return InputError(f"{name} has no rows. Give a log with at least one.")
