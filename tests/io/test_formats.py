import json
import random
from datetime import UTC, datetime
from zipfile import ZipFile

import polars as pl
import pytest

from tests.io.history import read_history
from wearout import InputError
from wearout.data.log import DAY
from wearout.io.read import read_candidates, read_log
from wearout.io.summary import summarise
from wearout.io.tables import log_frame

BEHAVIOURS = (
    "1\tU1\t11/12/2019 2:14:46 PM\tN9 N3 N8\tN1-0 N2-1\n"
    "2\tU2\t11/11/2019 12:05:00 AM\t\tN2-0\n"
    "3\tU1\t11/13/2019 9:00:00 AM\tN9 N3 N8\tN3-0\n"
)
NEWS = 'N1\tsports\tgolf\t"An open quote\t\turl\t[]\t[]\nN2\tnews\tus\tIt ends"\t\turl\t[]\t[]\n'


def counts(log):
    summary = summarise(log)
    return summary.rows, summary.clicks, summary.users, summary.items


def test_mind_has_lists_news_and_history_in_order_before_the_log(saved, tmp_path, rows_of):
    saved(BEHAVIOURS, "train/behaviors.tsv")
    saved(NEWS, "train/news.tsv")
    log = read_log(tmp_path, format="mind")
    assert counts(log) == (4, 1, 2, 3)
    assert log.position is None
    assert log.item[~log.shown].decode().to_list() == ["N9", "N3", "N8"]
    assert log.time[~log.shown].max() < log.time[log.shown].min() - DAY
    assert log.reading.set_aside == {"history": 3}
    when = datetime(2019, 11, 12, 14, 14, 46, tzinfo=UTC).timestamp()
    assert rows_of(log, "category", "timestamp")[:2] == [("sports", when), ("news", when)]


def test_minds_later_histories_tell_nothing_of_the_training_weeks_clicks(saved, tmp_path):
    """Clicks are random, so nothing dated before an impression may predict its label."""
    draw, train, test = random.Random(0), [], []
    for user in range(300):
        shown = draw.sample(range(40), 6)
        clicked = [item for item in shown if draw.random() < 0.3]
        slate = " ".join(f"N{item}-{int(item in clicked)}" for item in shown)
        old = "" if user % 3 else "N98 N99"
        train.append(f"{user}\tU{user}\t11/11/2019 9:00:00 AM\t{old}\t{slate}\n")
        history = " ".join([*old.split(), *(f"N{item}" for item in clicked)])
        test.append(f"{user}\tU{user}\t11/15/2019 9:00:00 AM\t{history}\tN50-0 N51-1\n")
        test.append(f"{user}\tV{user}\t11/15/2019 9:00:00 AM\t{history}\tN50-0 N51-1\n")
    saved("".join(train), "train/behaviors.tsv")
    saved("".join(test), "dev/behaviors.tsv")
    rows = log_frame(read_log(tmp_path, format="mind"))
    history = rows.filter(~pl.col("shown"))
    known_in_training = history.filter(pl.col("timestamp") < datetime(2019, 11, 15, tzinfo=UTC))
    assert set(known_in_training["item_id"]) == {"N98", "N99"}
    assert history.filter(pl.col("user_id").str.starts_with("V"))["item_id"].n_unique() == 42
    assert history["timestamp"].max() < rows.filter("shown")["timestamp"].max()


def test_mind_is_read_from_its_zip_archive_or_with_an_ordinary_table_of_items(saved, tmp_path):
    with ZipFile(path := tmp_path / "MINDsmall_train.zip", "w") as archive:
        archive.writestr("behaviors.tsv", BEHAVIOURS)
        archive.writestr("news.tsv", NEWS)
    assert set(read_log(path, format="mind").category.vocabulary.names) == {"sports", "news"}
    log = read_log(path, format="mind", items=saved("item_id,category\nN1,own\n"))
    assert set(log.category.vocabulary.names) == {"own"}


def test_a_mind_test_file_gives_candidates_and_history_but_no_log(saved):
    path = saved(BEHAVIOURS.replace("-0", "").replace("-1", ""), "behaviors.tsv")
    assert read_candidates(path, format="mind")[1]["item_id"].to_list() == ["N1", "N2", "N2", "N3"]
    assert read_history(path, format="mind").shown.tolist() == [False] * 3
    with pytest.raises(InputError, match="has no labels"):
        read_log(path, format="mind")


def test_plain_candidates_go_with_any_format(saved):
    for name in ("mind", "metarank", "ebnerd", "taobao"):
        assert read_candidates(saved("user_id,item_id,timestamp\nU1,N1,5\n"), format=name)[1].rows() == [
            ("U1", "N1", 5)
        ]


def test_ebnerd_reads_lists_and_counts_overlapping_history_once(tmp_path, rows_of, caplog):
    def at(day, second=0):
        return datetime(2023, 5, day, 0, 0, second)

    pl.DataFrame(
        {
            "impression_id": [1], "user_id": [5], "article_id": [99], "impression_time": [at(10)],
            "article_ids_inview": [[1, 2]], "article_ids_clicked": [[2, 2]], "next_read_time": [3.0],
        }
    ).write_parquet(tmp_path / "behaviors.parquet")  # fmt: skip
    for split, items, times in [("a", [7], [at(1)]), ("b", [7, 2, 1], [at(1), at(10, 4), at(12)])]:
        (tmp_path / split).mkdir()
        history = {"user_id": [5], "article_id_fixed": [items], "impression_time_fixed": [times]}
        pl.DataFrame(history).write_parquet(tmp_path / split / "history.parquet")
    articles = {"article_id": [1], "category": [8], "published_time": [at(9)], "total_inviews": [4]}
    pl.DataFrame(articles).write_parquet(tmp_path / "articles.parquet")
    assert rows_of(tmp_path, "item_id", "clicked", "shown", "category", format="ebnerd") == [
        (7, 1, False, None),
        (1, 1, False, 8),
        (1, 0, True, 8),
        (2, 1, True, None),
    ]
    assert "impressions are undercounted" in caplog.text
    for leak in ("total_inviews", "next_read_time"):
        with pytest.raises(InputError, match="names no column"):
            read_log(tmp_path, format="ebnerd", features=leak)


def test_metarank_gives_positions_clicks_and_the_newest_fields(saved, rows_of):
    events = [
        {
            "event": "interaction",
            "ranking": "r",
            "user": "u",
            "item": "b",
            "type": "click",
            "timestamp": "1600000009000",
        },
        {
            "event": "interaction",
            "ranking": "r",
            "user": "u",
            "item": "a",
            "type": "impression",
            "timestamp": "1",
        },
        {
            "event": "item",
            "item": "b",
            "timestamp": "10",
            "fields": [{"name": "genres", "value": ["new", "x"]}],
        },
        {"event": "item", "item": "b", "timestamp": "9", "fields": [{"name": "genres", "value": ["old"]}]},
        {"event": "user", "user": "u", "timestamp": "9", "fields": [{"name": "age", "value": 30}]},
        {
            "event": "ranking",
            "id": "r",
            "user": "u",
            "timestamp": "2020-09-13T12:26:40Z",
            "items": [{"id": "b"}, {"id": 7}],
        },
    ]
    path = saved("\n".join(map(json.dumps, events)), "events.jsonl")
    assert rows_of(path, "item_id", "position", "click_time", "category", "age", format="metarank") == [
        ("b", 1, 1_600_000_009, "new", 30),
        ("7", 2, None, None, 30),
    ]
    assert read_candidates(path, format="metarank")[1]["item_id"].to_list() == ["b", "7"]
    with pytest.raises(InputError, match="--format"):
        read_log(path)


def test_metarank_joins_by_ranking_alone_and_reads_labels_scores_and_metadata(saved, rows_of):
    def click(**more):
        return {"event": "interaction", "type": "click", "timestamp": 9, **more}

    scored = [{"id": "a", "relevancy": 2.5}, {"id": "b", "fields": [{"name": "relevancy", "value": 1}]}]
    events = [
        {"event": "metadata", "item": "a", "timestamp": 1, "fields": [{"name": "category", "value": "x"}]},
        {"event": "ranking", "id": "r", "user": "u", "session": "s", "timestamp": 5, "items": scored},
        {"event": "ranking", "id": "q", "timestamp": 5, "items": [{"id": "c", "label": 1}, {"id": "d"}]},
        click(ranking="r", item="a"),
        click(ranking="r", item="b", session="s"),
        click(ranking="unknown", item="d"),
    ]
    path = saved("\n".join(map(json.dumps, events)), "events.jsonl")
    assert rows_of(path, "user_id", "click_time", "base_score", "category", format="metarank") == [
        ("u", 9, 2.5, "x"),
        ("u", 9, 1, None),
        ("q", 5, None, None),
        ("q", None, None, None),
    ]
    assert read_log(path, format="metarank").reading.set_aside == {
        "interactions with no user and no ranking": 1
    }


def test_personalize_gives_the_items_shown_and_the_one_chosen(saved, tmp_path, rows_of):
    header = "USER_ID,ITEM_ID,TIMESTAMP,EVENT_TYPE,IMPRESSION\n"
    saved(header + "1,b,10,view,a|b\n1,c,20,purchase,\n2,a,30,purchase,a\n", "interactions.csv")
    saved("ITEM_ID,GENRES\na,Comedy|Drama\n", "items.csv")
    assert rows_of(tmp_path, "item_id", "shown", "clicked", "category", format="personalize") == [
        ("a", True, 0, "Comedy"),
        ("b", True, 1, None),
        ("c", False, 1, None),
        ("a", True, 1, "Comedy"),
    ]
    assert rows_of(tmp_path, "clicked", format="personalize", click_events="view") == [0, 1, 0]


def test_taobao_keeps_only_the_publishers_nine_days(saved, rows_of):
    first, last = 1511539200, 1512316799
    times = [first - 1, first, first + 5, last, last + 1]
    path = saved("".join(f"1,2,3,pv,{time}\n" for time in times))
    assert rows_of(path, "timestamp", format="taobao") == times[1:-1]


@pytest.mark.parametrize(
    ("written", "first"),
    [
        (["'Hair Care', 'Beauty'", "\"Men's Shoes\", 'Shoes'"], ["Hair Care", "Men's Shoes"]),
        (["Drama, Romance", "Slice of Life"], ["Drama", "Slice of Life"]),
    ],
)
def test_recbole_categories_may_hold_spaces(saved, tmp_path, rows_of, written, first):
    saved("user_id:token\titem_id:token\ttimestamp:float\n1\t0\t1\n1\t1\t2\n", "x.inter")
    saved(
        "item_id:token\tgenre:token_seq\n" + "".join(f"{n}\t{each}\n" for n, each in enumerate(written)),
        "x.item",
    )
    assert rows_of(tmp_path, "category", format="recbole") == first


def test_taobao_page_views_are_clicks_and_wild_times_are_set_aside(saved):
    log = read_log(
        saved("1,2,3,pv,1511544070\n1,4,3,pv,1511561733\n1,4,3,buy,1511561999\n1,5,3,pv,2122867355\n"),
        format="taobao",
    )
    assert (log.layout, counts(log)) == ("clicks", (2, 2, 1, 2))
    assert log.reading.set_aside == {"times far from the rest": 1, "'buy' events": 1}


def test_recbole_finds_its_side_tables(saved, tmp_path, rows_of):
    saved("user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t2\t5\t881250949\n", "x.inter")
    saved("item_id:token\tclass:token_seq\n2\tComedy Drama\n", "x.item")
    saved("user_id:token\tage:token\n1\t24\n", "x.user")
    assert rows_of(tmp_path, "timestamp", "category", "age", format="recbole") == [(881250949, "Comedy", 24)]


def test_kuairand_never_reads_the_statistics_file(saved, tmp_path, rows_of):
    saved("user_id,video_id,date,time_ms,is_click\n0,1,20220425,1650882384975,1\n", "log_standard_pure.csv")
    saved('video_id,tag\n1,"12,65"\n', "video_features_basic_pure.csv")
    statistics = saved("video_id,tag\n1,99\n", "video_features_statistic_pure.csv")
    assert rows_of(tmp_path, "timestamp", "category", format="kuairand") == [(1650882384.975, 12)]
    with pytest.raises(InputError, match="leaks"):
        read_log(tmp_path, format="kuairand", items=statistics)


def test_kuairands_tabs_and_random_exposure_are_surfaces(saved, tmp_path, rows_of):
    header = "user_id,video_id,time_ms,is_click,is_rand,tab\n"
    saved(header + "0,1,1650882384975,1,1,1\n", "log_random_pure.csv")
    saved(header + "0,2,1650882384975,1,0,1\n0,3,1650882384975,0,0,4\n", "log_standard_pure.csv")
    assert rows_of(tmp_path, "surface", format="kuairand") == ["1-random", "1", "4"]


def test_kuairand_counts_with_and_without_the_format(dataset):
    folder = dataset("kuairand")
    for log in (read_log(folder, format="kuairand"), read_log(folder / "log_*")):
        assert counts(log) == (222_444, 100_008, 25_156, 6_361)


def test_ranklens_counts(dataset):
    assert counts(read_log(dataset("ranklens"), format="metarank")) == (235_200, 46_125, 2_145, 2_520)
