"""CSV and its kin. Polars parses the regular lines; the few others are settled one by one."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, takewhile
from typing import IO

import polars as pl

from wearout.errors import InputError
from wearout.io.sources.table import (
    MOST_COLUMNS,
    PLACE,
    Table,
    check_width,
    quoted,
    unique_names,
    with_faults,
)
from wearout.io.sources.text import TextFile, joined, split_lines

SEPARATORS = ",;\t|"
_HEADER_WITHIN = 200
_MOST_CELLS = 16_384
"""With the empty ones at a line's end, which a spreadsheet may write out to its last column."""
_MOST_LINES_A_ROW = 1000
_LONGEST_NAME, _NAMES_SOUGHT = 200, 100
_LIKE_A_TIME, _ALIKE_LINES = re.compile(r"1[0-9]{9,18}|[0-9]{4}-[-0-9 :.TZ+]{5,}"), 5


def header_cells(line: str, separators: str = SEPARATORS) -> list[str]:
    """Roughly the names that a line would give as a header."""
    cells = re.split(f"[{re.escape(separators)}]", line, maxsplit=MOST_COLUMNS)[:MOST_COLUMNS]
    return [name for cell in cells if (name := cell.strip(" \"'")) and len(name) <= _LONGEST_NAME]


def open_delimited(file: TextFile, separator: str | None, recognised: Callable[[list[str]], float]) -> Table:
    """A file with a header: the first line that has the greatest `recognised` share of the required names.

    The separator is the one that brings out those names.
    """
    lines = file.head(_HEADER_WITHIN)
    first, mark, best = 0, "", (0.0, False)
    for number, line in enumerate(lines):
        marks = separator if separator and separator in line else SEPARATORS
        splits = {each: header_cells(line, each) for each in marks}
        share, count, each = max((recognised(cells), len(cells), each) for each, cells in splits.items())
        if count and (not mark or (share, count > 1) > best):
            first, mark, best = number, each if each in line else separator or ",", (share, count > 1)
        if best == (1, True):
            break
    if not mark and len(lines) == _HEADER_WITHIN:
        raise InputError(
            f"{file.path} has no header in its first {_HEADER_WITHIN} lines. Remove those lines."
        )
    if not mark:
        return Table(str(file.path), (), lambda names: iter(()), textual=True)
    header, after = lines[first], first + 1
    if re.search(f'(?:^|{re.escape(mark)})"[^"]*$', header):  # A name that is wrapped over several lines.
        after = next((n + 1 for n in range(after, len(lines)) if lines[n].count('"') % 2), after)
        header = " ".join(lines[first:after])
    names = [name.strip() for name in _cells(header, mark)]
    spare = _empty_at_end(names) if len(names) <= _MOST_CELLS else 0
    names = names[: len(names) - spare]
    check_width(file.path, len(names))
    if after < len(lines):  # Some exports end each row, but not the header, with a separator.
        spare = max(spare, _empty_at_end(_cells(lines[after], mark)[len(names) :]))
    columns = unique_names([name or f"column {place}" for place, name in enumerate(names, 1)])
    return _Dialect(file, columns, mark, True, spare, after, _compared(names)).table()


def open_headerless(file: TextFile, separator: str, names: Sequence[str]) -> Table:
    """A file of known columns, with no header and no quoting."""
    return _Dialect(file, names, separator, quoting=False).table()


def _cells(line: str, separator: str) -> list[str]:
    """A line's cells, where a quote that does not enclose a cell is an ordinary character."""
    mark = re.escape(separator)
    pattern = f'{mark}(?: *"((?:[^"]++|"")*+)" *(?={mark}|$)|([^{mark}]*))'
    cells = islice(re.finditer(pattern, separator + line), _MOST_CELLS + 1)
    return [(cell[1] or "").replace('""', '"') or cell[2] or "" for cell in cells]


def _compared(names: Sequence[str]) -> tuple[str, ...]:
    """A header's names, as far as two spellings of it must agree."""
    plain = [name.strip().lower() for name in names]
    return tuple(plain[: len(plain) - _empty_at_end(plain)])


def _empty_at_end(cells: list[str]) -> int:
    return len(list(takewhile(lambda cell: not cell.strip(), reversed(cells))))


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
        return Table(str(self.file.path), self.names, self.batches, textual=True, notes=self.file.notes)

    def batches(self, wanted: Sequence[str]) -> Iterator[pl.DataFrame]:
        with self.file.stream() as stream:
            for _ in range(self.skipped):
                stream.readline()
            first, ahead = self.skipped + 1, list[str]()
            while text := ("".join(ahead) + self.file.read_chunk(stream)).encode():
                ahead.clear()
                batch, used = self._batch(text, wanted, first, stream, ahead)
                first += used
                yield batch

    def _batch(
        self, text: bytes, wanted: Sequence[str], first: int, stream: IO[str], ahead: list[str]
    ) -> tuple[pl.DataFrame, int]:
        """The rows that start in `text`, and how many lines they take. Lines read beyond are left `ahead`."""
        if self._is_plain(text):
            batch = self._parse(text, list(dict.fromkeys([self.names[0], *wanted])))
            starts = batch.to_series().fill_null("")
            if not (self.header and starts.str.contains(f"(?i)^{self._any_name}").any()):
                return batch[list(wanted)].with_row_index(PLACE, first), len(batch)
        lines = split_lines(text)
        if not text.endswith(b"\n"):
            self._check_end(lines, first)
        rows = lines.to_frame("line").with_row_index(PLACE, first)
        rows = rows.with_columns(
            regular=pl.col("line").str.contains(self._regular(b'"' in text)),
            header=pl.col(PLACE).is_in(self._headers(rows)),
        )
        if rows["regular"].all() and not rows["header"].any():
            return self._parse(text, wanted).with_columns(rows[PLACE]), len(lines)

        def following(index: int) -> Iterator[str]:
            for later in count(index):
                if later >= len(lines) + len(ahead) and (line := self.file.read_line(stream)):
                    ahead.append(line)
                if later >= min(index + _MOST_LINES_A_ROW - 1, len(lines) + len(ahead)):
                    return
                yield lines[later] if later < len(lines) else ahead[later - len(lines)].removesuffix("\n")

        batch, end = self._mixed(
            rows.filter(~pl.col("header")), wanted, lambda place: following(place - first + 1)
        )
        used = max(len(lines), end - first)
        del ahead[: used - len(lines)]
        return batch, used

    def _mixed(
        self, rows: pl.DataFrame, wanted: Sequence[str], after: Callable[[int], Iterator[str]]
    ) -> tuple[pl.DataFrame, int]:
        """The rows in lines that are not all regular, and the place after the last row with quotes."""
        odd = rows.filter(~pl.col("regular") & pl.col("line").str.contains(rf"[^\s\x1a{self._mark}]"))
        settled: dict[int, list[str]] = {}
        inside, end = list[int](), 0
        with_quotes = odd.filter(pl.col("line").str.contains('"', literal=True) & self.quoting)
        for place, line in with_quotes.select(PLACE, "line").iter_rows():
            if place >= end:
                cells, used = self._record(line, after(place))
                end = place + used
                inside += range(place + 1, end)
                if self._fits(cells):
                    settled[place] = cells
        regular = rows.filter(pl.col("regular") & ~pl.col(PLACE).is_in(inside))
        batch = pl.DataFrame(
            [pl.Series(name, [cells[index] or None for cells in settled.values()], pl.String)
             for name, index in zip(wanted, map(self.names.index, wanted), strict=True)]
            + [pl.Series(PLACE, list(settled), rows[PLACE].dtype)]
        )  # fmt: skip
        if len(regular):
            parsed = self._parse(joined(regular["line"]), wanted).with_columns(regular[PLACE])
            batch = pl.concat([batch, parsed], how="diagonal")
        return with_faults(batch, odd.filter(~pl.col(PLACE).is_in([*settled, *inside])), self._fault), end

    def _is_plain(self, text: bytes) -> bool:
        """Quickly: whether no line has a quote, and each has as many cells as there are names."""
        row = (self.separator * (len(self.names) - 1) + "\n").encode()
        marks = text.translate(None, bytes(set(range(256)) - {*row, ord('"')}))
        return len(row) > 1 and text.endswith(b"\n") and marks == row * (len(marks) // len(row))

    def _check_end(self, lines: pl.Series, first: int) -> None:
        """A file that stops inside a last column of times still has the right number of cells."""
        *before, last = (line.rpartition(self.separator)[2] for line in lines.tail(_ALIKE_LINES + 1))
        alike = len(before) == _ALIKE_LINES and len(set(map(len, before))) == 1
        if alike and all(map(_LIKE_A_TIME.fullmatch, before)) and 0 < len(last) < len(before[0]):
            raise InputError(
                f"{self.file.path}, line {first + len(lines) - 1}: it seems cut short, at {quoted(last)}. "
                "Copy or export it again; if it is whole, end it with a line break."
            )

    def _fault(self, line: str) -> str:
        has_quotes = self.quoting and '"' in line
        cells = len(_cells(line, self.separator)) if has_quotes else line.count(self.separator) + 1
        return (
            f"{quoted(line)} has {cells:,} cell{'s' * (cells > 1)}, not {len(self.names)}. Mend the line, "
            f"and quote any value that holds {self.separator!r}. A row may take {_MOST_LINES_A_ROW:,} lines"
        )

    def _headers(self, rows: pl.DataFrame) -> list[int]:
        """The places where the header comes again, because files were joined end to end."""
        if not self.header:
            return []
        places = []
        for place, line in rows.filter(pl.col("line").str.contains(f"(?i)^{self._any_name * 2}")).iter_rows():
            names = _compared(_cells(line.lstrip("\ufeff"), self.separator))
            if names == self.header:
                places.append(place)
            elif sorted(names) == sorted(self.header):
                raise InputError(
                    f"{self.file.path}, line {place}: the header comes again, with its columns in another "
                    "order. Give the files one by one, not joined."
                )
        return places

    @cached_property
    def _any_name(self) -> str:
        """The pattern of a cell that holds one of the header's names."""
        names = "|".join(
            pl.escape_regex(name) for name in self.header[:_NAMES_SOUGHT] if len(name) <= _LONGEST_NAME
        )
        return f'[\ufeff "]*(?:{names})[ "]*(?:{self._mark}|$)'

    @property
    def _mark(self) -> str:
        return f"\\x{ord(self.separator):02x}"

    def _regular(self, has_quotes: bool) -> str:
        """The pattern of a line that is one whole row, on which all CSV parsers agree."""
        mark = self._mark
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)' if self.quoting and has_quotes else f"[^{mark}]*"
        return f"^{cell}(?:{mark}{cell}){{{len(self.names) - 1}}}(?:{mark} *){{0,{self.spare}}}$"

    def _parse(self, text: bytes, wanted: Sequence[str]) -> pl.DataFrame:
        rows = pl.scan_csv(
            (self.separator.join(map(str, range(len(self.names)))) + "\n").encode() + text,
            separator=self.separator,
            quote_char='"' if self.quoting else None,
            infer_schema=False,
            truncate_ragged_lines=True,
        )
        return rows.select(pl.nth(self.names.index(name)).alias(name) for name in wanted).collect()

    def _record(self, line: str, following: Iterator[str]) -> tuple[list[str], int]:
        """The cells of the row that starts with `line`, and how many lines it takes."""
        alone, lines = _cells(line, self.separator), [line]
        left_open, closed = self._quotes
        if len(alone) > _MOST_CELLS or not left_open.fullmatch(line):
            return alone, 1
        for later in following:
            lines.append(later)
            if '"' in later and not left_open.fullmatch('"' + later):
                break
        cells = _cells("\n".join(lines), self.separator)
        # A quote that is never closed must not swallow the rows up to some later stray quote.
        stray = self._fits(alone) and self._fits(lines[-1].split(self.separator, _MOST_CELLS))
        whole = len(lines) > 1 and self._fits(cells) and closed.fullmatch('"' + lines[-1])
        return (cells, len(lines)) if whole and not stray else (alone, 1)

    @cached_property
    def _quotes(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        """The patterns of a line that ends inside a quoted cell, and of one that does not."""
        opened = ' *"(?:[^"]++|"")*+'
        cell = f'(?:{opened}" *|(?! *")[^{self._mark}]*+)'
        before = f"(?:{cell}{self._mark})*+"
        return re.compile(before + opened), re.compile(before + cell)

    def _fits(self, cells: list[str]) -> bool:
        return 0 <= len(cells) - len(self.names) <= min(self.spare, _empty_at_end(cells))
