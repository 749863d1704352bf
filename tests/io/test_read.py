import numpy as np
import pandas as pd
import polars as pl
import pytest

from tests.io.history import read_history
from wearout import InputError
from wearout.data.attributes import lending_rows, with_attributes
from wearout.io.read import read_candidates, read_log
from wearout.io.summary import summarise
from wearout.io.tables import log_frame

ROWS = "user_id,item_id,timestamp,clicked\n"
EVENTS = "user_id,item_id,timestamp,event\n"


def test_times_a_second_apart_stay_exact(saved):
    assert np.diff(read_log(saved(ROWS + "u,a,1700000001,0\nu,a,1700000060,0\n")).time) == [59_000_000]


def test_ids_are_opaque(saved, rows_of):
    ids = ["007", "7", "NA", "none", "9007199254740993", "9007199254740992", "1.0", "1", "+1", "=A1"]
    path = saved(ROWS + "".join(f"{name},{name},1,0\n" for name in ids))
    assert rows_of(path, "user_id") == rows_of(path, "item_id") == ids


def test_the_integer_42_is_the_text_42_in_every_source(saved, tmp_path):
    pl.DataFrame(
        {"user_id": [42], "item_id": [2**53 + 1], "timestamp": [1], "clicked": [True]}
    ).write_parquet(tmp_path / "a.parquet")
    saved(ROWS + "42,9007199254740993,2,0\nann,x,2,0\n", "b.csv")
    saved('{"user_id": 42, "item_id": 9007199254740993, "timestamp": 3, "clicked": false}\n', "c.jsonl")
    summary = summarise(read_log(tmp_path))
    assert (summary.rows, summary.users, summary.items) == (4, 2, 2)


def test_ids_that_pandas_saved_as_floats_are_integers(saved, rows_of):
    assert rows_of(saved(ROWS + "42.0,7.0,1.0,1.0\n"), "user_id", "item_id", "clicked") == [(42, 7, 1)]


@pytest.mark.parametrize("name", ["1.23457E+11", "9007199254740994.0"])
def test_ids_that_lost_digits_are_refused(saved, name):
    with pytest.raises(InputError, match=r"line 2, column 'user_id'.* as text"):
        read_log(saved(ROWS + f"{name},a,1,0\n"))


def test_an_event_sent_twice_counts_once_and_a_repeat_counts_again(saved, rows_of):
    path = saved(ROWS + "u,a,1,0\nu,a,2,0\nu,a,3,0\nu,a,2,1\n")
    assert rows_of(path, "timestamp", "clicked") == [(1, 0), (2, 1), (3, 0)]
    assert read_log(path).reading.merged == {"duplicates": 1}


def test_a_click_keeps_its_own_time_whatever_order_events_arrive_in(saved, rows_of):
    path = saved(EVENTS + "u,a,50,click\nu,a,60,view\nu,a,10,Impression\nu,a,5,view\nu,a,55,click\n")
    assert rows_of(path, "timestamp", "click_time") == [(60, None), (10, 50), (5, None)]


def test_a_click_belongs_to_its_impression(saved, rows_of):
    path = saved("user_id,item_id,timestamp,event,impression_id\nu,a,1,view,x\nu,a,2,view,y\nu,a,3,click,x\n")
    assert rows_of(path, "impression_id", "clicked") == [("x", 1), ("y", 0)]


def test_a_click_with_no_showing_is_history_and_other_events_are_counted(saved):
    log = read_log(saved(EVENTS + "u,a,1,click\nu,a,2,view\nu,,3,login\n"))
    assert (log.shown.tolist(), log.clicked.tolist()) == ([False, True], [True, False])
    assert log.reading.set_aside == {"clicks with no showing": 1, "'login' events": 1}


def test_unknown_event_names_lead_to_the_options(saved, rows_of):
    path = saved(EVENTS + "u,a,1,seen\nu,a,2,click\n")
    with pytest.raises(InputError, match=r"'seen' \(1\).*--shown-event"):
        read_log(path)
    assert rows_of(path, "clicked", shown_events="seen") == [1]


def test_a_log_with_no_outcome_is_clicks_only(saved):
    log = read_log(saved("user_id,item_id,timestamp\nu,a,1\n"))
    assert (log.layout, log.shown.tolist(), log.clicked.tolist()) == ("clicks", [True], [True])


def test_a_click_time_alone_tells_clicks_from_non_clicks(saved, rows_of):
    assert rows_of(saved("user_id,item_id,timestamp,click_time\nu,a,1,4\nu,b,1,\n"), "clicked") == [1, 0]


def test_row_and_file_order_change_nothing_even_where_copies_conflict():
    random = np.random.default_rng(0)
    highs = {
        "user_id": 3,
        "item_id": 3,
        "timestamp": 3,
        "clicked": 2,
        "category": 4,
        "dwell": 9,
        "published": 9,
    }
    frame = pl.DataFrame({name: random.integers(0, high, 200) for name, high in highs.items()})
    shuffled = frame.sample(fraction=1, shuffle=True, seed=1)
    assert log_frame(read_log(frame)).equals(log_frame(read_log([shuffled[50:], shuffled[:50]])))


def test_position_is_never_invented_and_ties_stay_together(saved):
    log = read_log(saved(ROWS + "u,c,1,0\nu,a,1,0\nu,b,1,0\n"))
    assert log.position is None
    assert log.slate_offsets().tolist() == [0, 3]


def test_file_order_spreads_ties(saved):
    log = read_log(saved(ROWS + "u,z,1.000001,0\nu,c,1,1\nu,a,1,0\nu,b,1,0\nv,a,1,0\n"), ties="file-order")
    own = log_frame(log).filter(user_id="u")
    assert own["item_id"].to_list() == ["c", "a", "b", "z"]
    assert own["timestamp"].dt.epoch("us").to_list() == [1_000_000 + step for step in range(4)]


def test_usual_names_are_recognised_in_any_case(saved):
    mapping = read_log(saved("UserID,Video_Id,date,TS,Is Click,score\nu,a,x,1,0,2\n")).reading.mapping
    assert list(mapping.values()) == ["UserID", "Video_Id", "TS", "Is Click", "score"]


@pytest.mark.parametrize("header", ["uid,user", "user_id,user_id"])
def test_two_possible_columns_get_a_message(saved, header):
    with pytest.raises(InputError, match=r"user_id could be any of.*--column user_id="):
        read_log(saved(f"{header},item_id,timestamp\n1,2,a,1\n"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"user_id": "nobody"}}, "user_id=nobody names no column"),
        ({"columns": {"uid": "user_id"}}, "'uid' is none of ours"),
        ({"groups": ["brand"]}, "--group brand names no column"),
        ({"features": ["clicked"]}, "already has a meaning"),
        ({"format": "netflix"}, "--format takes"),
        ({"timezone": "Mars/Base"}, "--timezone"),
        ({"time_format": "dd/mm/yyyy"}, "--time-format takes"),
        ({"encoding": "rot13"}, "--encoding"),
        ({"separator": "::"}, "--separator"),
    ],
)
def test_bad_options_are_named(saved, options, message):
    with pytest.raises(InputError, match=message):
        read_log(saved(ROWS + "u,a,1,0\n"), **options)


def test_a_bad_row_is_named_or_set_aside(saved):
    path = saved("Export\n\n" + ROWS + 'u,"a\nb",1,0\n\nu,b,2,maybe\nu,c,soon,0\n,d,3,0\nu,e\n')
    with pytest.raises(InputError, match=r"log\.csv, line 10: 'u,e' has 2 cells, not 4"):
        read_log(path)
    log = read_log(path, skip_bad_rows=True)
    assert (len(log), log.reading.set_aside) == (1, {"unreadable rows": 4})
    with pytest.raises(InputError, match=r"log\.csv, line 7, column 'clicked': 'maybe'"):
        read_log(saved(path.read_text().removesuffix("u,e\n")))


def test_side_tables_fill_what_rows_lack(saved, rows_of):
    path = saved("user_id,item_id,timestamp,category\n1,7,1,own\n1,8,2,\n2,9,3,\n")
    items = saved('id;genres;brand;price\n7;x;b;1,5\n8;"y|z";c;2\n8;y;;2\n', "items.csv")
    users = pd.DataFrame({"uid": ["1"], "sex": ["F"], "age": [30]})
    options = {"items": items, "users": users, "groups": "brand", "features": "price"}
    assert rows_of(path, "category", "brand", "price", "gender", "age", **options) == [
        ("own", "b", 1.5, "F", 30),
        ("y", "c", 2, "F", 30),
        (None, None, None, None, None),
    ]


def test_a_side_table_that_contradicts_itself_is_refused(saved):
    with pytest.raises(InputError, match="item_id 'a' more than one category: 'x', 'y'"):
        read_log(saved(ROWS + "u,a,1,0\n"), items=saved("item_id,category\na,y\na,x\n", "items.csv"))


def test_candidates_keep_their_rows_in_order_unmerged(saved):
    log, rows = read_candidates(
        saved("uid,item_id,timestamp,note,clicked\n9,b,2,x,?\n\n1,007,1,y,\n9,b,2,z,\n")
    )
    assert rows.rows() == [(9, "b", 2, "x", "?"), (1, "007", 1, "y", None), (9, "b", 2, "z", None)]
    assert log.layout == "candidates"
    assert not log.clicked.any()
    assert log.item.decode().to_list() == rows["item_id"].gather(log.source_row).to_list()


def test_events_give_their_showings_as_candidates(saved):
    path = saved(EVENTS + "u,b,2,view\nu,b,3,click\nu,a,1,view\n")
    for source in (path, read_log(path)):
        log, rows = read_candidates(source)
        assert rows["item_id"].to_list() == ["b", "a"]
        assert log.source_row.tolist() == [1, 0]


def test_bare_candidates_borrow_attributes_from_a_history(saved):
    past = saved("user_id,item_id,timestamp,category,age\n1,a,2,new,30\n1,a,1,old,29\n1,b,1,row,\n")
    history = read_log(past, items=pl.DataFrame({"item_id": ["b", "c"], "category": ["table", "unseen"]}))
    bare = pl.DataFrame({"user_id": ["1", "1", "1", "2"], "item_id": list("abcd"), "timestamp": 9})
    filled = log_frame(with_attributes(read_candidates(bare)[0], history)).sort("item_id")
    assert filled.select("category", "age").rows() == [
        ("new", 30),
        ("table", 30),
        ("unseen", 30),
        (None, None),
    ]


def test_nothing_is_borrowed_from_a_candidates_own_time_or_later():
    random = np.random.default_rng(0)

    def rows(count):
        highs = {"user_id": 4, "item_id": 6, "category": 3, "age": 3}
        frame = pl.DataFrame({name: random.integers(0, high, count) for name, high in highs.items()})
        return frame.with_columns(pl.col("category", "age").replace(0, None), timestamp=np.arange(count))

    past, bare = rows(40), rows(45).drop("category", "age")
    expected = bare
    for owner, name in (("item_id", "category"), ("user_id", "age")):
        known = past.select(owner, "timestamp", name).drop_nulls()
        expected = expected.join_asof(
            known, on="timestamp", by=owner, allow_exact_matches=False, check_sortedness=False
        )
    history, candidates = read_log(past), read_candidates(bare)[0]
    for source, names in (
        (history, ["category", "age"]),
        (history.take(lending_rows(history)), ["category"]),
    ):
        filled = log_frame(with_attributes(candidates, source)).sort("timestamp")
        assert filled.select(names).rows() == expected.select(names).rows()


def test_a_history_takes_from_candidates_only_a_column_that_it_lacks(saved):
    candidates = read_candidates(saved("uid,iid,ts,category\nu,a,5,first\nu,a,9,later\n"))[0]
    for past, category in (("uid,iid,ts\nu,a,1\n", "first"), ("uid,iid,ts,category\nu,a,1,\n", None)):
        assert with_attributes(read_log(saved(past)), candidates).category.decode().item() == category


def test_columns_that_are_not_read_are_named_with_the_way_to_use_them(saved, caplog):
    with caplog.at_level("INFO", "wearout"):
        read_log(saved("uid,iid,ts,kind\nu,a,1,view\n"))
    assert "Not read: 'kind'" in caplog.text and "--column event=NAME" in caplog.text


@pytest.mark.parametrize("content", ["", "\n\n", ROWS, ROWS + ",,,\n"])
def test_only_a_history_may_be_empty(saved, content):
    assert len(read_history(saved(content), ties="file-order")) == 0
    with pytest.raises(InputError, match="has no rows"):
        read_log(saved(content))


def test_folders_globs_and_partitions(tmp_path, saved):
    for user in ("007", "7"):
        (tmp_path / f"user_id={user}").mkdir()
        pl.DataFrame({"item_id": [1], "timestamp": [1]}).write_parquet(tmp_path / f"user_id={user}/0.parquet")
    saved("", "_SUCCESS")
    for source in (tmp_path, f"{tmp_path}/*/*.parquet", [tmp_path, tmp_path / "user_id=7"]):
        assert sorted(read_log(source).user.decode()) == ["007", "7"]
    with pytest.raises(InputError, match="No file or folder matches"):
        read_log(tmp_path / "*.csv")


def test_a_row_with_no_event_needs_clicked(saved, rows_of):
    with pytest.raises(InputError, match="line 3, column 'event': '' gives no event"):
        read_log(saved(EVENTS + "u,a,1,view\nu,a,2,\n"))
    mixed = "user_id,item_id,timestamp,event,clicked,click_time\nu,a,1,,0,\nu,a,2,click,,\nu,b,1,view,1,7\n"
    assert rows_of(saved(mixed), "item_id", "click_time") == [("a", 2), ("b", 7)]


def test_one_bad_cell_does_not_turn_a_numeric_feature_into_labels(saved, rows_of):
    def priced(*prices):
        return saved(
            "uid,iid,ts,price\n" + "".join(f"u,a,{time},{price}\n" for time, price in enumerate(prices))
        )

    with pytest.raises(InputError, match="line 5, column 'price': '#DIV/0!' is not a number"):
        read_log(priced(1, 2, 3, "#DIV/0!"), features="price")
    assert rows_of(priced("1 200", "NA"), "price", features="price") == [1200, None]
    assert rows_of(priced("low", 2), "price", features="price") == ["low", "2"]
    assert rows_of(priced("01", 2), "price", features="price") == ["01", "2"]


def test_an_outcome_cannot_be_a_feature(saved):
    with pytest.raises(InputError, match="'is_click' is the outcome clicked"):
        read_log(saved("uid,iid,ts,is_click\nu,a,1,0\n"), features="is_click")


@pytest.mark.parametrize(
    "kind", [pl.Categorical, pl.Categorical("own"), pl.Enum(["unused", "b|c", "a", "7"])]
)
def test_categorical_columns_read_as_their_text(kind):
    frame = pl.DataFrame(
        {"user_id": ["a", "7", "a"], "item_id": "7", "timestamp": [1, 2, 3], "category": ["b|c", None, "a"]}
    )
    categorical = frame.cast({pl.String: kind})
    assert log_frame(read_log(categorical)).equals(log_frame(read_log(frame)))
    assert read_log(frame, items=categorical[:1]).item_table.rows() == [("7", "b")]
