"""Results on standard output. Users' text is never read as markup, and cannot steer the terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from wearout.evaluation.results import ResultsTable

_WIDTH = 110


def print_table(table: "ResultsTable") -> None:
    from wearout.evaluation.papers.typeset import one_line

    rows = [[one_line(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"\n{one_line(table.title)}")
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    for number, columns in enumerate(_side_by_side(widths, room)):
        if number:
            print()
        for row in rows:
            print("  ".join((row[0].ljust(widths[0]), *(row[c].rjust(widths[c]) for c in columns))).rstrip())
    if table.note:
        print(textwrap.fill(one_line(table.note), min(room, _WIDTH)))


def _side_by_side(widths: list[int], room: int) -> list[list[int]]:
    """The columns after the first, in runs that fit beside it."""
    runs: list[list[int]] = [[]]
    for column in range(1, len(widths)):
        if runs[-1] and widths[0] + sum(2 + widths[c] for c in (*runs[-1], column)) > room:
            runs.append([])
        runs[-1].append(column)
    return runs


def print_findings(conclusion: str, tables: Iterable["ResultsTable"], notes: Iterable[str]) -> None:
    from wearout.evaluation.papers.typeset import one_line

    print(one_line(conclusion))
    for table in tables:
        print_table(table)
    for note in notes:
        print(f"\n{one_line(note)}")


def exit_if_any_failed(failures: Mapping[str, str]) -> None:
    """Call this inside `resumable`, so that the checkpoints stay for the next try."""
    if failures:
        print(
            f"Error: {', '.join(failures)} failed. The other results are written, and the same command "
            "fits only what is missing.",
            file=sys.stderr,
        )
        raise typer.Exit(1)
