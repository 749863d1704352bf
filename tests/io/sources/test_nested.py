import json
from decimal import Decimal
from uuid import UUID

import pandas as pd
import polars as pl
import pytest

from wearout import InputError, read_log


def ga4_event(name, time, items):
    page = {"key": "page", "value": {"string_value": 'a "b" \\ c', "int_value": None}}
    session = {"key": "session", "value": {"string_value": None, "int_value": 7}}
    listed = [{"sku": sku, "slot": slot, "kind": f"kind {sku}"} for slot, sku in enumerate(items, 1)]
    return {"event": name, "ts": time, "user": {"id": 2**53 + 1}, "params": [page, session], "items": listed}


EVENTS = [ga4_event("open", 1, []), ga4_event("view", 2, ["a", "b"]), ga4_event("click", 3, ["b"])]
COLUMNS = {
    "user_id": "user.id",
    "item_id": "items.sku",
    "position": "items.slot",
    "category": "items.kind",
    "impression_id": "params.session",
}


@pytest.fixture(params=["JSON Lines", "JSON in CSV", "Parquet", "Polars", "pandas"])
def source_of(request, saved, tmp_path):
    def source(events):
        if request.param == "JSON Lines":
            return saved("\n".join(map(json.dumps, events)), "log.jsonl")
        if request.param == "JSON in CSV":
            cells = [
                {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in e.items()} for e in events
            ]
            return saved("Export\n" + pl.DataFrame(cells).write_csv())
        if request.param == "Parquet":
            pl.DataFrame(events).write_parquet(tmp_path / "log.parquet")
            return tmp_path / "log.parquet"
        return pl.DataFrame(events) if request.param == "Polars" else pd.DataFrame(events)

    return source


def test_dotted_names_reach_fields_and_a_list_gives_a_row_for_each_item(source_of, rows_of):
    names = (*COLUMNS, "clicked", "params.page")
    rows = rows_of(source_of(EVENTS), *names, columns=COLUMNS, groups="params.page")
    assert [tuple(map(str, row)) for row in rows] == [
        (str(2**53 + 1), "a", "1.0", "kind a", "7", "0", 'a "b" \\ c'),
        (str(2**53 + 1), "b", "2.0", "kind b", "7", "1", 'a "b" \\ c'),
    ]


def test_lists_as_long_as_the_items_are_split_with_them(source_of, rows_of):
    slate = {"uid": "u", "ts": 1, "item_id": ["007", "7"], "clicked": [0, 1], "tags": ["x", "y"]}
    other = slate | {"ts": 2, "tags": ["p", "q", "r"]}
    assert rows_of(source_of([slate, other]), "item_id", "clicked", "category") == [
        ("007", 0, "x"),
        ("7", 1, "y"),
        ("007", 0, "p"),
        ("7", 1, "p"),
    ]


def test_alternatives_join_segments_lists_and_clicks(source_of, rows_of):
    events = [
        {"uid": "u", "ts": 1, "event": "view", "p": {"sku": None, "products": [{"sku": "a"}, {"sku": "b"}]}},
        {"uid": "u", "ts": 2, "event": "click", "p": {"sku": "b", "products": None}},
    ]
    assert rows_of(source_of(events), "clicked", columns={"item_id": "p.products.sku|p.sku"}) == [0, 1]


@pytest.mark.parametrize("wrong", [{"item_id": "items"}, {"item_id": "params"}, {"user_id": "user"}])
def test_an_object_is_no_id(source_of, wrong):
    with pytest.raises(InputError, match="not one id"):
        read_log(source_of(EVENTS), columns={"user_id": "user.id", "item_id": "items.sku"} | wrong)


def test_a_field_that_no_row_has_is_named(source_of):
    with pytest.raises(InputError, match=r"items\.rank"):
        read_log(source_of(EVENTS), columns=COLUMNS | {"position": "items.rank"})


def test_ids_with_brackets_stay_whole(saved, rows_of):
    ids = ["[new] shoes", "{6F9619FF-8B86}", "[a]"]
    assert rows_of(saved("uid,iid,ts\n" + "".join(f"u,{each},1\n" for each in ids)), "item_id") == ids


def test_a_parameter_of_an_empty_list_is_missing(source_of, rows_of):
    events = [ga4_event("view", 1, ["a"]), ga4_event("view", 9, ["b"]) | {"params": []}]
    columns = COLUMNS | {"surface": "params.page", "base_score": "params.session"}
    rows = rows_of(source_of(events), "surface", "base_score", columns=columns)
    assert rows == [('a "b" \\ c', 7), (None, None)]


def test_an_alternative_that_is_empty_gives_way_to_the_next(source_of, rows_of):
    visitor = {"known": "", "anonymous": "v", "ts": 1}
    events = [
        visitor | {"event": "view", "p": {"sku": None, "products": [{"sku": "a"}]}},
        visitor | {"event": "click", "p": {"sku": "a", "products": []}},
        visitor | {"event": None, "p": None},
    ]
    columns = {"user_id": "known|anonymous", "item_id": "p.products.sku|p.sku"}
    assert rows_of(source_of(events), "user_id", "clicked", columns=columns) == [("v", 1)]


def test_typed_ids_among_alternatives_equal_their_text(rows_of):
    user = UUID(int=7 << 100)
    frame = pl.DataFrame({"a": [user.bytes], "b": [Decimal("7.00")], "none": [None], "ts": 1, "clicked": 0})
    columns = {"user_id": "none|a", "item_id": "none|b"}
    assert rows_of(frame, "user_id", "item_id", columns=columns) == [(str(user), "7")]


def test_nan_in_json_text_costs_no_other_field(rows_of):
    frame = pl.DataFrame({"uid": "u", "ts": 1, "clicked": 0, "p": ['{"score": NaN, "sku": "a"}']})
    assert rows_of(frame, "item_id", columns={"item_id": "p.sku"}) == ["a"]


def test_one_click_flag_for_several_items_is_refused(source_of, rows_of):
    slate = {"uid": "u", "ts": 1, "item_id": ["a", "b"], "clicked": 0}
    assert rows_of(source_of([slate]), "clicked") == [0, 0]
    with pytest.raises(InputError, match="which of the items"):
        read_log(source_of([slate | {"clicked": 1}]))


def test_a_title_in_brackets_is_an_id_and_a_postgresql_array_is_not(rows_of):
    titles = ["[2024] Hits", '["Heroes"] live']
    frame = pl.DataFrame({"uid": "u", "ts": 1, "clicked": 0, "item_id": titles})
    assert rows_of(frame, "item_id") == titles
    with pytest.raises(InputError, match="not one id"):
        read_log(frame.with_columns(item_id=pl.lit("{1,2}")))
