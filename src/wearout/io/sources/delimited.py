"""CSV and its kin. Polars parses the regular lines, and the `csv` module the few others.

Polars alone would pad a short row with nulls, and would lose the rows between two stray quotes.
"""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain

import polars as pl

from wearout.errors import InputError
from wearout.io.formulas import unescape_formulas
from wearout.io.sources.table import (
    MOST_COLUMNS,
    PLACE,
    Table,
    check_width,
    quoted,
    unique_names,
    with_faults,
)
from wearout.io.sources.text import LONGEST_LINE, TextFile, join_lines, split_lines

HeaderScore = Callable[[Sequence[str]], float]
"""The share of the required columns that some names supply."""

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 200
_MOST_LINES_A_ROW = 1000
_MOST_SEARCHES = 1000
"""How often in one chunk a closing quote is sought in vain, before each line must be a whole row."""
_LONGEST_NAME, _NAMES_SOUGHT = 200, 100
_LIKE_A_TIME, _ALIKE_LINES = re.compile(r"1[0-9]{9,18}|[0-9]{4}-[-0-9 :.TZ+]{5,}"), 5

csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))


def open_delimited(file: TextFile, separator: str | None, score: HeaderScore) -> Table:
    """A file whose header is the first line with the best `score`, under the separator that gives it."""
    lines = file.head(_HEADER_WITHIN)
    first, mark = _find_header(lines, separator, score)
    if not mark and len(lines) == _HEADER_WITHIN:
        raise InputError(
            f"{file.name} has no header in its first {_HEADER_WITHIN} lines. Remove those lines."
        )
    if not mark:
        return Table(file.name, (), lambda names: iter(()), textual=True)
    cells, used = next(_readings(lines[first:], mark))
    names = _without_empty_end([name.replace("\n", " ").strip() for name in cells])
    check_width(file.name, len(names))
    # Some exports end each row, but not the header, with a separator.
    widest = max(len(_cells(line, mark)) for line in lines[first : first + used + 1])
    unescaped = unescape_formulas(pl.Series(names, dtype=pl.String))
    columns = unique_names([name or f"column {place}" for place, name in enumerate(unescaped, 1)])
    return _Dialect(
        file, columns, mark, True, max(widest - len(names), 0), first + used, _lowered(names)
    ).table()


def open_headerless(file: TextFile, separator: str, names: Sequence[str]) -> Table:
    """A file of known columns, with no header and no quoting."""
    return _Dialect(file, names, separator, quoting=False).table()


def _find_header(lines: list[str], separator: str | None, score: HeaderScore) -> tuple[int, str]:
    """The header's index and separator. The separator is empty if all lines are blank."""
    first, mark, best = 0, "", (-1.0, False)
    for index, line in enumerate(lines):
        marks = separator if separator and separator in line else _SEPARATORS
        splits = {each: _rough_names(line, each) for each in marks}
        share, count, each = max((score(names), len(names), each) for each, names in splits.items())
        if count and (share, count > 1) > best:
            first, mark, best = index, each if each in line else separator or ",", (share, count > 1)
        if best == (1, True):
            break
    return first, mark


def _rough_names(line: str, separator: str) -> list[str]:
    cells = line.split(separator, MOST_COLUMNS)[:MOST_COLUMNS]
    return [name for cell in cells if (name := cell.strip(" \"'")) and len(name) <= _LONGEST_NAME]


def _readings(lines: list[str], separator: str) -> Iterator[tuple[list[str], int]]:
    """Each way to read the first row of `lines`, strictest first: its cells, and how many lines it takes."""
    repairs: list[Callable[[str], str]] = [
        str,
        partial(re.sub, r'\\(")|\\(\\)', r"\1\1\2"),  # Spark writes \" for "", and \\ for a backslash.
        partial(re.sub, f'" +(?={re.escape(separator)}|$)', '"'),  # Spaces follow a closing quote.
    ]
    for repair in repairs:
        rows = (repair(line) + "\n" for line in lines)
        reader = csv.reader(rows, delimiter=separator, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            yield next(reader), reader.line_num
    # Last, a quote that does not enclose a whole cell is an ordinary character.
    yield [re.sub(r'^ *"([^"]*)" *$', r"\1", cell) for cell in lines[0].split(separator)], 1


def _cells(line: str, separator: str) -> list[str]:
    return next(_readings([line], separator))[0]


def _without_empty_end(cells: list[str]) -> list[str]:
    return cells[: max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)]


def _lowered(names: list[str]) -> tuple[str, ...]:
    """A header's names, as far as two spellings of it must agree."""
    return tuple(name.strip().lower() for name in _without_empty_end(names))


@dataclass(frozen=True)
class _Dialect:
    file: TextFile
    names: Sequence[str]
    separator: str
    quoting: bool
    spare: int = 0
    """How many empty cells may follow the last column."""
    skipped: int = 0
    """How many lines precede the rows."""
    header: tuple[str, ...] = ()

    def table(self) -> Table:
        return Table(self.file.name, self.names, self.batches, textual=True, notes=self.file.notes)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        first, held = self.skipped + 1, b""
        for chunk in chain(self.file.chunks(self.skipped), [None]):
            if text := held + (chunk or "").encode():
                batch, used, held = self._batch(text, wanted, first, last=chunk is None)
                first += used
                if len(batch):
                    yield pl.DataFrame(list(map(unescape_formulas, batch))) if b"'" in text else batch

    def _batch(
        self, text: bytes, wanted: Sequence[str], first: int, last: bool
    ) -> tuple[pl.DataFrame, int, bytes]:
        """The rows in `text`, how many lines they take, and the lines that must wait for the next chunk."""
        if self._is_plain(text):
            batch = self._parse(text, list(dict.fromkeys([self.names[0], *wanted])))
            if not batch.to_series().fill_null("").str.contains(self._starts_with_names(1)).any():
                return batch[list(wanted)].with_row_index(PLACE, first), len(batch), b""
        lines = split_lines(text)
        if not text.endswith(b"\n"):
            self._check_end(lines, first)
        rows = lines.to_frame("line").with_row_index(PLACE, first)
        is_regular = lines.str.contains(self._regular(b'"' in text))
        is_header = self._repeated_headers(rows)
        if is_regular.all() and not is_header.any():
            return self._parse(text, wanted).with_columns(rows[PLACE]), len(lines), b""

        is_blank = ~pl.col("line").str.contains(rf"[^\s\x1a{self._mark}]")
        odd = rows.filter(~is_regular & ~is_header & ~is_blank)
        settled, taken, used = self._quoted_rows(lines, odd, first, last)
        is_left = (pl.col(PLACE) < first + used) & ~pl.col(PLACE).is_in(taken)
        regular = rows.filter(is_regular & ~is_header & is_left)
        parsed = self._parse(join_lines(regular["line"]), wanted).with_columns(regular[PLACE])
        indexes = [self.names.index(name) for name in wanted]
        columns = [[cells[index] or None for cells in settled.values()] for index in indexes]
        batch = pl.concat([parsed, pl.DataFrame([*columns, list(settled)], parsed.schema, orient="col")])
        return with_faults(batch, odd.filter(is_left), self._fault), used, join_lines(lines[used:])

    def _quoted_rows(
        self, lines: pl.Series, odd: pl.DataFrame, first: int, last: bool
    ) -> tuple[dict[int, list[str]], list[int], int]:
        """Read the rows that start on `odd` lines with quotes.

        Returns their cells by place, the places of all their lines, and how many of `lines` are dealt with.
        """
        settled: dict[int, list[str]] = {}
        taken: list[int] = []
        places = odd.filter(pl.col("line").str.contains('"', literal=True) & self.quoting)[PLACE]
        texts = lines.to_list() if len(places) else []
        faults = 0
        for place in places:
            start = place - first
            if taken and place <= taken[-1]:
                continue
            if start + _MOST_LINES_A_ROW > len(lines) and not last:  # The row may end in the next chunk.
                return settled, taken, start
            most_lines = _MOST_LINES_A_ROW if faults < _MOST_SEARCHES else 1
            for cells, used in _readings(texts[start : start + most_lines], self.separator):
                # A quote that is never closed must not swallow the rows up to some later stray quote.
                ends = (texts[start], texts[start + used - 1])
                is_stray = used > 1 and all(self._fits(line.split(self.separator)) for line in ends)
                if self._fits(cells) and not is_stray:
                    settled[place] = cells
                    taken += range(place, place + used)
                    break
            faults += place not in settled
        return settled, taken, len(lines)

    def _is_plain(self, text: bytes) -> bool:
        """Quickly: whether no line has a quote, and each has as many cells as there are names."""
        row = (self.separator * (len(self.names) - 1) + "\n").encode()
        marks = text.translate(None, bytes(set(range(256)) - {*row, ord('"')}))
        return len(row) > 1 and text.endswith(b"\n") and marks == row * (len(marks) // len(row))

    def _regular(self, has_quotes: bool) -> str:
        """The pattern of a line that is one whole row, on which all CSV parsers agree."""
        mark = self._mark
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)' if self.quoting and has_quotes else f"[^{mark}]*"
        return f"^{cell}(?:{mark}{cell}){{{len(self.names) - 1}}}(?:{mark} *){{0,{self.spare}}}$"

    def _fits(self, cells: list[str]) -> bool:
        width = len(self.names)
        return width <= len(cells) <= width + self.spare and not "".join(cells[width:]).strip()

    def _parse(self, text: bytes, wanted: Sequence[str]) -> pl.DataFrame:
        rows = pl.scan_csv(
            (self.separator.join(map(str, range(len(self.names)))) + "\n").encode() + text,
            separator=self.separator,
            quote_char='"' if self.quoting else None,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        return rows.select(pl.nth(self.names.index(name)).alias(name) for name in wanted).collect()

    def _check_end(self, lines: pl.Series, first: int) -> None:
        """Refuse a file that stops inside a last column of times, though it has the right number of cells."""
        *before, last = (line.rpartition(self.separator)[2] for line in lines.tail(_ALIKE_LINES + 1))
        alike = len(before) == _ALIKE_LINES and len(set(map(len, before))) == 1
        if alike and all(map(_LIKE_A_TIME.fullmatch, before)) and 0 < len(last) < len(before[0]):
            raise InputError(
                f"{self.file.name}, line {first + len(lines) - 1}: it seems cut short, at {quoted(last)}. "
                "Copy or export it again; if it is whole, end it with a line break."
            )

    def _fault(self, line: str) -> str:
        cells = _cells(line, self.separator) if self.quoting else line.split(self.separator)
        return (
            f"{quoted(line)} has {len(cells):,} cell{'s' * (len(cells) > 1)}, not {len(self.names)}. "
            f"Mend the line, and quote any value that holds {self.separator!r}. "
            f"A row may take {_MOST_LINES_A_ROW:,} lines"
        )

    def _repeated_headers(self, rows: pl.DataFrame) -> pl.Series:
        """Which lines are the header again, because files were joined end to end."""
        places = []
        for place, line in rows.filter(pl.col("line").str.contains(self._starts_with_names(2))).iter_rows():
            names = _lowered(_cells(line.lstrip("\ufeff"), self.separator))
            if names == self.header:
                places.append(place)
            elif sorted(names) == sorted(self.header):
                raise InputError(
                    f"{self.file.name}, line {place}: the header comes again, with its columns in another "
                    "order. Give the files one by one, not joined."
                )
        return rows[PLACE].is_in(places)

    def _starts_with_names(self, count: int) -> str:
        """The pattern of a line whose first `count` cells each hold one of the header's names."""
        names = [pl.escape_regex(name) for name in self.header[:_NAMES_SOUGHT] if len(name) <= _LONGEST_NAME]
        cell = f'[\ufeff "]*(?:{"|".join(names)})[ "]*(?:{self._mark}|$)'
        return "(?i)^" + cell * count

    @property
    def _mark(self) -> str:
        """The separator, as a pattern."""
        return f"\\x{ord(self.separator):02x}"
