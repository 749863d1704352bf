"""One batch of a table's columns -> typed columns, with every unreadable row reported or set aside."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import polars as pl

from wearout.data.schema import REQUIRED
from wearout.errors import InputError
from wearout.io import values
from wearout.io.options import ReadOptions
from wearout.io.sources.table import ASIDE, FAULT, PLACE, Table, quoted
from wearout.io.times import Clock
from wearout.io.values import Survey, UnclearError
from wearout.runtime.threads import ROWS_PER_TASK, in_threads

_IDS = ("user_id", "item_id", "impression_id", "gender", "arm")
_TIMES = ("timestamp", "click_time", "published")
_FLAGS = ("clicked", "shown")
_NUMBERS = ("position", "base_score", "dwell", "age")
_TOTAL = r"(?i)^\s*((grand |sub)?totals?|sum)\s*:?\s*$"


@dataclass
class Parser:
    """Types the columns of the tables that are read together."""

    mappings: Mapping[Table, Mapping[str, str]]
    """For each table: our name -> its own."""
    options: ReadOptions
    set_aside: Counter[str] = field(default_factory=Counter)
    first_fault: str | None = None

    def __post_init__(self) -> None:
        self._clock = Clock(self.options.timezone, self.options.time_format)
        self._surveys: dict[tuple[str, Table | None], Survey] = {}

    def sound_rows(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        """Without the rows that are blank, totals, unreadable in the source, or set aside by a format."""
        if FAULT in batch.columns and batch[FAULT].count():
            faulty = batch[FAULT].is_not_null()
            place, fault = batch.filter(faulty).select(PLACE, FAULT).row(0)
            self._refuse(f"{table.where(place)}: {fault}", len(batch.filter(faulty)))
            batch = batch.filter(~faulty)
        if ASIDE in batch.columns and batch[ASIDE].count():
            self.set_aside.update(dict(batch[ASIDE].drop_nulls().value_counts().iter_rows()))
            batch = batch.filter(batch[ASIDE].is_null())
        batch = self._without_totals(table, batch)
        blank = None
        for name in self.mappings[table].values():
            column = batch[name]
            empty = (
                column.is_null() | (column.str.strip_chars() == "")
                if column.dtype == pl.String
                else column.is_null()
            )
            blank = empty if blank is None else blank & empty
            if not blank.any():
                return batch
        return batch if blank is None else batch.filter(~blank)

    def _without_totals(self, table: Table, batch: pl.DataFrame) -> pl.DataFrame:
        """A row of totals says so, and lacks something that every event has."""
        mapping = self.mappings[table]
        required = [batch[mapping[ours]] for ours in REQUIRED if ours in mapping]
        if not table.textual or not any(column.has_nulls() for column in required):
            return batch
        texts = [batch[name] for name in mapping.values() if batch[name].dtype == pl.String]
        says_so = pl.any_horizontal(False, *(text.str.contains(_TOTAL).fill_null(False) for text in texts))
        kept = batch.filter(~(says_so & pl.any_horizontal(column.is_null() for column in required)))
        self.set_aside["rows of totals"] += len(batch) - len(kept)
        return kept

    def typed(
        self, table: Table, batch: pl.DataFrame, names: Sequence[str], needed: Mapping[str, pl.Series | bool]
    ) -> tuple[pl.DataFrame, pl.Series]:
        """The columns that we call `names`, and which rows are sound. `needed` says where a value must be."""
        mapping = self.mappings[table]

        def parse(ours: str) -> tuple[pl.Series, pl.Series]:
            try:
                column, given = self._parse(table, ours, batch[mapping[ours]])
            except UnclearError as unclear:
                raise InputError(f"{self._cell(table, batch, ours, unclear.row)} {unclear.reason}.") from None
            return column.alias(ours), column.is_null() & (given | needed.get(ours, False))

        parsed = in_threads(parse, names) if len(batch) > ROWS_PER_TASK else list(map(parse, names))
        faulty = pl.select(pl.any_horizontal(bad for _, bad in parsed)).to_series()
        if faulty.any():
            row = faulty.arg_true()[0]
            self.refuse_rows(table, batch, next(column.name for column, bad in parsed if bad[row]), faulty)
        return pl.DataFrame([column for column, _ in parsed]), ~faulty

    def refuse_rows(self, table: Table, batch: pl.DataFrame, ours: str, faulty: pl.Series) -> None:
        """Stop at the first `faulty` row, whose fault is in the column `ours`, or count them as set aside."""
        row = faulty.arg_true()[0]
        missing = values.present(batch[self.mappings[table][ours]][row : row + 1]).has_nulls()
        self._refuse(f"{self._cell(table, batch, ours, row)} {self._fault(ours, missing)}", int(faulty.sum()))

    def _parse(self, table: Table, ours: str, raw: pl.Series) -> tuple[pl.Series, pl.Series]:
        """A typed column, and where it was given a value."""
        several = ours == "category" or ours in self.options.groups
        if raw.dtype.is_nested() and not (several or ours in self.options.features):
            return self._parse(table, ours, pl.Series(dtype=pl.String).clear(len(raw)))[0], raw.is_not_null()
        if isinstance(raw.dtype, pl.Categorical | pl.Enum) and (several or ours in _IDS):
            labels = values.on_categories(raw, lambda texts: self._parse(table, ours, texts)[0])
            return labels, labels.is_not_null()
        column, survey = values.plain(raw), self._survey(ours)
        undeclared = ours in self.options.features and ours not in self.options.label_features
        if ours in (*_TIMES, *_FLAGS, *_NUMBERS) or (
            undeclared and values.is_numeric(column, survey, textual=table.textual)
        ):
            return self._measure(ours, column, survey)
        if table.textual and ours not in REQUIRED:
            column = values.without_null_words(column)
        parse = values.parse_labels if several else values.parse_ids
        labels = parse(column, self._survey(ours, table), textual=table.textual)
        return labels, labels.is_not_null()

    def _measure(self, ours: str, column: pl.Series, survey: Survey) -> tuple[pl.Series, pl.Series]:
        if column.dtype == pl.String:
            number = pl.Int64 if ours in (*_TIMES, *_FLAGS) else pl.Float64
            quick = None if self._clock.pattern and ours in _TIMES else values.all_as(column, number)
            column = values.present(column) if quick is None else values.plain(quick)
        if ours in ("published", "click_time") and column.dtype == pl.String:
            column = values.only(column, ~column.str.starts_with("0000-00-00"))  # MySQL's missing date.
        if ours == "published" and column.dtype.is_integer() and column.is_between(1800, 2100).all():
            column = column.cast(pl.String) + "-01-01"
        if ours in _TIMES:
            typed = self._clock.parse(column, survey)
        elif ours in _FLAGS:
            typed = values.parse_flags(column)
        else:
            typed = values.parse_numbers(column, survey).cast(pl.Float32)
        return typed, column.is_not_null()

    def _survey(self, ours: str, table: Table | None = None) -> Survey:
        if (ours, table) not in self._surveys:
            # A click time is spelled like the showing's, which may settle whether the day comes first.
            names = (ours, "timestamp") if ours == "click_time" else (ours,)
            mappings = self.mappings if table is None else {table: self.mappings[table]}
            columns = [(each, own[name]) for name in names for each, own in mappings.items() if name in own]
            self._surveys[ours, table] = Survey(columns)
        return self._surveys[ours, table]

    def _cell(self, table: Table, batch: pl.DataFrame, ours: str, row: int) -> str:
        theirs = self.mappings[table][ours]
        value = values.as_text(batch[theirs][row : row + 1]).item()
        return f"{table.where(batch[PLACE][row])}, column {quoted(theirs)}: {quoted(value or '')}"

    def _fault(self, ours: str, missing: bool) -> str:
        ignore = f"If the column is not {ours}, ignore it with --column {ours}="
        if ours in self.options.features:
            ignore = "If the column holds labels, name it with --label-feature"
        if missing:
            return f"gives no {ours}. Fill it in"
        if ours in _IDS:
            return "is not one id. Give each its own row"
        if ours in _TIMES:
            zone = "" if self._clock.zone == "UTC" else f" in {self._clock.zone}"
            return f"is not a time{zone}. Mend it, or describe it with --time-format"
        return f"is not {'0/1, true/false or yes/no' if ours in _FLAGS else 'a number'}. {ignore}"

    def _refuse(self, fault: str, count: int) -> None:
        if not self.options.skip_bad_rows:
            raise InputError(f"{fault} (--skip-bad-rows sets such rows aside).")
        self.set_aside["unreadable rows"] += count
        self.first_fault = self.first_fault or fault
