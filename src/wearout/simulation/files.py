"""Writing a simulated feed of any size."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import polars as pl

from wearout.io.tables import check_table_path, write_frames
from wearout.simulation.feed import simulate_blocks
from wearout.simulation.scenario import build_scenario
from wearout.simulation.settings import FeedSettings
from wearout.simulation.table import LogTables


def write_feed(settings: FeedSettings, path: str | Path) -> int:
    """Write the log as Parquet or CSV, and an app's side tables beside it. Returns the number of rows."""
    check_table_path(path)
    scenario = build_scenario(settings)
    rows = write_simulated(simulate_blocks(scenario), settings, path)
    if settings.is_app:
        tables = LogTables(scenario)
        write_simulated([tables.items()], settings, side_table_path(path, "items"))
        write_simulated([tables.identities()], settings, side_table_path(path, "identities"))
    return rows


def side_table_path(log_path: str | Path, name: str) -> Path:
    """Where a side table goes: the items of `app.csv` are in `app.items.parquet`."""
    path = Path(log_path)
    return path.with_name(f"{Path(path.name.removesuffix('.gz')).stem}.{name}.parquet")


def write_simulated(frames: Iterable[pl.DataFrame], settings: FeedSettings, path: str | Path) -> int:
    """Write tables to one file. In Parquet, its metadata holds the settings under `wearout.simulated`."""
    remaining = iter(frames)
    first = next(remaining)
    metadata = {"wearout.simulated": settings.model_dump_json()}
    return write_frames(chain([first], remaining), first.schema, path, metadata)
