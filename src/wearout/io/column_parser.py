"""Typing one batch of a table's columns. Each unreadable row is refused, or set aside and counted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from wearout.data import scalars
from wearout.data.scalars import FALSE, NULL_IDS, NULL_LABELS, TRUE
from wearout.data.schema import LABEL_KINDS, REQUIRED, SCHEMA, Kind
from wearout.data.times import TimeFormat
from wearout.errors import InputError
from wearout.io import values
from wearout.io.options import ReadOptions
from wearout.io.sources.table import ASIDE, FAULT, PLACE, Table, quoted
from wearout.io.time_columns import parse_times
from wearout.io.values import ColumnScan, UnclearColumnError
from wearout.runtime.threads import ROWS_PER_TASK, in_threads

_TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum)\s*:?\s*$"
_SAMPLED_ROWS = 1000
_NUMBER_KINDS = ("number", "outcome")
_LIST_PARSERS = {"category": scalars.parse_category, "group": scalars.parse_group}


@dataclass
class ReadTally:
    """What was counted while some batches were typed. The tallies of consecutive batches add up."""

    set_aside: Counter[str] = field(default_factory=Counter)
    """Rows, by reason."""
    events: Counter[str] = field(default_factory=Counter)
    """Rows, by the name in their `event` column, which is empty for an impression that names none."""
    far_click_times: int = 0
    first_fault: str | None = None

    def add(self, later: "ReadTally") -> None:
        self.set_aside.update(later.set_aside)
        self.events.update(later.events)
        self.far_click_times += later.far_click_times
        self.first_fault = self.first_fault or later.first_fault


class ColumnParser:
    """Types the columns of tables that are read together.

    Args:
        mappings: For each table, the schema's name for a column -> the table's own.
        options: How to read them.
    """

    def __init__(self, mappings: Mapping[Table, Mapping[str, str]], options: ReadOptions):
        self.tally = ReadTally()
        self._mappings, self._options = mappings, options
        self._time_format = TimeFormat.of(options.timezone, options.time_format)
        self._scans: dict[tuple[str, Table | None], ColumnScan] = {}

    def data_rows(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows that are blank, hold totals, are damaged in the source, or that a format excludes."""
        if FAULT in batch.columns and batch[FAULT].count():
            place, fault = batch.select(PLACE, FAULT).drop_nulls().row(0)
            self._refuse(f"{table.where(place)}: {fault}", batch[FAULT].count())
            batch = batch.filter(batch[FAULT].is_null())
        if ASIDE in batch.columns and batch[ASIDE].count():
            self.tally.set_aside.update(dict(batch[ASIDE].drop_nulls().value_counts().iter_rows()))
            batch = batch.filter(batch[ASIDE].is_null())
        batch = self._without_totals(table, batch)
        blank = pl.repeat(True, len(batch), eager=True)
        for column in (batch[name] for name in self._mappings[table].values()):
            blank &= (
                column.fill_null("").str.strip_chars() == ""
                if column.dtype == pl.String
                else column.is_null()
            )
            if not blank.any():
                return batch
        return batch.filter(~blank)

    def _without_totals(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        """A row of totals has a cell such as `Total`, and lacks a value that every event has."""
        mapping = self._mappings[table]
        required = [batch[mapping[name]] for name in REQUIRED if name in mapping]
        if not table.textual or not any(column.has_nulls() for column in required):
            return batch
        texts = [batch[name] for name in mapping.values() if batch[name].dtype == pl.String]
        says_so = pl.any_horizontal(False, *(text.str.contains(_TOTAL).fill_null(False) for text in texts))
        kept = batch.filter(~(says_so & pl.any_horizontal(column.is_null() for column in required)))
        self.tally.set_aside["rows of totals"] += len(batch) - len(kept)
        return kept

    def typed(
        self, table: Table, batch: pl.DataFrame, names: Sequence[str], needed: Mapping[str, pl.Series | bool]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """The named columns, typed, and a mask of the readable rows.

        `needed` says, for some columns, in which rows a value must not be missing. For `viewed`, it says
        which rows are impressions.
        """

        def parse(name: str) -> tuple[pl.Series, pl.Series]:
            try:
                column, given = self._parse(table, name, batch[self._mappings[table][name]])
            except UnclearColumnError as unclear:
                raise InputError(f"{self._cell(table, batch, name, unclear.row)} {unclear.reason}.") from None
            bad = column.is_null() & (given | needed.get(name, False))
            # A LEFT JOIN of clicks gives 1 or nothing. In a column that also says 0, a gap is a fault.
            if name == "clicked" and bad.any() and not self._scan(name, table).any_match(FALSE):
                bad &= given
            # An empty `viewed` means "not measured", unless it may have come from such a join of views.
            if name == "viewed" and bad.any() and not self._says_only_true(name):
                bad &= given
            return column.alias(name), bad

        parsed = in_threads(parse, names) if len(batch) > ROWS_PER_TASK else list(map(parse, names))
        faulty = pl.select(pl.any_horizontal(bad for _, bad in parsed)).to_series()
        if faulty.any():
            row = faulty.arg_true()[0]
            self.refuse_rows(table, batch, next(column.name for column, bad in parsed if bad[row]), faulty)
        return pl.DataFrame([column for column, _ in parsed]), ~faulty

    def refuse_rows(self, table: Table, batch: pl.DataFrame, name: str, faulty: pl.Series) -> None:
        """Stop at the first `faulty` row, whose fault is in the named column, or count all as set aside."""
        row = faulty.arg_true()[0]
        cell = values.as_text(batch[self._mappings[table][name]][row : row + 1])
        if not values.without_null_measures(cell).has_nulls():
            advice = self._advice(name)
        elif name == "viewed":
            advice = (
                "is unclear: the column is never false, so a gap could mean not on screen or not measured. "
                "Write 0 or 1, or ignore the column with --column viewed="
            )
        else:
            advice = f"gives no {name}. Fill it in"
            if name == "item_id" and "timestamp" in self._mappings[table]:
                advice += ", or give --nothing-sent '' if no item was sent"
        self._refuse(f"{self._cell(table, batch, name, row)} {advice}", int(faulty.sum()))

    def _says_only_true(self, name: str) -> bool:
        return not self._scan(name).any_match(FALSE) and self._scan(name).any_match(TRUE)

    def _kind(self, name: str) -> Kind | None:
        """None for a `--feature`, whose values decide whether it holds numbers or labels."""
        if name in self._options.groups:
            return "group"
        if name in self._options.features:
            return "label" if name in (*self._options.label_features, *self._options.by) else None
        if name in SCHEMA:
            return "id" if name == "anonymous_id" else SCHEMA[name].kind
        return "outcome" if name in self._options.outcomes else "label"

    def _parse(self, table: Table, name: str, raw: pl.Series) -> tuple[pl.Series, pl.Series]:
        """A typed column, and a mask of the rows that gave it a value, readable or not."""
        kind = self._kind(name)
        if name in self._options.features:
            values.refuse_vectors(raw)
        if kind == "vector":
            return values.parse_vectors(raw)
        if raw.dtype in (pl.List, pl.Array) and kind in _LIST_PARSERS:
            raw = values.joined_lists(raw)
        if raw.dtype.is_nested() and kind not in _LIST_PARSERS:
            return self._parse(table, name, pl.Series(dtype=pl.String).clear(len(raw)))[0], raw.is_not_null()
        if kind in LABEL_KINDS and _has_few_texts(raw) and self._is_typed_already(table, name, raw):
            return raw, raw.is_not_null()
        column, scan = values.simplified(raw), self._scan(name)
        if kind is None:
            numeric = raw.dtype.is_decimal() or values.holds_numbers(column, scan, textual=table.textual)
            kind = "number" if numeric else "label"
        if kind in LABEL_KINDS:
            listed = values.group_labels(column, _LIST_PARSERS[kind]) if kind in _LIST_PARSERS else column
            labels = values.parse_labels(
                listed,
                NULL_IDS if kind == "id" else NULL_LABELS,
                self._scan(name, table) if table.textual else None,
            )
            is_refused = listed.is_null() & column.is_not_null() if listed is not column else False
            return labels, labels.is_not_null() | is_refused

        if column.dtype == pl.String:
            if table.textual and kind in _NUMBER_KINDS:
                others = (self._scan(each, table) for each in self._number_columns(table))
                column = values.without_thousands_points(column, self._scan(name, table), others)
            numbers = None  # Most columns of a text file hold nothing but plain numbers.
            if not (kind == "time" and self._time_format.pattern):
                numbers = values.cast_if_lossless(
                    column, pl.Int64 if kind in ("time", "flag") else pl.Float64
                )
            column = values.without_null_measures(column) if numbers is None else values.simplified(numbers)
        if kind == "time":
            return parse_times(column, self._time_format.for_column(name), scan), column.is_not_null()
        if kind == "outcome":
            return values.parse_outcomes(column, scan), column.is_not_null()
        typed = values.parse_flags(column) if kind == "flag" else values.parse_numbers(column, scan)
        return typed, column.is_not_null()

    def _number_columns(self, table: Table) -> list[str]:
        """Those of a table's columns that hold numbers, and the features, which may."""
        return [name for name in self._mappings[table] if self._kind(name) in (*_NUMBER_KINDS, None)]

    def _is_typed_already(self, table: Table, name: str, labels: pl.Series) -> bool:
        """Whether parsing changes none of a column's distinct labels."""
        texts = labels.unique().cast(pl.String)
        try:
            return self._parse(table, name, texts)[0].equals(texts, check_dtypes=True)
        except UnclearColumnError:  # Parsing the whole column will name the right row.
            return False

    def _scan(self, name: str, table: Table | None = None) -> ColumnScan:
        """The scan of a column in one table, or by default in all."""
        if (name, table) not in self._scans:
            # Click times are spelled like the timestamps, which may settle whether the day comes first.
            names = (name, "timestamp") if name == "click_time" else (name,)
            mappings = self._mappings if table is None else {table: self._mappings[table]}
            columns = [(each, own[name]) for name in names for each, own in mappings.items() if name in own]
            self._scans[name, table] = ColumnScan(columns)
        return self._scans[name, table]

    def _cell(self, table: Table, batch: pl.DataFrame, name: str, row: int) -> str:
        own_name = self._mappings[table][name]
        value = values.as_text(batch[own_name][row : row + 1]).item()
        return f"{table.where(batch[PLACE][row])}, column {quoted(own_name)}: {quoted(value or '')}"

    def _advice(self, name: str) -> str:
        kind = self._kind(name)
        if kind is None:
            return "is not a number. If the column holds labels, name it with --label-feature"
        if kind == "label" and name in self._options.by:
            return f"is not one label. Name the column with --group {name} to allow lists"
        if kind in ("id", "label"):
            return "is not one id. Give each its own row"
        if kind == "group":
            return scalars.TOO_MANY_VALUES
        if kind == "outcome":
            return "is not a number, true/false or yes/no, as an --outcome must be"
        if kind == "vector":
            return f"{scalars.NOT_A_VECTOR}. If it is no embedding, ignore it with --column embedding="
        if kind == "time":
            zone = "" if self._options.timezone == "UTC" else f" in {self._options.timezone}"
            return f"is not a time{zone}. Mend it, or describe it with --time-format"
        expected = "0/1, true/false or yes/no" if kind == "flag" else "a number"
        return f"is not {expected}. If the column is not {name}, ignore it with --column {name}="

    def _refuse(self, fault: str, count: int) -> None:
        if not self._options.skip_bad_rows:
            raise InputError(f"{fault} (--skip-bad-rows sets such rows aside).")
        self.tally.add(ReadTally(Counter({"unreadable rows": count}), first_fault=fault))


def _has_few_texts(column: pl.Series) -> bool:
    """Whether a column is categorical, or is text that repeats so much that it may as well be."""
    if column.dtype == pl.String and len(column) > _SAMPLED_ROWS:
        return column.gather_every(len(column) // _SAMPLED_ROWS).n_unique() < _SAMPLED_ROWS / 2
    return isinstance(column.dtype, pl.Categorical | pl.Enum)
