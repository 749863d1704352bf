"""Views, segments, outcomes, many-valued groups, identities and embeddings, read from files and frames."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import wearout
from wearout import InputError, read_log
from wearout.data.labels import keys_of
from wearout.data.log import DAY, NEVER
from wearout.data.scalars import parse_group
from wearout.features.batch import Batch
from wearout.io.tables import log_frame, write_table

START = 1_700_000_000


@pytest.fixture
def csv(tmp_path):
    """Writes lines that are separated by spaces. `@5` is a time, five seconds after `START`."""

    def write(text, name="log.csv"):
        cells = [
            [str(START + int(c[1:])) if c[:1] == "@" else c for c in line.split(",")] for line in text.split()
        ]
        (tmp_path / name).write_text("\n".join(map(",".join, cells)))
        return tmp_path / name

    return write


def rows(log, *names):
    frame = log_frame(log).with_columns(second=(log.time // 10**6 - START))
    return sorted(frame.select(names).rows())


def test_a_row_that_was_never_on_screen_is_left_out_unless_it_was_clicked(csv):
    log = read_log(
        csv("user,item,ts,click,viewed u,a,@0,0,1 u,b,@0,0,0 u,c,@0,1,0 u,d,@0,0, u,e,@0,0,0 u,e,@0,0,1")
    )
    assert rows(log, "item_id") == [("a",), ("c",), ("d",), ("e",)]
    assert log.reading.set_aside == {"rows that were never viewed": 1}


def test_a_late_view_or_click_brings_the_served_row_on_screen(csv):
    path = csv(
        "user,item,ts,event,request_id,viewed,position u,a,@0,impression,r,0,1 u,b,@0,impression,r,0,2 "
        "u,c,@0,impression,r,0,3 u,a,@40,view,r,, u,b,@90,click,r,, u,c,@99,view,other,1,"
    )
    assert rows(read_log(path), "item_id", "second", "position", "clicked") == [
        ("a", 0, 1, 0),
        ("b", 0, 2, 1),
        ("c", 99, None, 0),
    ]


def test_a_viewed_that_is_really_the_click_is_refused(csv):
    clicked = np.arange(400) % 5 == 0
    frame = pl.DataFrame({"user_id": range(400), "item_id": 1, "timestamp": START, "viewed": clicked})
    with pytest.raises(InputError, match="--column clicked=viewed"):
        read_log(frame)
    assert read_log(frame, columns={"clicked": "viewed"}).clicked.sum() == 80
    frame = frame.with_columns(clicked=clicked)
    with pytest.raises(InputError, match="looks like the click: 80 of the 80"):
        read_log(frame)
    is_push = pl.col("user_id") < 100
    frame = frame.with_columns(
        pl.col("viewed") | ~is_push, surface=is_push.replace_strict([True], ["push"], default="home")
    )
    with pytest.raises(InputError, match="on the surface 'push'"):
        read_log(frame)
    assert len(read_log(frame, columns={"viewed": ""})) == 400
    with pytest.raises(InputError, match="never false"):
        read_log(csv("user,item,ts,click,viewed u,a,@0,0,1 u,b,@0,0,"))


@pytest.mark.parametrize(
    ("cell", "values"),
    [
        ("{a,b}", "a|b"),
        ("{a}", "a"),
        ('{"Food, drink",NULL,b}', "Food, drink|b"),
        ("{'a', 'b'}", "a|b"),
        ("('a', 'b')", "a|b"),
        ("('a',)", "a"),
        ("[ 7 12]", "7|12"),
        ("[2024 Hits]", "2024 Hits"),
        ("(untitled)", "(untitled)"),
        ('{"id": 7}', '{"id": 7}'),
        ("{6F9619FF-8B86-D011-B42D-00C04FC964FF}", "{6F9619FF-8B86-D011-B42D-00C04FC964FF}"),
    ],
)
def test_lists_are_read_as_postgresql_python_and_numpy_write_them(cell, values):
    frame = pl.DataFrame({"user": [1], "item": 1, "ts": START, "click": 0, "authors": cell})
    assert read_log(frame, groups=["authors"]).groups["authors"].decode().item() == values
    assert parse_group(cell) == values


def test_sets_and_tuples_in_a_pandas_column_are_lists():
    frame = pd.DataFrame(
        {"user": 1, "item": 1, "ts": [START, START + 1, START + 2], "authors": [{"b", "a"}, ("c", 7), "d"]}
    )
    assert read_log(frame, groups=["authors"]).groups["authors"].decode().to_list() == ["a|b", "c|7", "d"]


def test_segments_come_from_the_log_and_the_side_tables(csv):
    log = read_log(
        csv("user,item,ts,click,os,surface u,a,@0,0,7,home v,b,@0,0,8,push"),
        items=csv("item,kind,genre a,story,x|y b,music,y", "items.csv"),
        users=csv("user,country u,NA", "users.csv"),
        by=["country", "surface", "os", "kind", "category"],
    )
    assert list(log.segments) == ["surface", "country", "os", "kind", "category"] and not log.features
    assert rows(log, "user_id", *log.by) == [("u", "NA", 7, "story", "x"), ("v", None, 8, "music", "y")]
    np.testing.assert_array_equal(Batch.of(log).candidates.by["kind"], log.by["kind"].keys())


@pytest.mark.parametrize(
    ("reading", "message"),
    [
        ({"by": ["number"]}, "more than 1,000 values"),
        ({"by": list("abcdefghi")}, "up to 8 columns"),
        ({"groups": [f"g{number}" for number in range(33)]}, "up to 32 columns, not 33"),
        ({"by": ["age"]}, "takes labels"),
        ({"by": ["week"]}, "already has a meaning"),
        ({"by": ["click"]}, "is the outcome clicked"),
        ({"by": ["numbr"]}, "--by numbr names no column.*Did you mean 'number'"),
        ({"outcomes": ["number"], "features": ["number"]}, "not known when items are ranked"),
        ({"outcomes": ["clicked"]}, "already has a meaning"),
        ({"outcomes": ["tags"]}, "is not a number, true/false"),
        ({"groups": ["tags"]}, "row 1, column 'tags'.*more than 100 values"),
        ({"groups": ["similar"]}, "needs embeddings"),
        ({"similar_threshold": 1.5}, "takes a cosine"),
    ],
)
def test_what_cannot_be_used_is_refused(reading, message):
    tags = "|".join(map(str, range(101)))
    frame = pl.DataFrame(
        {"user": 1, "item": range(1001), "ts": START, "click": 0, "number": range(1001), "tags": tags}
    )
    with pytest.raises(InputError, match=message):
        read_log(frame, **reading)


def test_similar_does_not_count_towards_the_limit_on_groups():
    groups = [*(f"g{number}" for number in range(32)), "similar"]
    frame = pl.DataFrame({"user": [1], "item": 1, "ts": START, "click": 0, **dict.fromkeys(groups, "a")})
    assert list(read_log(frame, groups=groups).groups) == groups


def test_outcome_columns_are_numbers_or_flags_and_never_inputs(csv):
    log = read_log(
        csv("user,item,ts,click,hide,score,dwell u,a,@0,0,yes,,3 u,b,@1,1,no,-2.5,"),
        outcomes=["hide", "score", "dwell"],
    )
    assert {name: list(values) for name, values in log.outcomes.items()} == {
        "hide": [1, 0],
        "score": [0, -2.5],
        "dwell": [3, 0],
    }
    batch = Batch.of(log)
    assert log.base_score is None and not batch.candidates.features and not batch.candidates.optional
    assert list(batch.past.outcome_times["hide"]) == [START * 10**6, NEVER]


def test_outcome_events_are_joined_to_their_impression(csv):
    path = csv(
        "user,item,ts,event,revenue u,a,@0,view, u,b,@5,view, u,a,@10,click, u,a,@20,purchase,4 "
        "u,a,@20,purchase,4 u,a,@30,purchase,1.5 u,b,@40,Hide, u,,@50,unsubscribe, u,z,@60,hide, "
        "u,a,@70,share, u,a,@80,view,"
    )
    log = read_log(path, outcomes=["revenue", "hide", "unsubscribe"])
    assert rows(log, "second", "item_id", "clicked", *log.outcomes) == [
        (0, "a", 1, 5.5, 0, 0),
        (5, "b", 0, 0, 1, 1),
        (80, "a", 0, 0, 0, 0),
    ]
    assert [times.min() // 10**6 - START for times in log.outcome_times.values()] == [20, 40, 50]
    assert log.reading.set_aside == {"outcomes with no impression": 1, "'share' events": 1}
    with pytest.raises(InputError, match="--outcome hid names no column or event"):
        read_log(path, outcomes=["hid"])


@pytest.mark.parametrize(
    "tags",
    [
        [["x", "y", "x"], ["y"], [], None],
        ["x|y", "y", "", None],
        ["x,y", " y ", "[]", "NULL"],
        ['["x", "y"]', "['y']", "[null]", None],
        ["['x' 'y']", "[y]", "|", None],
    ],
)
def test_every_value_of_a_group_counts(tags):
    frame = pl.DataFrame({"user": 1, "item": range(4), "ts": np.arange(4) + START, "click": 0, "tags": tags})
    log = read_log(frame, groups=["tags"])
    assert log.groups["tags"].decode().to_list() == ["x|y", "y", None, None]
    assert log.category.decode().to_list() == ["x", "y", None, None]
    past = Batch.of(log).past
    np.testing.assert_array_equal(past.groups["tags"], keys_of(["x", "y", None, None]))
    offsets, keys = past[np.array([1, 3, 0])].members("tags")
    assert (list(offsets), list(keys)) == ([0, 1, 1, 3], list(keys_of(["y", "x", "y"])))


def test_an_anonymous_id_stands_in_for_an_empty_user_id(csv):
    path = csv("memberId,anonymousId,item,ts,click ,phone,a,@0,0 7,phone,b,@1,0 NULL,laptop,c,@2,0 8,,d,@3,0")
    links = csv("anonymous_id,user_id phone,7", "identities.csv")
    assert rows(read_log(path, identities=links), "user_id") == [("7",), ("7",), ("8",), ("laptop",)]
    assert len(read_log(path, columns={"anonymous_id": ""}, skip_bad_rows=True)) == 2
    with pytest.raises(InputError, match="gives no user_id"):
        read_log(csv("user_id,anonymous_id,item,ts,click ,undefined,a,@0,0"))


def test_a_persons_ids_are_one_user(csv):
    log = read_log(
        csv("user,item,ts,event phone,a,@0,view ann,a,@9,click tablet,b,@3,view bob,c,@4,view"),
        identities=csv("anonymousId,userId phone,ann tablet,ann tablet,bob laptop,", "identities.csv"),
        users=csv("user,age,gender phone,20,f ann,30,", "users.csv"),
    )
    assert rows(log, "user_id", "item_id", "clicked", "age", "gender") == [
        ("ann", "a", 1, 30, "f"),
        ("bob", "c", 0, None, None),
        ("tablet", "b", 0, None, None),
    ]


@pytest.mark.parametrize(
    "spell",
    [list, str, lambda v: str(np.array(v)), lambda v: "|".join(map(str, v)), lambda v: f"{{{v[0]},{v[1]}}}"],
)
def test_embeddings_give_the_key_similar(spell):
    vectors = [[1.0, 0.0], [20.0, 1e-1], [0.0, 1.0], [0.0, 0.0]]
    items = pl.DataFrame({"item_id": list("abcde"), "embedding": [*map(spell, vectors), None]})
    frame = pl.DataFrame({"user": 1, "item": list("abcdef"), "ts": np.arange(6) + START, "click": 0})
    log = read_log(frame, items=items)
    similar = log.groups["similar"].decode().to_list()
    assert similar[0] == similar[1] and similar[2:] == list("cdef")
    assert log.embeddings.rows_of(keys_of("cd"))[1] == -1 and "embedding" in log.columns
    assert read_log(frame, items=items, similar_threshold=1).embeddings.clusters == 0


@pytest.mark.parametrize(
    ("embeddings", "message"),
    [
        ([[1.0, 2.0], [1.0, 2.0, 3.0]], "of 2 numbers, and item 'a' one of 3"),
        ([[1.0, 2.0], [2.0, 1.0]], "more than one embedding"),
        ([[1.0, float("nan")], None], "row 1.*finite numbers"),
        (["[0.1 0.2 ... 0.3]", None], "row 1.*finite numbers"),
        ([[1.0] * 4097, None], "2 to 4,096"),
    ],
)
def test_bad_embeddings_are_refused(embeddings, message):
    frame = pl.DataFrame({"user": [1], "item": "a", "ts": START, "click": 0})
    with pytest.raises(InputError, match=message):
        read_log(frame, items=pl.DataFrame({"item_id": "a", "embedding": embeddings}))


def test_rows_where_nothing_was_sent_are_set_aside(csv):
    assert len(read_log(csv("user,item,ts,click,shown u,a,@0,0,1 u,,@1,,0 u,,@2,1,0"))) == 1
    path = csv("user,item,ts,click u,a,@0,0 u,,@1,1 u,no_message,@2,")
    with pytest.raises(InputError, match="--nothing-sent ''"):
        read_log(path)
    assert read_log(path, nothing_sent=["", "no_message"]).reading.set_aside == {
        "rows where nothing was sent": 2
    }


def test_day_numbers_are_days():
    frame = pl.DataFrame({"user": 1, "item": 1, "day": range(300), "click": 0})
    np.testing.assert_array_equal(read_log(frame).time, np.arange(300) * DAY)
    frame = frame.rename({"day": "timestamp"})
    assert "--time-format days" in read_log(frame).reading.notes[0]
    assert read_log(frame, time_format="days").time[-1] == 299 * DAY


def test_an_app_feed_reads_the_same_from_csv_files(tmp_path):
    feed = wearout.simulate(scenario="app", rows=6000, seed=1)
    paths = {name: tmp_path / f"{name}.csv" for name in ("frame", "items", "identities")}
    for name, path in paths.items():
        write_table(getattr(feed, name), path)
    log = feed.log
    from_files = read_log(
        paths.pop("frame"), groups=["author", "tags"], by=list(log.by), outcomes=list(log.outcomes), **paths
    )
    assert log_frame(from_files).cast(pl.String).equals(log_frame(log).cast(pl.String))
    viewed = feed.frame.filter("viewed")
    assert len(log) == len(viewed) and len(log.user_offsets) - 1 == viewed["true_user_id"].n_unique()
    assert log.outcomes["revenue"].sum() == pytest.approx(viewed["revenue"].sum())
    np.testing.assert_array_equal(
        feed.truth.probability, feed.frame["true_probability"].to_numpy()[log.source_row]
    )


def test_kuairand_has_surfaces_authors_all_its_tags_and_hates(dataset):
    log = read_log(dataset("kuairand"), format="kuairand", groups=["author_id", "tag"], outcomes=["is_hate"])
    assert len(log.segments["surface"].vocabulary) > 5 and len(log.groups["author_id"].vocabulary) > 1000
    assert (
        len(log.groups["tag"].members()[2]) > len(log.category.vocabulary) and log.outcomes["is_hate"].any()
    )


def test_ranklens_has_all_its_genres_and_actors(dataset):
    log = read_log(dataset("ranklens"), format="metarank", groups=["genres", "actors"])
    assert len(log.groups["genres"].members()[2]) == 19
    assert np.diff(Batch.of(log).candidates.members("actors")[0]).mean() > 2
