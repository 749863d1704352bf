"""Raw columns -> ids, flags and numbers. Each parser gives null where a value is missing or unreadable."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from wearout.data.scalars import FLAGS, SEVERAL_LABELS
from wearout.io.sources.table import Table

_MISSING = ("", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "nil", "<na>", "\\n", "-")
_NO_LABEL = ("N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N")
"""Fewer than `_MISSING`: `none` may be an experiment's arm, and `NA` a region."""
_LONGEST_VALUE = 1000
"""No time, flag or number is longer, and the patterns for them take memory in proportion."""
_POINTED = r"^-?(0|[1-9][0-9]*)[.,]0+$"
_AS_FORMULA = r'^="(.*)"$'
_FLOAT_ID = r"^[1-9][.,][0-9]+[eE]\+(09|[12][0-9])$"
_NUMBER = r"[-+]?([0-9]*[.,'\s])*[0-9]+([eE][-+]?[0-9]+)?"
ROUNDED_BY_SPREADSHEET = r"^[1-9]([.,][0-9]{1,5})?E\+(09|[12][0-9])$"
_ROUNDED_ID = "is an id that a spreadsheet has rounded. Export the column as text"
_FLOAT_TOO_LARGE = "is a float too large to be an exact id. Save ids as text or integers"

Test = Callable[[pl.Series], pl.Series]


class UnclearError(Exception):
    """A whole column cannot be read safely. `rows` marks the values that show it."""

    def __init__(self, rows: pl.Series, reason: str):
        self.row, self.reason = rows.arg_true()[0], reason


@dataclass
class Survey:
    """Looks at a whole column, over all batches and files, where one batch cannot settle its spelling."""

    columns: Sequence[tuple[Table, str]]
    _found: dict[Test, bool] = field(default_factory=dict)
    _shares: dict[Test, float] = field(default_factory=dict)
    _parts: dict[Test, set[str]] = field(default_factory=dict)

    def finds(self, test: Test) -> bool:
        """Whether `test`, which is given distinct values as text, holds for any."""
        if test not in self._found:
            self._found[test] = any(len(text) and test(text.unique()).any() for text in self._texts())
        return self._found[test]

    def never(self, test: Test, batch: pl.Series) -> bool:
        """Whether `test` holds for no value, though there are some. The top of `batch` mostly settles it."""
        if test not in self._found and test(as_text(batch.drop_nulls().head(100))).any():
            self._found[test] = True
        return batch.count() > 0 and not self.finds(test)

    def share(self, test: Test) -> float:
        """The share of the values for which `test` holds."""
        if test not in self._shares:
            counts = [(int(test(text).sum()), len(text)) for text in self._texts()]
            self._shares[test] = sum(hits for hits, _ in counts) / max(sum(rows for _, rows in counts), 1)
        return self._shares[test]

    def distinct(self, part: Test) -> set[str]:
        """All that `part` makes of the values. It should be few."""
        if part not in self._parts:
            self._parts[part] = {each for text in self._texts() for each in part(text.unique()).unique()}
        return self._parts[part]

    def _texts(self) -> Iterator[pl.Series]:
        for table, name in self.columns:
            for batch in table.batches([name]):
                yield present(as_text(batch[name])).drop_nulls()


def on_categories(column: pl.Series, parse: Callable[[pl.Series], pl.Series]) -> pl.Series:
    """`parse` on a categorical column's text; or the column itself, if that would change no category."""
    kind = column.dtype
    texts = kind.categories if isinstance(kind, pl.Enum) else column.unique().cast(pl.String)
    return column if parse(texts).equals(texts, check_dtypes=True) else parse(column.cast(pl.String))


def plain(column: pl.Series) -> pl.Series:
    """A column as text, integers, floats, Booleans or times. Of a list, the first."""
    while column.dtype in (pl.List, pl.Array):
        column = (column.arr.to_list() if column.dtype == pl.Array else column).list.first()
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype.is_decimal():
        return column.cast(pl.String)
    if column.dtype.is_integer() or column.dtype in (pl.Boolean, pl.Datetime, pl.Date, pl.Duration):
        return column
    return as_text(column)


def as_text(column: pl.Series) -> pl.Series:
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        return pl.Series(
            [None if value is None else str(value) for value in column.to_list()], dtype=pl.String
        )
    if column.dtype == pl.Binary:
        try:
            return column.cast(pl.String)
        except pl.exceptions.PolarsError:  # Such as UUIDs.
            return column.bin.encode("hex")
    return column.cast(pl.String)


def only(column: pl.Series, keep: pl.Series) -> pl.Series:
    """Null wherever `keep` is not true."""
    return column if keep.all(ignore_nulls=False) else pl.select(pl.when(keep).then(column)).to_series()


def present(column: pl.Series) -> pl.Series:
    """Without padding, and null for the words that stand for a missing time, flag or number."""
    if column.dtype != pl.String:
        return column
    text = column.str.strip_chars()
    sizes = text.str.len_bytes()
    if (sizes > _LONGEST_VALUE).any():
        text = pl.select(pl.when(sizes > _LONGEST_VALUE).then(pl.lit("...")).otherwise(text)).to_series()
    short = sizes <= 4
    return only(text, ~(short & text.str.to_lowercase().is_in(_MISSING))) if short.any() else text


def all_as(column: pl.Series, dtype: type[pl.DataType]) -> pl.Series | None:
    """The column cast, unless that loses a value."""
    for part in (column.head(100), column):
        cast = part.cast(dtype, strict=False)
        if cast.null_count() != part.null_count():
            return None
    return cast


def integers_if_exact(text: pl.Series) -> pl.Series:
    """Text as integers, if writing them gives the same text again: `7`, but not `007`."""
    integers = all_as(text, pl.Int64)
    if integers is None:
        return text
    doubtful = text < "1"
    return integers if (integers.filter(doubtful).cast(pl.String) == text.filter(doubtful)).all() else text


def parse_ids(column: pl.Series, survey: Survey, *, textual: bool) -> pl.Series:
    """Integers or text. `survey` covers the column's own file."""
    if column.dtype.is_integer():
        return column
    if column.dtype.is_float():
        if (rounded := column.abs() >= (2**53 if column.dtype == pl.Float64 else 2**24)).any():
            raise UnclearError(rounded, _FLOAT_TOO_LARGE)
        if (column == column.floor()).all():
            return column.cast(pl.Int64)
        return column.cast(pl.String).str.strip_suffix(".0")
    text = as_text(column)
    if not textual:
        return only(text, text != "")
    if survey.never(_not_cut_short, text) and text.filter(text.str.slice(14, 1) != "0").n_unique() >= 10:
        raise UnclearError(text.is_not_null(), _ROUNDED_ID)
    if (integers := integers_if_exact(text)) is not text:
        return integers
    text = text.str.strip_chars()
    # Exports for spreadsheets write ="007" to keep the zeros.
    if survey.never(_not_formula, text):
        text = text.str.replace(_AS_FORMULA, "$1")
    text = only(text, text != "")
    if text.str.contains("+", literal=True).any():
        rounded = text.str.contains(_FLOAT_ID)
        if (whole := text.str.contains(ROUNDED_BY_SPREADSHEET)).any() and not survey.finds(_not_number):
            rounded |= whole
        if rounded.any():
            raise UnclearError(rounded, _ROUNDED_ID)
    # pandas writes 42 as 42.0 once a column has a gap.
    if survey.never(_not_pointed, text):
        text = text.str.replace(r"[.,]0+$", "")
        if (rounded := text.cast(pl.Float64, strict=False).abs() >= 2**53).any():
            raise UnclearError(rounded, _FLOAT_TOO_LARGE)
    return integers_if_exact(text)


def parse_labels(column: pl.Series, survey: Survey, *, textual: bool) -> pl.Series:
    """Like ids, but of several labels in one value, the first, and with accents in their composed form."""
    if column.dtype == pl.String:
        distinct = column.drop_nulls().unique()
        first = distinct.str.strip_chars().str.normalize("NFC")
        if first.str.contains(r"[|,;\[]").any():
            found = first.str.extract_groups(SEVERAL_LABELS).struct.unnest()
            first = pl.select(pl.coalesce(*found, first).str.strip_chars()).to_series()
        if not first.equals(distinct):
            column = column.replace_strict(distinct, first, default=None)
    return parse_ids(column, survey, textual=textual)


def without_null_words(column: pl.Series) -> pl.Series:
    """An optional column of a text file, with null where a database or pandas has spelled out a gap."""
    return only(column, ~column.is_in(_NO_LABEL)) if column.dtype == pl.String else column


def parse_flags(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Boolean:
        return column
    if column.dtype.is_numeric():
        return only(column == 1, (column == 0) | (column == 1))
    text = as_text(column).str.to_lowercase().str.replace(r"^([01])[.,]0+$", "$1")
    return text.replace_strict(FLAGS, default=None, return_dtype=pl.Boolean)


def parse_numbers(column: pl.Series, survey: Survey) -> pl.Series:
    """Float64. Text may have decimal commas, or marks between thousands, if the column shows which."""
    if column.dtype == pl.Duration:
        return column.dt.total_microseconds() / 1e6
    if column.dtype.is_temporal():
        return column.clear(len(column)).cast(pl.Float64)
    if column.dtype == pl.String and all_as(column, pl.Float64) is None:
        column = _without_marks(column, survey)
    numbers = column.cast(pl.Float64, strict=False)
    return only(numbers, numbers.abs() < 3e38)


def _without_marks(text: pl.Series, survey: Survey) -> pl.Series:
    text = text.str.replace("\u2212", "-").str.replace_all(r"([0-9])[\s'\u2019]([0-9]{3})", "$1$2")
    if not (commas := text.str.contains(r"^[-+]?[0-9.]*(,[0-9.]+)+([eE][-+]?[0-9]+)?$")).any():
        return text
    decimal, point = survey.finds(_decimal_comma), survey.finds(_decimal_point)
    if decimal == point:
        raise UnclearError(commas, "could hold a decimal comma or a mark between thousands. Write 1234.5")
    return (
        text.str.replace_all(".", "", literal=True).str.replace(",", ".")
        if decimal
        else text.str.replace_all(",", "")
    )


def _decimal_comma(text: pl.Series) -> pl.Series:
    return text.str.contains(r"^[-+]?[0-9. ]*,[0-9]+([eE][-+]?[0-9]+)?$") & ~text.str.contains(_grouped(","))


def _decimal_point(text: pl.Series) -> pl.Series:
    pointed = text.str.contains(r"^[-+]?[0-9, ]*\.[0-9]+([eE][-+]?[0-9]+)?$") & ~text.str.contains(
        _grouped(r"\.")
    )
    return pointed | text.str.contains(r"^[-+]?[0-9]{1,3}(,[0-9]{3}){2,}$")


def _grouped(mark: str) -> str:
    return f"^[-+]?[1-9][0-9]{{0,2}}{mark}[0-9]{{3}}$"


def is_numeric(column: pl.Series, survey: Survey, *, textual: bool) -> bool:
    """Whether a column of unknown meaning holds numbers, perhaps with a few bad cells, rather than labels."""
    if column.dtype == pl.String:
        return textual and survey.share(_not_amount) < 1 / 3 and not survey.finds(_zero_padded)
    return column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Duration)


def _not_number(text: pl.Series) -> pl.Series:
    return ~text.str.contains(f"^{_NUMBER}$")


def _not_amount(text: pl.Series) -> pl.Series:
    """Prices and percentages are numbers to be mended, not labels."""
    return ~text.str.contains(rf"^-?\p{{Sc}}?\s?{_NUMBER}\s?[\p{{Sc}}%]?$")


def _not_cut_short(text: pl.Series) -> pl.Series:
    """A spreadsheet keeps 15 digits of a number, and writes zeros for the rest."""
    return ~text.str.contains(r"^[1-9][0-9]{14}00+$")


def _not_formula(text: pl.Series) -> pl.Series:
    return ~text.str.contains(_AS_FORMULA)


def _zero_padded(text: pl.Series) -> pl.Series:
    return text.str.contains(r"^0[0-9]")


def _not_pointed(text: pl.Series) -> pl.Series:
    return ~text.str.contains(_POINTED)
