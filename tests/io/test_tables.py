from datetime import datetime
from decimal import Decimal
from unittest.mock import Mock

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from wearout import InputError
from wearout.io import tables
from wearout.io.read import read_candidates, read_log
from wearout.io.tables import as_kind, check_table_path, log_frame, write_table

EVENTS = pl.DataFrame(
    {
        "user_id": [2**53 + 1, 2**53 + 1, 7, 7],
        "item_id": ["007", "007", 'a,"b"\nc', "NA"],
        "timestamp": [1_700_000_000_000_001 + step for step in range(4)],
        "event": ["view", "click", "view", "click"],
        "category": [2**53 + 1, None, None, 5],
        "base_score": [0.1, None, 1e-9, None],
        "published": [datetime(1960, 1, 2), None, None, None],
    }
)


@pytest.fixture(params=["with pyarrow", "without pyarrow"])
def pyarrow_or_not(request, monkeypatch):
    if request.param == "without pyarrow":
        monkeypatch.setattr(tables, "find_spec", lambda name: None)
        monkeypatch.setattr(pl, "from_pandas", Mock(side_effect=ImportError))


@pytest.mark.parametrize("name", ["log.parquet", "log.csv", "LOG.CSV.GZ"])
def test_what_is_written_reads_back_the_same(tmp_path, name):
    frame = log_frame(read_log(EVENTS))
    write_table(frame, tmp_path / name)
    assert log_frame(read_log(tmp_path / name)).rows() == frame.rows()
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("kind", "table"), [("polars", pl.DataFrame), ("pandas", pd.DataFrame), ("arrow", pa.Table)]
)
def test_each_kind_of_table_goes_out_and_comes_back(pyarrow_or_not, kind, table):
    frame = log_frame(read_log(EVENTS))
    given = as_kind(frame, kind)
    assert isinstance(given, table)
    log = read_log(given)
    assert log.reading.table_kind == kind
    assert log_frame(log).rows() == frame.rows()


def test_pandas_columns_of_any_type_are_read(pyarrow_or_not, rows_of):
    frame = pd.DataFrame(
        {
            "user_id": [42, "42", 42.0],
            "item_id": pd.Categorical(["a", "b", "a"]),
            "timestamp": pd.to_datetime([1, 2, 3], unit="s", utc=True).tz_convert("Asia/Tokyo"),
            "clicked": pd.array([True, False, True], "boolean"),
            "category": [["x", "y"], [], None],
            "position": [1.0, None, 2.0],
            5: [object(), {}, 1],
        }
    ).set_index("user_id")
    assert rows_of(frame, "user_id", "item_id", "timestamp", "clicked", "category", "position") == [
        ("42", "a", 1, 1, "x", 1),
        ("42", "b", 2, 0, None, None),
        ("42", "a", 3, 1, None, 2),
    ]
    assert read_candidates(frame)[1].shape == (3, 7)


ODD_COLUMNS = [
    [None],
    [True],
    [1.5],
    [float("inf")],
    [2**64 - 1],
    [-(2**63)],
    [b"\xff"],
    [[1]],
    [[]],
    [{"a": 1}],
    [Decimal("2")],
    [datetime(1, 1, 1)],
    [datetime.min.time()],
    [datetime.max - datetime.min],
    pl.Series(["1"], dtype=pl.Categorical),
]


@pytest.mark.parametrize(
    "name", ["user_id", "timestamp", "clicked", "event", "position", "category", "published", "x"]
)
def test_a_column_of_any_type_is_read_or_refused(name):
    frame = pl.DataFrame({"user_id": [1], "item_id": [1], "timestamp": [1], "x": [1]})
    read = 0
    for column in [*ODD_COLUMNS, ["click"], [1]]:
        try:
            read += len(log_frame(read_log(frame.with_columns(pl.Series(column).alias(name)), features="x")))
        except InputError as error:
            assert name in str(error)
    assert read


def test_lists_are_numbered_if_the_log_names_none():
    frame = log_frame(read_log(pl.DataFrame({"user_id": 1, "item_id": [1, 2, 3], "timestamp": [1, 1, 2]})))
    assert frame["impression_id"].to_list() == [0, 0, 1]


@pytest.mark.parametrize("kind", [pl.String, pl.Categorical])
def test_formulas_are_escaped_and_read_back_unchanged(tmp_path, kind):
    formulas = ["=1+1", "+1+2", "-A1", "@SUM(A1)", "\t=1", "-2+3|'calc'!A0", "'=1", "''@a()", "=a\nb"]
    ordinary = ["-7", "@ada", "+4917612345", "-x_Y-9", "-1.5", "a=b", "'tis", "'@ada", "-"]
    frame = pl.DataFrame({"user_id": formulas + ordinary, "item_id": "a", "timestamp": -1, "=x": "=y"})
    write_table(frame.cast({"user_id": kind}), path := tmp_path / "out.csv")
    written = pl.read_csv(path)
    assert written["user_id"].to_list() == [f"'{formula}" for formula in formulas] + ordinary
    assert written["'=x"].unique().to_list() == ["'=y"]
    assert read_candidates(path)[1].equals(frame)


def test_an_unknown_ending_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"\.parquet"):
        check_table_path(tmp_path / "out.xlsx")
