import polars as pl
import pytest

import wearout
from tests.rankers.neural.logs import START, fitted_on_tastes, tastes
from tests.rankers.neural.means import fitted_means
from wearout.api import recommend
from wearout.api.model import Model
from wearout.errors import InputError

HISTORY = tastes().filter(pl.col("user_id") < 12)


def model(name):
    if name == "popular":
        return wearout.train(tastes(), name)
    return Model((fitted_on_tastes if name == "frec" else fitted_means)()[1])


def by_rank(model, history, items, k, skip_clicked=False):
    """The best scores that `rank` gives over all pairs, in the minute after the history."""
    now = (history["timestamp"].max() // 60 + 1) * 60
    pairs = history.select("user_id").unique().join(items, how="cross").with_columns(timestamp=now)
    if skip_clicked:
        pairs = pairs.join(history, on=["user_id", "item_id"], how="anti")
    return model.rank(pairs, history=history).filter(pl.col("rank") <= k).sort("user_id", "rank")


@pytest.mark.parametrize("skip_clicked", [False, True])
@pytest.mark.parametrize("name", ["popular", "frec", "means"])
def test_a_small_catalogue_gives_exactly_the_top_of_rank(name, skip_clicked):
    items = (HISTORY if name == "popular" else tastes()).select("item_id", "category").unique()
    found = model(name).recommend(HISTORY, 5, skip_clicked=skip_clicked)
    expected = by_rank(model(name), HISTORY, items, 5, skip_clicked)
    assert found.drop("score").rows() == expected.select("user_id", "item_id", "rank").rows()
    assert found["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-5)


def test_a_model_of_impressions_recommends_what_it_ranks_best():
    feed = wearout.simulate(rows=3000, sessions=2, catalogue=30, new_items_per_day=0, click_rate=0.2).frame
    feed = feed.select("user_id", "item_id", "category", "clicked", pl.col("timestamp").dt.epoch("s"))
    far = wearout.train(feed, "far", trees=10, leaf_rows=20)
    expected = by_rank(far, feed, feed.select("item_id").unique(), 3)
    assert far.recommend(feed, 3)["score"].to_list() == expected["score"].to_list()


def test_the_interests_retrieve_most_of_the_exact_top_from_a_large_catalogue(monkeypatch):
    monkeypatch.setattr(recommend, "EXACT_ITEMS", 20)
    monkeypatch.setattr(recommend, "SHORTLIST", 15)
    found, exact = (model("frec").recommend(HISTORY, 3, exact=flag) for flag in (False, True))
    both = found.join(exact, on=["user_id", "item_id"])
    assert len(both) >= 0.75 * len(exact)  # A random shortlist would hold a quarter.
    assert both["score"].to_numpy() == pytest.approx(both["score_right"].to_numpy(), abs=1e-5)
    fresh = model("frec").recommend(HISTORY, 3, skip_clicked=True)
    assert len(fresh) == 36
    assert fresh.join(HISTORY, on=["user_id", "item_id"]).is_empty()


def test_the_catalogue_includes_the_item_table_and_slates_stop_at_its_end():
    history = pl.DataFrame({"user_id": "u", "item_id": [1, 2], "timestamp": [START, START + 1]})
    items = pl.DataFrame({"item_id": ["2", "007"], "category": "x"})
    found = model("popular").recommend(history, 10, items=items, skip_clicked=True)
    assert found.rows() == [("u", "007", 0, 1)]


def test_the_answer_is_the_callers_kind_of_table():
    assert type(model("popular").recommend(HISTORY.to_pandas(), 1)).__module__.startswith("pandas")


def test_what_cannot_be_answered_is_refused():
    with pytest.raises(InputError, match="at least 1"):
        model("popular").recommend(HISTORY, 0)
    with pytest.raises(InputError, match="'category'"):
        model("frec").recommend(HISTORY.drop("category"))
    feed = wearout.simulate(rows=500).frame
    with pytest.raises(InputError, match="needs 'position'"):
        wearout.train(feed, "logged").recommend(feed)


def test_the_command_writes_each_users_top(command, tmp_path):
    model("frec").save(tmp_path / "model")
    HISTORY.write_parquet(tmp_path / "log.parquet")
    given = ("--history", tmp_path / "log.parquet", "-k", 2, "--out", tmp_path / "top.csv")
    assert command("recommend", tmp_path / "model", *given)[0] == 0
    expected = model("frec").recommend(HISTORY, 2)
    assert pl.read_csv(tmp_path / "top.csv").drop("score").equals(expected.drop("score"))
    status, _, said = command("recommend", tmp_path / "model", *given[:-1], tmp_path / "log.parquet")
    assert (status, "would be lost" in said) == (2, True)


@pytest.mark.parametrize("spilled", [False, True])
def test_a_model_with_segments_tags_and_embeddings_recommends_with_the_scores_of_rank(spilled, monkeypatch):
    app = wearout.simulate(scenario="app", rows=8000, anonymous_share=0, catalogue=40, new_items_per_day=0)
    log = app.frame.drop("base_score", "kind", "country")
    tables = {"items": app.items, "users": app.frame.select("user_id", "country").unique()}
    reading = {"groups": ["tags"], "by": ["kind", "country"], **tables}
    model = wearout.train(log, "far-plus", trees=5, patience=0, leaf_rows=20, **reading)
    with pytest.raises(wearout.InputError, match="'country' for each candidate"):
        model.recommend(app.frame, items=app.items)
    if spilled:
        monkeypatch.setattr("wearout.execution.budget.Budget.fits", lambda *_: False)
    top = model.recommend(log, 3, surface="home", **tables)
    newest = log.select(pl.max_horizontal("timestamp", "click_time").filter("viewed").max()).item()
    now = pl.lit(newest).dt.truncate("1m") + pl.duration(minutes=1)
    asked = top.select("user_id", "item_id", timestamp=now, surface=pl.lit("home"))
    assert top["score"].to_list() == pytest.approx(model.rank(asked, log, **tables)["score"].to_list())
