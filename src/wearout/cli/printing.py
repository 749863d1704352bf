"""Results on standard output. Users' text is never read as markup, and cannot steer the terminal."""

import codecs
import io
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from wearout.diagnosis.results import DiagnosisResults
    from wearout.evaluation.results import ComparisonResults, ResultsTable

_WIDTH = 110
_IN_ASCII = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{HORIZONTAL ELLIPSIS}": "..."})


def tolerate_narrow_encodings() -> None:
    """Make standard output spell in ASCII what its encoding lacks, as that of a pipe on Windows does."""

    def in_ascii(error: UnicodeError) -> tuple[bytes, int]:
        assert isinstance(error, UnicodeEncodeError)
        text = error.object[error.start : error.end].translate(_IN_ASCII)
        return text.encode("ascii", "backslashreplace"), error.end

    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        codecs.register_error("wearout.in_ascii", in_ascii)
        sys.stdout.reconfigure(errors="wearout.in_ascii")


def print_decision(
    diagnosis: "DiagnosisResults",
    comparison: "ComparisonResults | None",
    out: Path,
    log_arguments: Sequence[str] = (),
) -> None:
    """Print the verdict, the gain over production and the next command. The tables are left to the report."""
    from wearout.report.questions.answers import Answers
    from wearout.report.questions.decision import Decision
    from wearout.report.questions.terminal import decision_text, findings_text

    answers = Answers.of(diagnosis)
    decision = Decision(answers, comparison, log_arguments)
    for line in f"{findings_text(answers)}\n\n{decision_text(decision)}".split("\n"):
        print(_wrapped(line) if sys.stdout.isatty() else line)
    if decision.uses_ranker or decision.uses_rules:
        print("  Add --history LOG to the command below, or the server starts with no user's history.")
    print(f"\nReport: {out / 'report.html'}")
    if comparison:
        print(f"Model:  {out / 'model'} ({comparison.chosen})")
    if command := decision.command(out):
        print(f"Next:   {command}")


def _wrapped(line: str) -> str:
    """A line cut to the terminal's width, with a hanging indent if it is indented."""
    depth = len(line) - len(line.lstrip())
    indent = " " * (depth + 2 if depth else 0)
    width = min(shutil.get_terminal_size().columns, _WIDTH)
    return textwrap.fill(line, width, subsequent_indent=indent, break_on_hyphens=False)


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
