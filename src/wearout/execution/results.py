"""A job's output table, computed in partitions and put back in order when it is collected or written."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from wearout.data.ordering import sort_order
from wearout.errors import InputError
from wearout.io.tables import stream_frames, write_table
from wearout.runtime.outputs import new_file
from wearout.runtime.partitions import Inbox, Partitions, by_sender
from wearout.runtime.progress import task

_SAMPLES_PER_PARTITION = 100
"""How many values of each partition are sampled to choose the ranges of a sort."""


@dataclass(frozen=True, eq=False)
class ResultTable:
    parts: Partitions[tuple[pl.DataFrame, np.ndarray]]
    """Each partition's rows, and their ascending positions in the output."""
    position_limit: int
    """Greater than every position."""
    schema: pl.Schema | None
    """The type of each column, which a single partition may not show. None if there is only one partition."""

    def frame(self) -> pl.DataFrame:
        return pl.concat(self._ordered(), rechunk=False)

    def write(self, path: str | Path) -> int:
        """Write one Parquet or CSV file, which appears whole or not at all. Returns the number of rows."""
        if self.schema is None:
            write_table(frame := self.frame(), path)
            return len(frame)
        ordered, schema, name = self._ordered(), self.schema, str(path).lower()
        with task("Writing"), new_file(path) as draft:
            draft.touch()
            return ordered.stream(lambda frames: _write(frames, schema, draft, name))

    def _ordered(self) -> Partitions[pl.DataFrame]:
        """The rows shuffled into consecutive ranges of positions, and sorted within each."""
        count, limit, schema = len(self.parts), self.position_limit, self.schema
        if schema is None:
            return self.parts.map(lambda part: part[0])

        def send(_: int, part: tuple[pl.DataFrame, np.ndarray]) -> Iterator[tuple[int, Any]]:
            frame, rows = cast_columns(part[0], schema), part[1]
            bounds = rows.searchsorted(np.arange(count + 1) * limit // count)
            for receiver, (start, stop) in enumerate(pairwise(bounds)):
                if start < stop:
                    yield receiver, (frame[start:stop], rows[start:stop])

        def receive(inbox: Inbox) -> pl.DataFrame:
            empty = schema.to_frame(), np.zeros(0, np.int64)
            frames, rows = zip(empty, *by_sender(inbox), strict=True)
            frame, order = pl.concat(frames, rechunk=False), sort_order(np.concatenate(rows))
            del frames  # Reordering one column at a time then frees each as it goes.
            return pl.DataFrame([frame.drop_in_place(name).rechunk().gather(order) for name in frame.columns])

        return self.parts.shuffle(send, count).map(receive)


def cast_columns(frame: pl.DataFrame, schema: pl.Schema) -> pl.DataFrame:
    """Cast the columns one by one, because `DataFrame.cast` takes a name such as `*` for a pattern."""
    return pl.DataFrame([frame[name].cast(kind) for name, kind in schema.items()])


def sorted_by(column: str, frames: Partitions[pl.DataFrame], schema: pl.Schema) -> ResultTable:
    """The rows of all `frames`, sorted by `column`. Rows with equal values must lie in one partition."""
    count = len(frames)
    if count == 1:
        return ResultTable(frames.map(lambda f: (f.sort(column, maintain_order=True), np.zeros(0))), 0, None)
    frames = frames.map(lambda frame: frame.cast(schema).sort(column, maintain_order=True)).persist()
    samples = frames.map(lambda frame: frame[column].gather_every(len(frame) // _SAMPLES_PER_PARTITION + 1))
    sample = pl.concat(samples.collect().values()).sort()
    starts = sample.gather(np.arange(1, count) * len(sample) // count) if len(sample) else sample

    def send(_: int, frame: pl.DataFrame) -> Iterator[tuple[int, pl.DataFrame]]:
        bounds = pairwise([0, *frame[column].search_sorted(starts), len(frame)])
        return ((to, frame[start:stop]) for to, (start, stop) in enumerate(bounds) if start < stop)

    def receive(number: int, inbox: Inbox) -> tuple[pl.DataFrame, np.ndarray]:
        frame = pl.concat([schema.to_frame(), *by_sender(inbox)]).sort(column, maintain_order=True)
        return frame, np.full(len(frame), number)

    return ResultTable(frames.shuffle(send, count).map_with_index(receive), count, schema)


def _write(frames: Iterator[pl.DataFrame], schema: pl.Schema, draft: Path, name: str) -> int:
    # The file must exist already, so that a Spark task that outlives a cancelled job cannot recreate it.
    try:
        file = draft.open("r+b")
    except FileNotFoundError:
        raise InputError(
            f"The workers cannot see {draft.parent}. Name an output in a folder that all machines share."
        ) from None
    with file:
        file.truncate()
        return stream_frames(frames, schema, file, name)
