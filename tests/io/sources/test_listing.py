"""Folders, archives, workbooks and Delta tables."""

import gzip
import io
import shutil
import sys
from datetime import date, datetime, time
from zipfile import ZipFile

import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake
from xlsxwriter import Workbook
from xopen import xopen

from wearout import InputError, read_log


def rows(user):
    return pl.DataFrame({"user_id": [user], "item_id": "a", "timestamp": 1_700_000_000})


def parquet(user):
    rows(user).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def users(source):
    return sorted(read_log(source).user.decode())


def test_every_data_file_of_a_folder_is_read_and_the_others_are_named(saved, tmp_path, caplog):
    saved(parquet("a"), "dt=1/20240316_00042_bucket-00000")
    saved(rows("b").write_csv(), "log.csv.1")
    saved(rows("c").write_ndjson(), "stream-2024")
    saved(gzip.compress(parquet("d")), "log.parquet.gz")
    with xopen(tmp_path / "log.csv.zst", "w", threads=0) as file:
        file.write(rows("e").write_csv())
    with ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("1/events.json.gz", gzip.compress(rows("f").write_ndjson().encode()))
        archive.writestr("2/events.parquet", parquet("g"))
        archive.writestr("__MACOSX/._events", b"\0\5")
    saved(rows("stale").write_csv(), "log.csv.bak")
    saved("Exported in March.", "notes.txt")
    saved("Read this.", "README")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert users(tmp_path) == list("abcdefg")
    assert "log.csv.bak" in caplog.text and "notes.txt" in caplog.text and "README" not in caplog.text


@pytest.mark.parametrize("name", ["part-1.avro", "000000_0"])
def test_a_data_file_that_cannot_be_read_is_refused_by_name(saved, tmp_path, name):
    saved(rows("a").write_csv())
    saved(b"Obj\1\4\0\0\0\xff", name)
    with pytest.raises(InputError, match=name):
        read_log(tmp_path)


def test_a_workbook_gives_every_sheet_of_the_log_with_exact_values(tmp_path, rows_of):
    with Workbook(path := tmp_path / "log.xlsx") as workbook:
        days, clock = (workbook.add_format({"num_format": each}) for each in ("dd/mm/yyyy", "hh:mm:ss"))
        workbook.add_worksheet("Notes").write(0, 0, "Our users in March")
        for user in (123456789012345, "007", "hidden"):
            sheet = workbook.add_worksheet()
            sheet.write(0, 1, "Export")
            sheet.write_row(2, 1, ["user_id", "item_id", "clicked", "score", "date", "time"])
            sheet.write_row(3, 1, [user, "a", True, 2**-40])
            sheet.write_datetime(3, 5, date(2024, 2, 1), days)
            sheet.write_datetime(3, 6, time(9, 1, 2), clock)
        sheet.hide()
    when = (datetime(2024, 2, 1, 9, 1, 2) - datetime(1970, 1, 1)).total_seconds()
    assert rows_of(path, "user_id", "clicked", "base_score", "timestamp") == [
        ("123456789012345", 1, 2**-40, when),
        ("007", 1, 2**-40, when),
    ]


def test_an_error_cell_is_not_taken_for_a_missing_value(tmp_path):
    with Workbook(path := tmp_path / "log.xlsx") as workbook:
        sheet = workbook.add_worksheet("Log")
        sheet.write_row(0, 0, ["user_id", "item_id", "timestamp", "score"])
        sheet.write_row(1, 0, ["u", "a", 1_700_000_000])
        sheet.write_formula(1, 3, "=1/0", None, "#DIV/0!")
    with pytest.raises(InputError, match="sheet 'Log', line 2, column 'score': '#DIV/0!'"):
        read_log(path)


def test_a_delta_table_gives_only_its_current_rows(tmp_path, monkeypatch):
    table = tmp_path / "events"
    write_deltalake(table, rows("overwritten").to_arrow(), partition_by="item_id")
    write_deltalake(table, pl.concat([rows("kept"), rows("deleted")]).to_arrow(), mode="overwrite")
    DeltaTable(table).delete("user_id = 'deleted'")
    assert users(table) == users(tmp_path) == ["kept"]
    with pytest.raises(InputError, match="deleted rows of a Delta table"):
        read_log(table / "*" / "*.parquet")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(InputError, match=r"wearout\[delta\]"):
        read_log(table)


def test_a_delta_tables_old_files_are_not_reached_through_a_partition_or_an_archive(tmp_path):
    rows = pl.DataFrame({"user_id": ["u"], "item_id": "a", "timestamp": 1, "day": "x"})
    write_deltalake(tmp_path / "table", rows, partition_by="day")
    archive = shutil.make_archive(tmp_path / "copy", "zip", tmp_path / "table")
    for source in (tmp_path / "table" / "day=x", archive):
        with pytest.raises(InputError, match="Delta table"):
            read_log(source)


def test_a_data_file_that_a_format_does_not_read_is_named(saved, tmp_path, caplog):
    for name in ("interactions.csv", "part-1.csv"):
        saved("USER_ID,ITEM_ID,TIMESTAMP\nu,a,1\n", name)
    read_log(tmp_path, format="personalize")
    assert "part-1.csv is passed over" in caplog.text
    assert "interactions.csv is passed over" not in caplog.text
