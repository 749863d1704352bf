"""What a public format may change about reading. The defaults read an ordinary log."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from wearout.data.schema import CLICK_EVENTS, SHOWN_EVENTS
from wearout.errors import InputError
from wearout.io.options import ReadOptions
from wearout.io.sources.listing import DATA_FILES
from wearout.io.sources.table import Table, listed
from wearout.io.sources.text import TextFile

Opener = Callable[[TextFile, ReadOptions], Table]


@dataclass(frozen=True)
class Format:
    logs: Sequence[str] = DATA_FILES
    """Lower-case patterns of the log's files in a folder; likewise `items` and `users`."""
    items: Sequence[str] = ()
    users: Sequence[str] = ()
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Our name -> the format's names, best first. They go before the usual ones."""
    shown_events: Sequence[str] = SHOWN_EVENTS
    click_events: Sequence[str] = CLICK_EVENTS
    open: Opener | None = None
    """Opens a log's file that has no ordinary header; likewise `open_side`."""
    open_side: Opener | None = None
    reshape: Callable[[list[Table], ReadOptions], list[Table]] = lambda tables, options: tables
    """Turns the opened files into tables of one event a row, each with its role."""
    reshape_side: Callable[[Table], Table] = lambda table: table
    leaking_columns: str | None = None
    """A pattern of the columns that tell the future, which are never read."""
    leaking_file: str | None = None
    """Part of the name of a side table that tells the future, which is refused."""


def expect(table: Table, columns: Sequence[str], format_name: str) -> None:
    """Refuse a table that lacks some of a format's columns."""
    if missing := [name for name in columns if name not in table.columns]:
        raise InputError(
            f"{table.name} is not in the {format_name} format: it lacks {listed(missing)}. Check --format."
        )
