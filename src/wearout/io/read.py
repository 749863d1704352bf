"""Reading a log: files or a table in, one validated `Log` out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from dataclasses import fields as fields_of
from typing import Any, Literal

import numpy as np
import polars as pl

from wearout.data.attributes import with_side_tables
from wearout.data.build import build_log, spread_ties, stack, stack_compactly
from wearout.data.labels import Labels
from wearout.data.log import Layout, Log, ReadReport
from wearout.errors import InputError
from wearout.io.opening import open_log, open_side, parts_of
from wearout.io.options import ReadOptions
from wearout.io.side_tables import Side, SideTable, side_table
from wearout.io.sources.memory import kind_of
from wearout.io.sources.table import Table, listed, quoted
from wearout.io.summary import tell
from wearout.io.tables import log_frame
from wearout.io.typed import TypedLog, check_chosen
from wearout.runtime.progress import task

Purpose = Literal["log", "history", "candidates"]

_NO_ROWS = pl.Schema({"user_id": pl.String, "item_id": pl.String, "timestamp": pl.Int64})
_SIMULATED = frozenset({"true_probability", "true_position_free"})


def read_log(source: Any, options: ReadOptions | None = None, **fields: Any) -> Log:
    """Read files, folders or globs, or a pandas, Polars or Arrow table. A `Log` passes through.

    The keywords are the command's options, as `ReadOptions` names them:
    `read_log("log.csv", items="items.csv", columns={"user_id": "uid"})`. Raises `InputError` for bad input.
    """
    options = read_options(options, fields)
    return already_read(source, options) if isinstance(source, Log) else _read(source, options, "log")[0]


def already_read(log: Log, options: ReadOptions) -> Log:
    """`log`, unless `options` ask for columns that it was read without."""
    late = [name for name in (*options.groups, *options.features) if name not in log.columns]
    late += ["items"] * (options.items is not None and log.item_table is None)
    late += ["users"] * (options.users is not None and log.user_table is None)
    if late:
        raise InputError(f"This Log was read without '{late[0]}'. Give that to read_log, with the source.")
    return log


def read_history(source: Any, options: ReadOptions | None = None, **fields: Any) -> Log:
    """Like `read_log`, for a past that may be empty, or hold only the history that comes with a data set."""
    return source if isinstance(source, Log) else _read(source, read_options(options, fields), "history")[0]


def read_candidates(
    source: Any, options: ReadOptions | None = None, **fields: Any
) -> tuple[Log, pl.DataFrame]:
    """Rows to be ranked, and the caller's own rows in their order, which the log's `source_row` indexes.

    No outcome is read and nothing is merged. A list gives a row for each item; events give their showings.
    """
    if isinstance(source, Log):
        shown = source.take(source.shown)
        order = shown.source_row.argsort()
        index = None if source.index is None else source.index[shown.source_row[order]]
        asked = replace(shown, layout="candidates", source_row=order.argsort(), index=index)
        return asked, log_frame(shown)[order]
    log, own = _read(source, read_options(options, fields), "candidates")
    return log, stack_own_rows(own)


def read_options(options: ReadOptions | None, fields: Mapping[str, Any]) -> ReadOptions:
    """`options`, changed by a caller's keywords, and checked."""
    known = [option.name for option in fields_of(ReadOptions)]
    if unknown := sorted(fields.keys() - set(known)):
        raise InputError(f"'{unknown[0]}' is not an option for reading. There are {', '.join(known)}.")
    return replace(options or ReadOptions(), **fields).checked()


def stack_own_rows(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    try:
        return stack(frames) if frames else pl.DataFrame(schema=_NO_ROWS)
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"The candidates' files differ in a column's type ({error}). Rank them one by one."
        ) from None


def _read(source: Any, options: ReadOptions, purpose: Purpose) -> tuple[Log, list[pl.DataFrame]]:
    with task(f"Reading the {purpose}"):
        reader = Reader(source, options, purpose)
        frame = stack_compactly(reader.typed.frames())
    return reader.whole(frame), reader.typed.own_rows


@dataclass(frozen=True, eq=False)
class Builder:
    """Turns the typed rows of any whole users into their `Log`."""

    layout: Layout
    groups: tuple[str, ...]
    ignores_shown: bool
    spreads_ties: bool
    items: pl.DataFrame | None
    users: pl.DataFrame | None

    def __call__(self, frame: pl.DataFrame) -> tuple[Log, Counter[str]]:
        """The log, without its side tables, and counts for `Reader.finish` that add up. Empties `frame`."""
        if "timestamp" not in frame.columns:
            frame = pl.DataFrame(schema=_NO_ROWS)
        if self.ignores_shown and "history" not in frame.columns and "shown" in frame.columns:
            frame.drop_in_place("shown")
        early = int((frame["click_time"] < frame["timestamp"]).sum()) if "click_time" in frame.columns else 0
        log = build_log(frame, self.layout, self.groups)
        if self.spreads_ties:
            log = spread_ties(log)
        items, users = rows_about(self.items, log.item), rows_about(self.users, log.user)
        counts = Counter(
            rows=len(log),
            early_clicks=early,
            unlisted_items=_unlisted(log.item, items, "item_id"),
            unlisted_users=_unlisted(log.user, users, "user_id"),
        )
        log = with_side_tables(log, items, users, set(self.groups))
        return replace(log, item_table=None, user_table=None), counts


def _unlisted(owners: Labels, table: pl.DataFrame | None, key: str) -> int:
    """How many rows have an item or user that a side table lacks."""
    if table is None:
        return 0
    absent = ~owners.vocabulary.names.is_in(table[key].implode()).to_numpy()
    return int(absent[owners.codes].sum()) if absent.any() else 0


def rows_about(table: pl.DataFrame | None, owners: Labels) -> pl.DataFrame | None:
    """The rows of a side table that some items or users need, or all if those are not many more."""
    if table is None or len(table) <= 2 * len(owners.vocabulary):
        return table
    key = "item_id" if "item_id" in table.columns else "user_id"
    return table.filter(pl.col(key).is_in(owners.vocabulary.names.implode()))


class Reader:
    """One source, opened. Run through `typed`, build logs with `builder`, then `finish`."""

    def __init__(self, source: Any, options: ReadOptions, purpose: Purpose):
        tables = open_log(source, options)
        for side in ("items", "users"):
            if (given := getattr(options, side)) is not None:
                tables = [table for table in tables if table.role != side] + open_side(given, side, options)
        roles = ("log", "unlabelled") if purpose == "candidates" else ("log", "history")
        self.typed = TypedLog(
            [table for table in tables if table.role in roles and table.columns],
            options,
            candidates=purpose == "candidates",
        )
        self.purpose, self._options, self._tables = purpose, options, tables
        self._first_part, *other_parts = parts_of(source)
        if kind_of(self._first_part) == "pandas" and not other_parts:
            self.typed.places = []
        self._items, self._users = _side(tables, "items", options), _side(tables, "users", options)
        logs = (own for table, own in self.typed.mappings.items() if table.role != "history")
        self._mapping: dict[str, str] = {}
        for own in (*logs, self._items.mapping, self._users.mapping):
            self._mapping |= {ours: theirs for ours, theirs in own.items() if ours not in self._mapping}
        if purpose != "candidates" and self.typed.mappings:
            check_chosen(options, tables, set(self._mapping))

    def whole(self, frame: pl.DataFrame) -> Log:
        """The log of all typed rows."""
        with task("Sorting and merging"):
            log, counts = self.builder(len(frame))(frame)
        return self.finish(log, counts)

    def builder(self, rows: int) -> Builder:
        """Call this once all `rows` are typed."""
        if not rows and (self.purpose == "log" or self.typed.parser.first_fault):
            raise self._nothing_read()
        return Builder(
            layout=self.typed.layout,
            groups=tuple(self._options.groups),
            ignores_shown=self.typed.layout == "clicks" and "shown" not in self._mapping,
            spreads_ties=self._options.ties == "file-order" and self.purpose != "candidates",
            items=self._items.frame,
            users=self._users.frame,
        )

    def finish(self, log: Log, counts: Counter[str]) -> Log:
        """Tell the user how the log was read, and attach that and the side tables.

        A few rows may stand for a large log, if one is a showing and their `reading` counts all rows.
        """
        typed, unlabelled = self.typed, [table for table in self._tables if table.role == "unlabelled"]
        if self.purpose == "log" and unlabelled and not log.shown.any():
            raise self._nothing_read()
        notes = [*typed.notes, *self._items.notes, *self._users.notes]
        notes += self._gaps(self._items, "items", log.item, counts)
        notes += self._gaps(self._users, "users", log.user, counts)
        if early_clicks := counts["early_clicks"]:
            notes.append(f"{early_clicks:,} click times precede their showing and were moved up to it.")
        if typed.parser.first_fault:
            notes.append(f"The first row set aside: {typed.parser.first_fault}.")
        if self.purpose != "candidates":
            notes += [f"{table.name} has no labels, so its lists are left out." for table in unlabelled]
        unread = (
            name
            for table, own in typed.mappings.items()
            for name in table.columns
            if name not in own.values()
        )
        reading = ReadReport(
            self._mapping,
            log.reading.merged,
            {**log.reading.set_aside, **+typed.parser.set_aside},
            tuple(dict.fromkeys(notes)),
            kind_of(self._first_part) or "polars",
            any(_SIMULATED.issubset(table.columns) for table in self._tables),
            tuple(dict.fromkeys(unread)),
        )
        log = replace(log, reading=reading, item_table=self._items.frame, user_table=self._users.frame)
        if typed.places:
            rows, index = pl.concat(typed.places).to_numpy() - 1, self._first_part.index
            log = replace(log, index=index if np.array_equal(rows, np.arange(len(index))) else index[rows])
        tell(log, self.purpose)
        return log

    def _gaps(self, table: SideTable, side: Side, owners: Labels, counts: Counter[str]) -> list[str]:
        """Notes on what a side table lacks. One that fits no row of a log has its ids spelled another way."""
        unlisted = counts[f"unlisted_{side}"]
        if table.frame is None or not table.mapping or not unlisted:
            return []
        if unlisted == counts["rows"] and self.purpose == "log" and getattr(self._options, side) is not None:
            ours, theirs = owners[:1].decode().item(), table.frame[f"{side[:-1]}_id"].head(3).to_list()
            raise InputError(
                f"None of the log's {side} is in {table.name}. The log has ids such as {quoted(ours)}, the "
                f"table {listed(theirs)}. Save both with the same ids, as text: a spreadsheet drops leading "
                "zeros and rounds long ids."
            )
        return [f"{table.name} lacks the {side} of {unlisted:,} of {counts['rows']:,} rows."]

    def _nothing_read(self) -> InputError:
        if self.typed.parser.first_fault:
            return InputError(f"No row can be read. The first: {self.typed.parser.first_fault}.")
        for table in self._tables:
            if table.role == "unlabelled" and self.purpose != "candidates":
                return InputError(
                    f"{table.name} has no labels. It can be ranked, but is no log to learn from."
                )
        name = "The table" if kind_of(self._first_part) else self._first_part
        return InputError(f"{name} has no rows. Give a log with at least one.")


def _side(tables: Sequence[Table], side: Side, options: ReadOptions) -> SideTable:
    return side_table([table for table in tables if table.role == side], side, options)
