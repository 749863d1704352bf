import polars as pl
import pytest

from tests.evaluation.logs_and_rankers import clicks, feed
from wearout.api.compare import compare
from wearout.errors import InputError
from wearout.io.read import read_log

FEW_TREES = {"trees": 5}


def test_tables_2_to_4_cover_both_splits_the_user_groups_and_the_feature_groups():
    found = compare(feed(), settings=FEW_TREES, paper="far").results
    mrr, mean_precision, groups = found.tables[:3]
    assert (
        "Table 2: MRR" in mrr.title and "Table 3: MAP" in mean_precision.title and "Table 4" in groups.title
    )
    splits, users = ("leave-one-out", "last-week"), ("light", "medium", "heavy", "all")
    assert [row[:2] for row in mrr.rows] == [(split, group) for split in splits for group in users]
    far, ctr = (found.models[name].metrics["mrr"] for name in ("far", "ctr"))
    assert mrr.rows[-1][4] == f"{far:.4f}" and mrr.rows[-1][5].startswith(f"{far / ctr - 1:+.2%}")
    added = ["ctr+category", "ctr+position", "ctr+item", "ctr+temporal"]
    assert [row[1] for row in groups.rows] == ["ctr", "ctr-context", *added, "far"] * 2
    assert found.models["ctr+item"].settings["groups"] == ["ctr", "item"]


def test_a_short_log_with_slates_of_one_gets_stand_ins_and_is_told_so():
    log = feed(list_length=1, session_visits=3, days=6, rows=3000).drop("position", "category")
    found = compare(log, settings=FEW_TREES, paper="far").results
    assert "Item AUC by user" in found.tables[0].title and ": AUC by user" in found.tables[1].title
    assert {row[0] for row in found.tables[2].rows} == {"per-user", "time"}
    assert len(found.notes) == 4 and not found.failures


def test_kuairand_gives_every_cell(dataset):
    log = read_log(dataset("kuairand"), format="kuairand")
    found = compare(log.take(slice(0, log.user_offsets[1500])), settings=FEW_TREES, paper="far").results
    assert all(
        0.3 < float(cell) < 0.9 for table in found.tables[:2] for row in table.rows for cell in row[2:5]
    )


def test_a_log_with_hardly_a_click_still_gives_the_tables():
    log = feed().drop("click_time").with_columns(clicked=pl.int_range(pl.len()) % 4000 == 7)
    found = compare(log, settings=FEW_TREES, paper="far").results
    assert "too few clicks" in found.conclusion and len(found.tables[0].rows) == 8


def test_a_log_too_small_for_the_papers_splits_is_refused():
    with pytest.raises(InputError, match="too small for the paper's 'leave-one-out'"):
        compare(feed().head(5), paper="far")


def test_a_click_only_log_is_refused():
    with pytest.raises(InputError, match="only clicks"):
        compare(clicks(), paper="far")
