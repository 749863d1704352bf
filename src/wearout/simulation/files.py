"""Writing a simulated feed of any size."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import polars as pl

from wearout.io.tables import check_table_path, write_frames
from wearout.simulation.feed import simulate_blocks
from wearout.simulation.settings import FeedSettings


def write_feed(settings: FeedSettings, path: str | Path) -> int:
    """Write the feed as Parquet or CSV, a few blocks of users at a time. Returns the number of rows."""
    check_table_path(path)
    return write_simulated(simulate_blocks(settings), settings, path)


def write_simulated(frames: Iterable[pl.DataFrame], settings: FeedSettings, path: str | Path) -> int:
    """A Parquet file holds the settings as JSON in its metadata, under `wearout.simulated`."""
    first = next(rest := iter(frames))
    metadata = {"wearout.simulated": settings.model_dump_json()}
    return write_frames(chain([first], rest), first.schema, path, metadata)
