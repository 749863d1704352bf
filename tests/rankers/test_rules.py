import polars as pl
import pytest

import wearout

T = 1_700_000_040  # A whole minute.


def table(rows, *columns):
    frame = pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp", *columns], orient="row")
    return frame.with_columns(pl.col("timestamp") + T)


LOG = table(
    [
        ("u", "a", 0, 1),
        ("v", "a", 1, 0),
        ("w", "a", 2, 1),
        ("u", "b", 3, 1),
        ("v", "c", 4, 0),
        ("w", "c", 120, 1),
    ],
    "clicked",
)
ASKED = table([("u", item, 130) for item in "abcd"])


def test_ctr_counts_whole_earlier_minutes_and_gives_an_unseen_item_the_mean():
    ranked = wearout.train(LOG, "ctr").rank(ASKED, history=LOG)
    assert ranked["score"].to_list() == pytest.approx([2 / 3, 1, 0, 3 / 5])
    assert ranked["rank"].to_list() == [2, 1, 4, 3]


def test_popular_counts_earlier_clicks():
    assert wearout.train(LOG, "popular").rank(ASKED, history=LOG)["score"].to_list() == [2, 1, 0, 0]


def test_logged_keeps_the_order_shown_and_needs_positions():
    model = wearout.train(LOG.with_columns(position=1), "logged")
    ranked = model.rank(ASKED.with_columns(position=pl.Series([3, None, 1, 2])), history=LOG)
    assert ranked["rank"].to_list() == [3, 4, 1, 2]
    with pytest.raises(wearout.InputError, match="position"):
        wearout.train(LOG, "logged")


def test_a_click_only_log_is_refused_by_rankers_that_need_non_clicks():
    with pytest.raises(wearout.InputError, match="only clicks"):
        wearout.train(LOG.drop("clicked"), "far")
    with pytest.raises(wearout.InputError, match="only clicks"):
        wearout.train(LOG, "ctr").rank(ASKED, history=LOG.drop("clicked"))


def test_cap_puts_what_it_holds_back_last_and_keeps_the_upstream_order_otherwise():
    model = wearout.train(LOG.with_columns(base_score=pl.Series([5.0, -3, 4, 2, -1, 0])), "cap", cap=1)
    asked = ASKED.with_columns(base_score=pl.Series([900.0, 800, -70, -60]))
    assert model.rank(asked, history=LOG)["rank"].to_list() == [3, 4, 2, 1]


@pytest.mark.parametrize("tiring", [True, False])
def test_cap_and_discount_take_their_rule_from_the_log(tiring):
    log = wearout.simulate(rows=200_000, seed=4, item_strength=0.4, fatigue=tiring).log
    policy = wearout.train(log, "cap").ranker.policy
    assert (policy.cap is not None or policy.cooldown_minutes is not None) == tiring
    soon_after_five_views = wearout.train(log, "discount").ranker.multipliers.table[5][0]
    assert soon_after_five_views < 0.5 if tiring else 0.8 < soon_after_five_views < 1.25


def test_candidates_whose_input_is_wholly_empty_are_told_so(caplog):
    wearout.load("upstream").rank(ASKED.with_columns(base_score=pl.lit(None, pl.Float64)), history=LOG)
    assert "no candidate has a value" in caplog.text


def test_candidates_whose_ids_are_spelled_another_way_are_told_so(caplog):
    model = wearout.train(LOG, "ctr")
    model.rank(ASKED, history=LOG)
    assert "No candidate is in the history" not in caplog.text
    model.rank(ASKED.with_columns(item_id=pl.format("0{}", "item_id")), history=LOG)
    assert "No candidate is in the history" in caplog.text


def test_a_negative_seed_is_refused():
    with pytest.raises(wearout.InputError, match="seed"):
        wearout.train(LOG, "ctr", seed=-1)


@pytest.mark.parametrize("name", ["cap", "discount"])
def test_an_item_seen_once_and_clicked_ranks_below_a_proven_one(name):
    clicks_in_200 = {"proven": 40, "poor": 4, "dull": 6}
    rows = [
        (f"{item}{n}", item, n, int(n < most)) for item, most in clicks_in_200.items() for n in range(200)
    ]
    log = table([*rows, ("x", "lucky", 0, 1), ("y", "unlucky", 0, 0)], "clicked")
    order = ["proven", "lucky", "new", "unlucky", "dull", "poor"]
    ranked = wearout.train(log, name).rank(table([("u", item, 600) for item in order]), history=log)
    assert ranked["rank"].to_list() == [1, 2, 3, 4, 5, 6]


def test_a_named_column_that_no_model_reads_is_pointed_out(caplog):
    log = wearout.read_log(LOG.with_columns(tab=1, author=2), features=["tab"], groups=["author"])
    wearout.train(log, "far")
    assert [note for note in caplog.messages if "no input" in note] == [
        "--group author is no input of 'far'."
    ]
    wearout.train(log, "ctr")
    assert "--feature tab is no input of 'ctr'." in caplog.messages
