import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import wearout
from wearout.features.far import FEATURES

T = 1_700_000_000


def features(rows, *columns, **options):
    frame = pl.DataFrame(rows, schema=["user_id", "item_id", "timestamp", "clicked", *columns], orient="row")
    return wearout.fatigue_features(frame, **options)


def test_times_59_seconds_apart_stay_so():
    found = features([("u", "a", T + 1, 0), ("u", "a", T + 60, 0)])
    assert found["time_since_last_view"].to_list()[1] * 60 == pytest.approx(59)


def test_an_item_shown_at_1_2_and_3_has_three_views_and_rows_keep_their_order():
    found = features([("u", "a", T + second, 0) for second in (4, 2, 1, 3)])
    assert found["views_before"].to_list() == [3, 1, 0, 2]


def test_a_click_is_unknown_until_it_happens():
    rows = [("u", "a", T + 10, 1, T + 50), ("u", "a", T + 30, 0, None), ("u", "a", T + 51, 0, None)]
    assert features(rows, "click_time")["clicks_before"].to_list() == [0, 0, 1]


def test_an_event_sent_twice_counts_once():
    assert features([("u", "a", T, 1), ("u", "a", T, 1), ("u", "a", T + 1, 0)])[
        "clicks_before"
    ].to_list() == [0, 1]


def test_two_new_items_keep_separate_counts():
    rows = [("new", "x", T, 0), ("new", "x", T + 1, 0), ("new", "y", T + 2, 0)]
    assert features(rows)["views_before"].to_list() == [0, 1, 0]


def test_events_older_than_the_retention_are_forgotten():
    rows = [("u", "a", T + day * 86_400, 0) for day in (0, 2, 3)]
    assert features(rows, retention_days=2)["views_before"].to_list() == [0, 1, 1]


def test_renaming_items_and_shuffling_rows_changes_no_feature():
    random = np.random.default_rng(0)
    user, item, second = np.unique(random.integers([4, 6, 40], size=(500, 3)), axis=0).T
    frame = pl.DataFrame(
        {"user_id": user, "item_id": item, "timestamp": T + 20 * second, "category": item % 2}
    )
    frame = frame.with_columns(
        clicked=random.random(len(user)) < 0.3, position=random.integers(5, size=len(user))
    )
    order = random.permutation(len(frame))
    other = frame[order].with_columns(pl.format("z{}", 9 - pl.col("item_id")))
    names = [name for name in FEATURES if name != "user_category"]
    assert wearout.fatigue_features(other)[names].equals(wearout.fatigue_features(frame)[order][names])


def test_what_cannot_be_measured_is_null():
    found = features([("u", "a", T, 1)]).row(0, named=True)
    assert (found["views_before"], found["clicks_in_3"], found["item_age"], found["user_clicks_before"]) == (
        0,
        0,
        0,
        0,
    )
    assert {found[name] for name in ("ctr", "cat_views_before", "last_view_position", "gender", "age")} == {
        None
    }
    assert set(FEATURES) - set(found) == {"user_category"}


def test_a_column_of_the_users_that_is_named_like_a_feature_is_kept_beside_it():
    rows = [("u", "a", T, 1, 0.25, "x", 7.0), ("u", "a", T + 60, 0, 0.5, "y", 8.0)]
    named = {"features": ["ctr", "input_ctr"], "groups": ["item_age"]}
    found = features(rows, "ctr", "item_age", "input_ctr", **named)
    assert found.select("ctr", "input_ctr_", "input_ctr", "item_age", "input_item_age").rows() == [
        (None, 0.25, 7, 0, "x"),
        (1, 0.5, 8, 1, "y"),
    ]


def test_a_million_one_visit_users_are_no_trouble():
    users = np.arange(1_000_000)
    found = wearout.fatigue_features(
        pl.DataFrame({"user_id": users, "item_id": 1, "timestamp": T + users, "clicked": 1})
    )
    assert found["views_before"].max() == 0
    assert found["ctr"][-1] == 1


def test_user_category_comes_from_a_models_thresholds():
    log = wearout.simulate(rows=20_000).log
    model = wearout.train(log, "far", trees=1)
    medium, heavy = model.ranker.encoder.context.click_thresholds
    least = wearout.fatigue_features(log, model).group_by("user_category").agg(pl.min("user_clicks_before"))
    assert dict(least.iter_rows()) == {"light": 0, "medium": medium, "heavy": heavy}


@pytest.mark.parametrize("kind", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_callers_kind_of_table_comes_back(kind):
    table = kind({"user_id": [7, 7], "item_id": ["a", "a"], "timestamp": [T, T + 5], "clicked": [0, 1]})
    for found in (wearout.fatigue_features(table), wearout.train(table, "ctr").rank(table, history=table)):
        assert type(found) is type(table)
        assert pl.DataFrame(found)["user_id"].to_list() == [7, 7]


def test_pandas_features_line_up_with_their_table_though_duplicates_are_merged():
    table = pd.DataFrame(
        {"user_id": 7, "item_id": "a", "timestamp": [T + 9, T, T, T + 5], "clicked": 0, "gender": "f"},
        index=[30, 2, 1, 0],
    )
    found = wearout.fatigue_features(table)
    assert found["views_before"].to_dict() == {30: 2, 2: 0, 0: 1}
    assert found["gender"].dtype.name == found["item_topic_category"].dtype.name == "category"


def test_ranking_a_pandas_table_keeps_its_index_and_columns():
    table = pd.DataFrame(
        {"user_id": 7, "item_id": ["a", "b"], "timestamp": T, "clicked": [0, 1]}, index=[5, 3]
    )
    table["note"] = [{"any": "object"}, None]
    pd.testing.assert_frame_equal(
        wearout.train(table, "ctr").rank(table, table).drop(columns=["score", "rank"]), table
    )


@pytest.mark.parametrize("route", ["table", "log", "spilled"])
def test_pandas_rows_keep_their_labels_when_other_rows_are_set_aside(route, monkeypatch):
    events = pd.DataFrame(
        {
            "user_id": ["u", "u", "u", "v", "u", "u"],
            "item_id": "a",
            "timestamp": [1_700_000_000 + 60 * n for n in (0, 1, 2, 3, 4, 4)],
            "event": ["view", "share", "click", "view", "view", "view"],
        },
        index=[60, 50, 40, 30, 20, 10],
    )
    if route == "spilled":
        monkeypatch.setattr("wearout.execution.budget.Budget.fits", lambda *_: False)
    source = wearout.read_log(events) if route == "log" else events
    features = wearout.fatigue_features(source)[wearout.FEATURES]
    assert features["views_before"].to_dict() == {60: 0, 30: 0, 20: 1}
    ranked = wearout.train(events, "popular").rank(source, history=events)
    assert ranked["user_id"].head(3).to_dict() == {60: "u", 30: "v", 20: "u"}


@pytest.mark.parametrize("spilled", [False, True])
def test_a_models_scores_follow_from_the_inputs_that_are_written_for_it(spilled, monkeypatch):
    app = wearout.simulate(scenario="app", rows=8000, anonymous_share=0)
    model = wearout.train(app.log, "far-plus", trees=5, patience=0, leaf_rows=20)
    rows = app.frame.filter("viewed").sample(fraction=1, shuffle=True, seed=0)
    expected = model.rank(rows, rows, items=app.items)["score"]
    if spilled:
        monkeypatch.setattr("wearout.execution.budget.Budget.fits", lambda *_: False)
    table, ranker = wearout.fatigue_features(rows, model, items=app.items), model.ranker
    inputs = {
        name: table[f"{name}_encoded" if f"{name}_encoded" in table.columns else name].to_numpy()
        for name in ranker.encoder.features
    }
    assert ranker._predict(ranker._matrix(inputs)) == pytest.approx(expected.to_numpy(), abs=1e-9)
    assert table["base_score"].equals(rows["base_score"])


def test_the_discount_table_gives_the_models_multipliers(tmp_path):
    log = wearout.simulate(rows=30_000, item_strength=0.5, click_rate=0.2).log
    wearout.train(log, "discount").save(tmp_path / "model")
    table = pl.read_csv(tmp_path / "model/discount.csv").fill_null(10**9).rename({"multiplier": "listed"})
    rows = wearout.fatigue_features(log, tmp_path / "model").head(2000)
    views, minutes = pl.col("views_before"), pl.col("time_since_last_view").fill_null(0)
    found = rows.join(table, how="cross").filter(
        views.is_between("views_from", "views_to", "left"),
        minutes.is_between("minutes_from", "minutes_to", "left"),
    )
    assert len(found) == len(rows) and found["listed"].min() < 0.7
    assert found["listed"].to_list() == pytest.approx(found["multiplier"].to_list(), abs=1e-4)


def test_a_model_without_features_is_refused():
    log = wearout.simulate(rows=1000).log
    with pytest.raises(wearout.InputError, match="no features to write"):
        wearout.fatigue_features(log, wearout.train(log, "ctr"))
