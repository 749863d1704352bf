"""Converting raw columns to ids, labels, flags and numbers, with null where a value is unreadable.

What a value means is defined in `data.scalars`. This module applies those rules to whole columns, and adds
the checks that need a whole column, such as whether a spreadsheet has rounded its ids.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from wearout.data import scalars
from wearout.data.schema import MOST_EMBEDDING_WIDTH
from wearout.io.sources.table import Table

ROUNDED_BY_SPREADSHEET = r"^[1-9]([.,][0-9]{1,5})?E\+(09|[12][0-9])$"
_ROUNDED_AS_FLOAT = r"^[1-9][.,][0-9]+[eE]\+(09|[12][0-9])$"
_CUT_TO_15_DIGITS = r"^[1-9][0-9]{14}00+$"
"""A spreadsheet keeps 15 digits of a number, and writes zeros for the rest."""
_ROUNDED_ID = "is an id that a spreadsheet has rounded. Export the column as text"
_WHOLE_FLOAT = r"^(-?(?:0|[1-9][0-9]*))[.,]0+$"
"""pandas writes 42 as 42.0 once a column has a gap."""
_FORMULA = r'^="(.*)"$'
"""Exports for spreadsheets write ="007" to keep the zeros."""
_NUMBER = r"[-+]?([0-9]*[.,'\s])*[0-9]+([eE][-+]?[0-9]+)?"
_THOUSANDS_POINTS = r"^\s*[-+]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]+)?\s*$"
_AMOUNT = rf"^-?\p{{Sc}}?\s?{_NUMBER}\s?[\p{{Sc}}%]?$"
"""Prices and percentages are numbers that the user must mend, not labels."""
_VECTOR = r"^[\[{(]\s*[-+.0-9eE]+([\s,;]+[-+.0-9eE]+)+\s*[\]})]$|^(-?[0-9]*\.[-0-9eE]+([\s,;|]+|$)){2,}$"
_UUID_PARTS = "^(.{8})(.{4})(.{4})(.{4})(.{12})$"


class UnclearColumnError(Exception):
    """A whole column cannot be read safely. `reason` completes a sentence about the first of `rows`."""

    def __init__(self, rows: pl.Series, reason: str):
        self.row, self.reason = rows.arg_true()[0], reason


@dataclass
class ColumnScan:
    """Answers questions about the text of a whole column, so that no result depends on where a batch ends.

    Each question reads the column again, from every table in `columns`, and its answer is remembered.
    Missing values are passed over.
    """

    columns: Sequence[tuple[Table, str]]
    _answers: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def any_match(self, pattern: str, unless: str = "^$") -> bool:
        """Whether some value matches `pattern` and does not match `unless`."""
        key = ("any", pattern, unless)
        if key not in self._answers:
            self._answers[key] = any(_any_match(text.unique(), pattern, unless) for text in self._texts())
        return self._answers[key]

    def all_match(self, pattern: str, batch: pl.Series, among: str = ".") -> bool:
        """Whether some of `batch` matches `pattern`, and so does every value of the column that is `among`.

        The top of the batch usually disproves this, and then the column is not read again.
        """
        key = ("any", among, pattern)
        if key not in self._answers and _any_match(_present(batch.drop_nulls().head(100)), among, pattern):
            self._answers[key] = True
        if self._answers.get(key) or not as_text(batch).str.contains(pattern).any():
            return False
        return not self.any_match(among, unless=pattern)

    def share(self, pattern: str) -> float:
        """The share of the values that match, which is 1 if there are none."""
        key = ("share", pattern)
        if key not in self._answers:
            counts = [(text.str.contains(pattern).sum(), len(text)) for text in self._texts()]
            total = sum(rows for _, rows in counts)
            self._answers[key] = sum(hits for hits, _ in counts) / total if total else 1
        return self._answers[key]

    def matches(self, pattern: str) -> set[str]:
        """The distinct pieces of text that match. There should be few."""
        key = ("matches", pattern)
        if key not in self._answers:
            found = (text.unique().str.extract(pattern, 0).drop_nulls().unique() for text in self._texts())
            self._answers[key] = set().union(*found)
        return self._answers[key]

    def _texts(self) -> Iterator[pl.Series]:
        return (_present(batch[name]) for table, name in self.columns for batch in table.batches([name]))


def _present(column: pl.Series) -> pl.Series:
    return without_null_measures(as_text(column)).drop_nulls()


def _any_match(text: pl.Series, pattern: str, unless: str) -> bool:
    return bool((text.str.contains(pattern) & ~text.str.contains(unless)).any())


def simplified(column: pl.Series) -> pl.Series:
    """A column as text, integers, floats, Booleans or times. Of a list, the first element is kept."""
    while column.dtype in (pl.List, pl.Array):
        column = (column.arr.to_list() if column.dtype == pl.Array else column).list.first()
    if column.dtype.is_float():
        return column.fill_nan(None)
    if column.dtype.is_integer() or column.dtype in (pl.Boolean, pl.Datetime, pl.Date, pl.Duration):
        return column
    return as_text(column)


def as_text(column: pl.Series) -> pl.Series:
    """Any column as text. Decimals lose their trailing zeros, and UUIDs get their usual dashes."""
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Duration):
        texts = [None if value is None else str(value) for value in column.to_list()]
        return pl.Series(texts, dtype=pl.String)
    if column.dtype.is_decimal():
        return column.cast(pl.String).str.replace(r"\.0*$|(\.[0-9]*[1-9])0+$", "$1")
    if column.dtype == pl.Binary:
        # Bytes are text if they are valid UTF-8. A UUID's 16 bytes can be that by chance, but then they
        # almost surely hold a control character.
        digits = column.bin.encode("hex")
        is_uuid = (column.bin.size() == 16) & digits.str.contains("^(..)*[01]")
        with suppress(pl.exceptions.PolarsError):
            if not is_uuid.any():
                return column.cast(pl.String)
        return digits.str.replace(_UUID_PARTS, "$1-$2-$3-$4-$5")
    return column.cast(pl.String)


def null_unless(column: pl.Series, keep: pl.Series) -> pl.Series:
    """The column, with null wherever `keep` is not true."""
    if keep.all() and keep.null_count() == column.null_count():
        return column
    return pl.select(pl.when(keep).then(column)).to_series()


def without_null_measures(text: pl.Series) -> pl.Series:
    """Text without padding, and null for the words that stand for a missing time, flag or number."""
    text = text.str.strip_chars()
    return null_unless(text, ~text.str.contains(scalars.NULL_MEASURE))


def map_distinct(column: pl.Series, parse: Callable[[Any], Any], dtype: type[pl.DataType]) -> pl.Series:
    """Call `parse` once for each distinct value. The result is null where it raises ValueError."""
    distinct, parsed = column.drop_nulls().unique(), []
    for value in distinct:
        try:
            parsed.append(parse(value))
        except ValueError:
            parsed.append(None)
    if not parsed:
        return column.cast(dtype)
    return column.replace_strict(distinct, pl.Series(parsed, dtype=dtype), default=None, return_dtype=dtype)


def cast_if_lossless(column: pl.Series, dtype: type[pl.DataType]) -> pl.Series | None:
    """The column cast to `dtype`, or None if that would lose a value."""
    for part in (column.head(100), column):
        cast = part.cast(dtype, strict=False)
        if cast.null_count() != part.null_count():
            return None
    return cast


def integers_if_exact(text: pl.Series) -> pl.Series:
    """Text as integers, if writing them gives the same text again: `7`, but not `007`."""
    integers = cast_if_lossless(text, pl.Int64)
    if integers is None:
        return text
    doubtful = text < "1"  # It starts with a zero or a sign.
    return integers if (integers.filter(doubtful).cast(pl.String) == text.filter(doubtful)).all() else text


def parse_labels(column: pl.Series, null_words: frozenset[str], scan: ColumnScan | None) -> pl.Series:
    """Ids or labels, as integers or text. `scan` is given for a text file, and covers only that file."""
    if column.dtype.is_integer():
        return column
    if column.dtype.is_float():
        if (rounded := column.abs() >= (2**53 if column.dtype == pl.Float64 else 2**24)).any():
            raise UnclearColumnError(rounded, scalars.FLOAT_ID_TOO_LARGE)
        if (column == column.floor()).all():
            return column.cast(pl.Int64)
        return column.cast(pl.String).str.strip_suffix(".0")
    text = as_text(column)
    if scan:
        cut = scan.all_match(_CUT_TO_15_DIGITS, text)
        if cut and text.filter(text.str.slice(14, 1) != "0").n_unique() >= 10:
            raise UnclearColumnError(text.is_not_null(), _ROUNDED_ID)
        if (integers := integers_if_exact(text)) is not text:
            return integers
    text = text.str.strip_chars()
    if scan and scan.all_match(_FORMULA, text):
        text = text.str.replace(_FORMULA, "$1")
    text = null_unless(text, ~text.is_in(null_words))
    return integers_if_exact(_without_float_notation(text, scan)) if scan else text


def _without_float_notation(text: pl.Series, scan: ColumnScan) -> pl.Series:
    """Ids that were saved as floats, if none has lost digits that way."""
    if text.str.contains("+", literal=True).any():
        rounded = text.str.contains(_ROUNDED_AS_FLOAT)
        if scan.all_match(f"^{_NUMBER}$", text):
            rounded |= text.str.contains(ROUNDED_BY_SPREADSHEET)
        if rounded.any():
            raise UnclearColumnError(rounded, _ROUNDED_ID)
    if scan.all_match(_WHOLE_FLOAT, text):
        text = text.str.replace(_WHOLE_FLOAT, "$1")
        if (rounded := text.cast(pl.Float64, strict=False).abs() >= 2**53).any():
            raise UnclearColumnError(rounded, scalars.FLOAT_ID_TOO_LARGE)
    return text


def joined_lists(column: pl.Series) -> pl.Series:
    """A column of lists as text such as `a|b`. If no list has several elements, they keep their type."""
    lists = column.arr.to_list() if column.dtype == pl.Array else column
    lengths = lists.list.len().fill_null(0)
    if not (lengths > 1).any():
        return simplified(column)
    elements = parse_labels(simplified(lists.filter(lengths > 0).explode()), frozenset(), None)
    rows = np.repeat(np.arange(len(lists)), lengths.to_numpy())
    by_row = pl.DataFrame({"row": rows, "label": elements.cast(pl.String)}).group_by("row")
    joined = by_row.agg(pl.col("label").str.join(scalars.GROUP_SEPARATOR))
    return pl.Series(dtype=pl.String).clear(len(lists)).scatter(joined["row"], joined["label"])


def group_labels(column: pl.Series, parse: Callable[[str], str | None]) -> pl.Series:
    """Apply `parse_group` or `parse_category` to the values that it could change: lists, and accents.

    A value that `parse` refuses becomes null, and a list with no label in it becomes empty text.
    """
    if column.dtype != pl.String:
        return column
    distinct = column.drop_nulls().unique()
    unusual = distinct.filter(
        distinct.str.contains(r"[|,;\[{]") | (distinct.str.normalize("NFC") != distinct)
    )
    if unusual.is_empty():
        return column
    return column.replace(unusual, map_distinct(unusual, lambda text: parse(text) or "", pl.String))


def parse_vectors(column: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Lists of Float32, and a mask of the rows that give a vector. An empty or all-zero one is missing."""
    if column.dtype == pl.Array:
        column = column.arr.to_list()
    if column.dtype != pl.List:
        column = without_null_measures(as_text(column)).str.extract_all(scalars.VECTOR_ELEMENT)
    if isinstance(column.dtype, pl.List) and column.dtype.inner.is_nested():
        return pl.Series(dtype=pl.List(pl.Float32)).clear(len(column)), column.is_not_null()
    vectors = column.cast(pl.List(pl.Float32), strict=False)
    is_finite = vectors.list.eval(pl.element().is_finite().fill_null(False)).list.all()
    is_given = (~is_finite | (vectors.list.min() != 0) | (vectors.list.max() != 0)).fill_null(False)
    is_readable = is_finite & vectors.list.len().is_between(2, MOST_EMBEDDING_WIDTH)
    return null_unless(vectors, is_given & is_readable), is_given


def parse_outcomes(column: pl.Series, scan: ColumnScan) -> pl.Series:
    """Float32: numbers, or flags as 0 and 1."""
    if column.dtype == pl.String:
        column = column.str.replace(scalars.TRUE, "1").str.replace(scalars.FALSE, "0")
    return parse_numbers(column, scan)


def parse_flags(column: pl.Series) -> pl.Series:
    if column.dtype == pl.Boolean:
        return column
    if column.dtype.is_numeric():
        return null_unless(column == 1, (column == 0) | (column == 1))
    return map_distinct(as_text(column), scalars.parse_flag, pl.Boolean)


def parse_numbers(column: pl.Series, scan: ColumnScan) -> pl.Series:
    """Float32. Text may have decimal commas, or marks between thousands, if the column shows which."""
    if column.dtype == pl.Duration:
        column = column.dt.total_microseconds() / 1e6
    elif column.dtype.is_temporal():
        column = column.clear(len(column))
    elif column.dtype == pl.String and cast_if_lossless(column, pl.Float64) is None:
        column = column.str.replace("\u2212", "-").str.replace_all(scalars.THOUSANDS_SPACE, "$1")
        if (commas := column.str.contains(r"^[-+]?[0-9.]*(,[0-9.]+)+([eE][-+]?[0-9]+)?$")).any():
            decimal_comma = scan.any_match(scalars.DECIMAL_COMMA)
            if decimal_comma == scan.any_match(scalars.DECIMAL_POINT):
                raise UnclearColumnError(commas, scalars.AMBIGUOUS_COMMA)
            column = column.str.replace_all(r"\." if decimal_comma else ",", "").str.replace(",", ".")
    numbers = column.cast(pl.Float64, strict=False)
    return null_unless(numbers, numbers.abs() < scalars.LARGEST_NUMBER).cast(pl.Float32)


def without_thousands_points(text: pl.Series, scan: ColumnScan, others: Iterable[ColumnScan]) -> pl.Series:
    """Numbers in a text file, without their points if those stand between thousands, as in `1.250,5`.

    A column in which every point could be either mark holds decimals. It is refused if that is in doubt: if
    one of the file's `others` has decimal commas, or if it writes both `850` and `1.250`.
    """
    is_long = text.str.len_bytes() >= len("1.250")
    if not is_long.any() or not scan.all_match(_THOUSANDS_POINTS, text, among=r"\."):
        return text
    if scan.any_match(scalars.DECIMAL_COMMA):
        return text.str.replace_all(".", "", literal=True)
    has_needless_zero = scan.any_match(r"\.[0-9]{2}0$") and scan.any_match(r"^[-+]?[1-9][0-9]{0,2}$")
    if has_needless_zero or any(other.any_match(scalars.DECIMAL_COMMA) for other in others):
        raise UnclearColumnError(
            text.str.contains(_THOUSANDS_POINTS),
            "could hold a decimal point or a mark between thousands. Write 1250 or 1.25",
        )
    return text


def refuse_vectors(column: pl.Series) -> None:
    """Refuse a `--feature` whose cells hold several values, of which only a part could be used."""
    if column.dtype.is_nested() or column.dtype == pl.String:
        vectors = column.is_not_null() if column.dtype.is_nested() else column.str.contains(_VECTOR)
        if vectors.any():
            raise UnclearColumnError(
                vectors,
                "is a list or vector, and a --feature takes one value. Give each its own column, "
                "or name the column with --group or --column embedding=NAME",
            )


def holds_numbers(column: pl.Series, scan: ColumnScan, *, textual: bool) -> bool:
    """Whether a `--feature` holds numbers, perhaps with a few bad cells, rather than labels."""
    if column.dtype == pl.String:
        return textual and scan.share(_AMOUNT) > 2 / 3 and not scan.any_match("^0[0-9]")
    return column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Duration)
