"""`Table`: raw columns in batches, from any kind of file or frame."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

import polars as pl

from wearout.errors import InputError

PLACE = "__place__"
"""In every batch: the line or row that each row came from, counted from 1."""
FAULT = "__fault__"
"""In some batches: why a row cannot be read, or null."""
ASIDE = "__aside__"
"""In some batches: why a format sets a row aside, or null."""

_BATCH_ROWS, _BATCH_CELLS = 1_000_000, 8_000_000
MOST_COLUMNS = 2000
"""The limit on the columns of a text file, and on the keys of JSON Lines."""

POLARS_ERRORS = (pl.exceptions.PolarsError, pl.exceptions.PanicException)
"""Polars panics on some damaged input, and a panic is no `Exception`."""

Role = Literal["log", "unlabelled", "history", "items", "users", "identities"]
"""`unlabelled`: lists whose outcome is withheld. `history`: clicks that come with a data set."""


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    """What messages call it."""
    columns: Sequence[str]
    """Empty for an empty file."""
    batches: Callable[[Sequence[str]], Iterator[pl.DataFrame]]
    """Reads the named columns, and `PLACE`, from the start. It may be called again."""
    textual: bool = False
    """Whether it comes from a text file, where the integer 42 and the text "42" look the same."""
    role: Role = "log"
    notes: tuple[str, ...] = ()

    def where(self, place: int) -> str:
        return f"{self.name}, {'line' if self.textual else 'row'} {place}"

    def sample(self, names: Sequence[str]) -> Iterator[pl.DataFrame]:
        """The batches in which to look for an example of a value: all, unless reading them is costly."""
        return self.batches(names)

    def derived(
        self, columns: Sequence[str], needs: Sequence[str], change: Callable[[pl.DataFrame], pl.DataFrame]
    ) -> "Table":
        """A table of `columns`, which `change` makes from each batch.

        The batch holds `needs`, and those of the columns asked for that this table already has.
        """

        def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
            kept = [name for name in names if name in self.columns]
            return map(change, self.batches(list(dict.fromkeys([*needs, *kept]))))

        return replace(self, columns=columns, batches=batches)


def batch_rows(names: Sequence[str]) -> int:
    """How many rows of these columns to take at once."""
    return min(_BATCH_ROWS, _BATCH_CELLS // max(len(names), 1))


def frame_table(name: str, frame: pl.DataFrame) -> Table:
    """A table of a frame that is already in memory."""

    def batches(names: Sequence[str]) -> Iterator[pl.DataFrame]:
        chosen = pl.DataFrame([frame[name] for name in names])
        size = batch_rows(names)
        for start in range(0, max(len(chosen), 1), size):
            yield chosen.slice(start, size).with_row_index(PLACE, start + 1)

    return Table(name, frame.columns, batches)


def read_ahead(batches: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """The same batches, each read on another thread while the one before is in use."""
    with ThreadPoolExecutor(1) as pool:
        batch = next(batches, None)
        while batch is not None:
            coming = pool.submit(next, batches, None)
            yield batch
            batch = coming.result()


def with_faults(batch: pl.DataFrame, faulty: pl.DataFrame, describe: Callable[[str], str]) -> pl.DataFrame:
    """`batch` in the order of its places, with a row for each `line` that could not be read.

    Only the first fault is ever shown, so all get its description.
    """
    if len(faulty):
        rows = faulty.select(PLACE, pl.lit(describe(faulty.sort(PLACE)["line"][0])).alias(FAULT))
        batch = pl.concat([batch, rows], how="diagonal_relaxed")
    return batch.sort(PLACE, maintain_order=True)


def check_width(name: object, columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{name} has over {MOST_COLUMNS:,} columns. Export only those of the log.")


def unique_names(names: Sequence[str]) -> list[str]:
    """Tell equal column names apart, as `name` and `name (2)`."""
    unique: dict[str, None] = {}
    for name in names:
        candidate, copy = name, 1
        while candidate in unique or candidate in (PLACE, FAULT, ASIDE):
            copy += 1
            candidate = f"{name} ({copy})"
        unique[candidate] = None
    return list(unique)


def quoted(value: object) -> str:
    """A user's value, short and printable, for a message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Sequence[object], most: int = 25) -> str:
    return ", ".join(map(quoted, values[:most])) + (", ..." if len(values) > most else "")
