"""What the values in a log's columns mean."""

import inspect
import re
from dataclasses import fields
from datetime import datetime

import pandas as pd
import polars as pl
import pytest

from tests.io.history import read_history
from wearout import InputError
from wearout.io.options import ReadKeywords, ReadOptions
from wearout.io.read import read_candidates, read_log
from wearout.io.summary import STRAYS, summarise
from wearout.io.tables import log_frame

ROWS = "user_id,item_id,timestamp,clicked\n"


def test_spelled_out_gaps_are_missing(saved, rows_of):
    lines = ["NULL,0000-00-00,(not set)", r"\N,NA,\\N", "NA,,2"]
    path = saved(
        "uid,iid,ts,category,published,pos\n" + "".join(f"u,{n},1,{v}\n" for n, v in enumerate(lines))
    )
    assert rows_of(path, "category", "published", "position") == [(None,) * 3, (None,) * 3, ("NA", None, 2)]


@pytest.mark.parametrize("null", ["NULL", "null", r"\N", "(not set)", "undefined", "nan"])
def test_a_databases_null_is_not_a_user(saved, null):
    path = saved(f"{ROWS}7,a,1,0\n{null},a,2,0\n")
    for source in (path, pl.read_csv(path, infer_schema=False)):
        with pytest.raises(InputError, match=r"column 'user_id'.* gives no user_id"):
            read_log(source)
        assert read_log(source, skip_bad_rows=True).user.vocabulary.names.to_list() == ["7"]


@pytest.mark.parametrize("spelling", ['="{}"', "{},0"])
def test_ids_that_a_spreadsheet_wrapped_are_unwrapped(saved, rows_of, spelling):
    rows = "".join(f"{spelling.format(user)};a;1\n" for user in (42, 7))
    assert rows_of(saved("uid;iid;ts\n" + rows), "user_id") == [42, 7]


@pytest.mark.parametrize(
    "ids", [["ann", "1.23457E+18"], ["1.2345678901234568e+18"], [f"1234567890123{n}10000" for n in range(10)]]
)
def test_rounded_ids_are_refused(saved, ids):
    with pytest.raises(InputError, match="an id that a spreadsheet has rounded"):
        read_log(saved("uid,iid,ts\n" + "".join(f"{user},a,1\n" for user in ids)))


def test_prices_do_not_turn_into_labels(saved):
    with pytest.raises(InputError, match=r"'\$1.50' is not a number"):
        read_log(saved("uid,iid,ts,price\nu,a,1,$1.50\n"), features="price")


@pytest.mark.parametrize("vector", [[0.1, 0.2], "[0.1, 0.2]", "[1 2 3]", "0.1 -0.2 0.3", "{0.1,0.2}"])
def test_a_vector_is_refused_as_a_feature(vector):
    frame = pl.DataFrame({"user_id": [1], "item_id": [1], "timestamp": [1], "taste": [vector]})
    with pytest.raises(InputError, match=r"column 'taste'.* is a list or vector"):
        read_log(frame, features="taste", skip_bad_rows=True)


def test_an_empty_clicked_is_no_click_only_in_a_column_that_never_says_0(saved, rows_of):
    assert rows_of(saved(ROWS + "u,a,1,\nu,b,1,1\nu,c,1,NULL\n"), "clicked") == [0, 1, 0]
    with pytest.raises(InputError, match="line 2, column 'clicked': '' gives no clicked"):
        read_log(saved(ROWS + "u,a,1,\nu,b,1,1\nu,c,1,false\n"))


def test_an_impression_that_fired_twice_is_one_only_if_it_has_an_id(saved, rows_of):
    rows = "u,a,10,0,{0}\nu,a,10.4,1,{0}\nu,a,13,0,{0}\n"
    header = ROWS.replace("\n", ",request_id\n")
    assert rows_of(saved(header + rows.format("r")), "timestamp", "clicked") == [(10, 1), (13, 0)]
    assert rows_of(saved(header + rows.format("")), "timestamp") == [10, 10.4, 13]


@pytest.mark.parametrize("stray", ["0", "-1", "2099-01-01", "9999-12-31 23:59:59", "0001-01-01T00:00:00Z"])
def test_a_stray_timestamp_is_set_aside_and_a_stray_click_time_is_no_click(saved, caplog, stray):
    header, real = "uid,iid,ts,click_time\n", "u,a,2024-03-14,\nu,b,2024-03-15,2024-03-16\n"
    clean = log_frame(read_log(saved(header + real)))
    log = read_log(saved(header + f"v,z,{stray},\n" + real.replace(",\n", f",{stray}\n")))
    assert log_frame(log).equals(clean)
    assert summarise(log).set_aside == {STRAYS: 1}
    assert f"Set aside 1 {STRAYS}." in caplog.messages


@pytest.mark.parametrize(
    ("times", "kept"),
    [
        ([0, 1, 2, 3_000_000], 4),
        ([1, 2, 4_070_908_800], 2),
        ([0, 0, 0, 1_700_000_000], 1),
        ([4_070_908_800, 4_070_908_801], 2),
        ([946_684_800, 1_700_000_000], 2),
        ([946_684_800, *range(1_700_000_000, 1_700_000_200)], 200),
        (range(0, 1_700_000_000, 100_000_000), 17),
    ],
)
def test_only_times_that_are_far_from_the_rest_and_few_or_implausible_are_strays(times, kept):
    frame = pl.DataFrame({"user_id": 1, "item_id": 1, "timestamp": list(times)})
    assert len(read_log(frame)) == len(read_history([frame[:1], frame[1:]])) == kept


def test_candidates_lose_their_own_stray_row_and_index_label():
    times = [datetime(2024, 3, 14), datetime(2099, 1, 1), datetime(2024, 3, 13)]
    log, own = read_candidates(pd.DataFrame({"uid": 1, "iid": [*"abc"], "ts": times}, index=[*"xyz"]))
    assert (own["iid"].to_list(), list(log.index), log.source_row.tolist()) == ([*"ac"], [*"xz"], [1, 0])


def test_a_side_table_says_what_it_lacks_and_must_fit_some_row(saved):
    path = saved("uid,iid,ts\nu,007,1\nu,008,2\n")
    with pytest.raises(InputError, match=r"None of the log's items is in .* the table '7', '8'.*zeros"):
        read_log(path, items=saved("id,category\n7,x\n8,y\n", "items.csv"))
    log = read_log(path, items=saved("id,category\n007,x\n", "items.csv"))
    assert log.reading.notes[0].endswith("lacks the items of 1 of 2 rows.")


def test_an_unknown_column_is_named_with_the_nearest_one(saved):
    with pytest.raises(InputError, match=r"--column item_id=sku_cod names no column.*mean 'sku_code'"):
        read_log(saved("uid,sku_code,ts\nu,a,1\n"), columns={"item_id": "sku_cod"})


def test_notes_that_change_the_meaning_are_warnings(saved, caplog):
    caplog.set_level("WARNING", "wearout")
    read_log(saved(ROWS + "u,a,1,0\n"))
    assert not caplog.messages
    read_log(saved("uid,iid,ts,size\nu,a,1,XL\n"), features="size")
    assert re.match("(?s)Every row is taken as a click.*Read as labels", "\n".join(caplog.messages))


def test_read_log_has_and_documents_every_option():
    names = [option.name for option in fields(ReadOptions)]
    assert names == list(inspect.signature(read_log).parameters)[2:] == list(ReadKeywords.__annotations__)
    assert all(f" {name}: " in read_log.__doc__ for name in names)
