from functools import cache

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from wearout.errors import InputError
from wearout.simulation.feed import simulate
from wearout.simulation.settings import FeedSettings
from wearout.simulation.world import World

KEYS = ("item", "similar", "author", "tags", "volume")


@cache
def app(**settings):
    return simulate(**{"scenario": "app", "rows": 120_000} | settings)


def expected_fatigue(rows, key, strength, others_only):
    """The documented formula, by a self-join, for users who all tire at the same speed."""
    hours = (pl.col("timestamp") - pl.col("timestamp_right")).dt.total_microseconds() / 3.6e9
    counted = (hours > 0) & ((pl.col("item_id") != pl.col("item_id_right")) | (not others_only))
    loads = (
        rows.with_row_index()
        .join(
            rows.select("true_user_id", "timestamp", *{key, "item_id"}),
            on=["true_user_id", key],
            coalesce=False,
        )
        .group_by("index")
        .agg(load=(0.5 ** (hours / 72)).filter(counted).sum())
        .sort("index")
    )
    return 0.15 + 0.85 * np.exp(-strength * loads["load"].to_numpy())


def test_each_key_tires_as_documented_and_only_by_rows_that_were_viewed():
    feed = app(rows=20_000, tiring_spread=0, country_spread=0, tiring_authors=40)
    rows = feed.frame.filter("viewed")
    stories, planted = rows.filter(kind="story"), rows.filter(pl.col("author").is_in(feed.tiring_authors))
    for part, truth, expected in (
        (stories, "item", expected_fatigue(stories, "item_id", 0.2, False)),
        (rows, "similar", expected_fatigue(rows, "true_story", 0.12, True)),
        (planted, "author", expected_fatigue(planted, "author", 0.3, True)),
    ):
        assert expected.min() < 0.8
        np.testing.assert_allclose(part[f"true_{truth}_fatigue"], expected, rtol=1e-4)
    assert (rows.filter(~pl.col("author").is_in(feed.tiring_authors))["true_author_fatigue"] == 1).all()


def test_without_fatigue_every_true_rate_is_one():
    assert [app(fatigue=False, tag_strength=0.1).true_pooled(key) for key in KEYS] == [1] * 5


def test_true_rates_differ_by_segment():
    feed = app(fatigue_growth=0.5, tag_strength=0.01)
    assert all(feed.true_pooled(key) < 0.995 for key in KEYS)
    assert feed.true_pooled("volume", pl.col("surface") == "home") == 1
    assert feed.true_pooled("item", pl.col("kind") == "music") > 1
    assert feed.true_pooled("item", pl.col("country") == "JP") < feed.true_pooled(
        "item", pl.col("country") == "BR"
    )
    day = pl.col("timestamp").dt.day()
    assert feed.true_pooled("item", day.is_between(25, 31)) < feed.true_pooled("item", day.is_between(11, 17))


def test_rows_that_were_never_scrolled_to_are_the_end_of_home_and_have_no_outcome():
    frame = app().frame
    unseen = frame.filter(~pl.col("viewed"))
    assert set(unseen["surface"]) == {"home"} and 0.15 < len(unseen) / len(frame) < 0.35
    assert (
        unseen.select(pl.sum_horizontal("clicked", "true_probability", "hide", "revenue").sum()).item() == 0
    )
    assert not frame.select((pl.col("viewed") > pl.col("viewed").shift()).over("impression_id").any()).item()


def test_a_related_carousel_follows_a_click_on_home_and_a_push_holds_one_item():
    slates = (
        app()
        .frame.group_by("true_user_id", "impression_id", maintain_order=True)
        .agg(pl.first("surface"), pl.len(), pl.max("clicked"))
        .with_columns(pl.col("surface", "clicked").shift().over("true_user_id").name.prefix("last_"))
    )
    assert slates.filter(surface="related").select("last_surface", "last_clicked").unique().rows() == [
        ("home", 1)
    ]
    assert set(slates.filter(surface="push")["len"]) == {1}


def test_no_push_follows_an_unsubscribe():
    pushes = app().frame.filter(surface="push")
    assert pushes["unsubscribe"].sum() > 10
    assert pushes.select(pl.col("unsubscribe").shift().over("true_user_id").sum()).item() == 0


def test_annoyed_users_come_back_less():
    def home_slates(**settings):
        return (
            app(**settings)
            .frame.filter(pl.col("true_user_id") < 200, surface="home")["impression_id"]
            .n_unique()
        )

    assert home_slates() < 0.95 * home_slates(annoyance=0)


def test_production_keeps_its_cap():
    rows = app(production_cap=2).frame.filter("viewed", surface="home")
    third_in_a_day = pl.col("timestamp").diff(2).over("true_user_id", "item_id") < pl.duration(hours=23)
    assert rows.select(third_in_a_day.sum()).item() < 0.002 * len(rows)
    assert app(production_cap=0).frame.filter("viewed").select(third_in_a_day.sum()).item() > 0.02 * len(rows)


def test_identities_join_anonymous_ids_to_their_users():
    feed = app()
    assert (feed.frame["user_id"] != feed.frame["true_user_id"]).mean() > 0.02
    assert feed.frame["user_id"].replace(*feed.identities).equals(feed.frame["true_user_id"])


def test_reposts_are_each_others_nearest_embeddings():
    feed = app()
    items = feed.items.join(feed.frame.select("item_id", "true_story").unique(), on="item_id")
    vectors, story = items["embedding"].to_numpy(), items["true_story"].to_numpy()
    cosines, same = vectors @ vectors.T, story[:, None] == story
    assert same.sum() > 1.3 * len(items) and cosines[same].min() > np.quantile(cosines[~same], 0.9999)


def test_the_world_gives_the_same_log_one_visit_at_a_time():
    world = World(FeedSettings(scenario="app", rows=10_000))
    while visit := world.next_visit():
        world.show(visit.item_id[: visit.slots])
    assert_frame_equal(world.frame(), app(rows=10_000).frame)


def test_an_app_setting_needs_the_app_scenario():
    with pytest.raises(InputError, match="scenario=app"):
        simulate(pushes_per_day=3)


def test_the_command_writes_the_side_tables_beside_the_log(command, tmp_path):
    assert (
        command("simulate", "--out", tmp_path / "app.csv", "--rows", 10_000, "--set", "scenario=app")[0] == 0
    )
    assert_frame_equal(pl.read_parquet(tmp_path / "app.items.parquet"), app(rows=10_000).items)
    assert_frame_equal(pl.read_parquet(tmp_path / "app.identities.parquet"), app(rows=10_000).identities)
