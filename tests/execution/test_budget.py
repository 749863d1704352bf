from contextlib import closing
from dataclasses import replace

import polars as pl
import pytest

import wearout
from tests.execution.logs import app, events
from wearout.execution import budget
from wearout.execution.budget import DIAGNOSING, GB, LOG_ROW_BYTES, TRAINING, Budget, OwnColumns
from wearout.execution.local.workspace import Source, Workspace
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


@pytest.mark.parametrize(
    ("size", "total"), [("6GB", 6 * GB), ("1.5 g", 1.5 * GB), ("512MiB", 2**29), (2 * GB, 2 * GB)]
)
def test_sizes_are_read_with_their_units(size, total):
    assert Budget.of(size).total == total


@pytest.mark.parametrize("size", ["6", 6, "0GB", "-1GB", "lots", "", float("nan"), "6 GB please"])
def test_other_sizes_are_refused(size):
    with pytest.raises(wearout.InputError, match="as in 6GB"):
        Budget.of(size)


@pytest.mark.parametrize(("available", "total"), [(0, "100MB"), (0.7 * GB, "500MB"), (20 * GB, "16GB")])
def test_the_default_follows_the_machine_but_its_sample_does_not(monkeypatch, available, total):
    monkeypatch.setattr(budget, "available_memory", lambda: available)
    assert (str(Budget.of(None)), Budget.of(None).sample_rows) == (total, 10_000_000)


@pytest.mark.parametrize("size", ["1GB", "6GB", "64GB"])
@pytest.mark.parametrize("columns", [OwnColumns(), OwnColumns(groups=2, outcomes=3, others=2)])
def test_a_given_budget_samples_the_most_that_fits(size, columns):
    given = replace(Budget.of(size), columns=columns)
    rows = given.sample_rows
    assert given.fits(rows, LOG_ROW_BYTES // 2 * rows, TRAINING)
    assert given.training_bytes(rows + 1) + LOG_ROW_BYTES * (rows + 1) > given.room


def test_further_columns_shrink_the_sample_alike_for_a_table_and_its_log():
    rows, reading = app()
    columns = Source(rows, reading).own_columns
    assert columns == Source(wearout.read_log(rows, reading)).own_columns == OwnColumns(1, 3, 2)
    assert replace(Budget.of("6GB"), columns=columns).sample_rows < 0.8 * Budget.of("6GB").sample_rows


@pytest.mark.parametrize("given_as", ["rows", "side table", "log"])
@pytest.mark.parametrize(("tags", "fits"), [(3, True), (100, False)])
def test_long_lists_of_tags_count_against_the_budget(given_as, tags, fits):
    rows = events()
    items = rows.select("item_id").unique().with_columns(tags=pl.lit([str(tag) for tag in range(tags)]))
    source = Source(rows, ReadOptions(items=items, groups=["tags"]))
    if given_as == "rows":
        source = Source(rows.join(items, on="item_id"), ReadOptions(groups=["tags"]))
    elif given_as == "log":
        source = Source(wearout.read_log(rows, source.options))
    with closing(Workspace(Resources("100MB"))) as space:
        assert space.read(DIAGNOSING, source)[0].is_whole == fits


def test_a_log_that_fits_touches_no_disk(monkeypatch):
    monkeypatch.delattr("wearout.execution.local.spill_files.SpillFile")
    assert len(wearout.fatigue_features(events(), memory="1GB")) > 2000
