import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from wearout.data.log import NEVER
from wearout.errors import InputError
from wearout.simulation.feed import simulate
from wearout.simulation.settings import FeedSettings
from wearout.simulation.world import World


def upstream(world, visit):
    return visit.item_id[: world.settings.list_length]


def ideal(world, visit):
    return visit.item_id[np.argsort(-world.true_chances())][: world.settings.list_length]


def play(choose, **settings):
    world, visits = World(FeedSettings(**settings)), []
    while visit := world.next_visit():
        visits.append((visit, world.show(choose(world, visit))))
    return world.frame(), visits


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ranker": "personalised", "item_fatigue": "rising", "arms": True},
        {"ranker": "random", "list_length": 1, "rows": 1000},
        {"withdraw_clicked": True, "catalogue": 12, "new_items_per_day": 0, "click_rate": 0.3},
    ],
)
def test_stepping_with_the_upstream_ranker_gives_the_open_loop_log(settings):
    settings = {"rows": 8000} | settings
    frame, visits = play(upstream, **settings)
    assert_frame_equal(frame, simulate(**settings).frame, check_exact=True)
    assert (np.diff([visit.timestamp for visit, _ in visits]) >= 0).all()


def test_visits_and_reactions_say_what_the_log_says():
    frame, visits = play(upstream, rows=2000, ranker="personalised", arms=True)
    frame = frame.with_columns(pl.col(pl.Datetime).dt.epoch("us").fill_null(NEVER))
    for visit, reaction in visits:
        logged = frame.filter(impression_id=visit.impression_id).to_dict(as_series=False)
        for name in ("user_id", "timestamp", "gender", "age", "arm"):
            assert set(logged[name]) == {getattr(visit, name)}
        for name in ("item_id", "category", "author", "published", "base_score"):
            assert logged[name] == getattr(visit, name)[:10].tolist()
        for name in ("clicked", "click_time", "dwell"):
            assert logged[name] == getattr(reaction, name).tolist()
        assert (np.diff(visit.upstream_score) <= 0).all()


def test_two_rankers_meet_the_same_luck():
    forward, _ = play(upstream, rows=20_000)
    backward, _ = play(lambda world, visit: upstream(world, visit)[::-1], rows=20_000)
    both = forward.join(backward, on=["user_id", "timestamp", "item_id"])
    likelier = both.filter(pl.col("true_probability") > pl.col("true_probability_right"))
    assert likelier["clicked_right"].sum() > 100
    assert (likelier["clicked"] >= likelier["clicked_right"]).all()


def test_better_lists_earn_more_clicks_and_longer_sessions():
    settings = {"rows": 30_000, "item_strength": 0.5, "catalogue": 40}
    best, best_visits = play(ideal, **settings)
    same, same_visits = play(lambda world, visit: np.sort(visit.item_id)[:10], **settings)
    assert best["clicked"].sum() > 2 * same["clicked"].sum()
    stays = [np.mean([reaction.stays for _, reaction in visits]) for visits in (best_visits, same_visits)]
    assert stays[0] > stays[1] + 0.03


def test_asking_for_the_true_chances_changes_nothing():
    told = []

    def peek(world, visit):
        told.extend(world.true_chances()[:10])
        return upstream(world, visit)

    frame, _ = play(peek, rows=3000)
    assert_frame_equal(frame, simulate(rows=3000).frame)
    np.testing.assert_array_equal(told, frame.sort("timestamp", "user_id", "position")["true_position_free"])


def test_an_empty_list_ends_the_session():
    frame, visits = play(lambda world, visit: [], rows=3000)
    assert frame.is_empty() and visits and not any(reaction.stays for _, reaction in visits)


def test_only_the_waiting_users_candidates_can_be_shown():
    world = World(FeedSettings(rows=1000))
    with pytest.raises(InputError, match="next_visit"):
        world.show([0])
    first = world.next_visit().item_id[0]
    for items in ([first, first], [10**6]):
        with pytest.raises(InputError, match="not on offer"):
            world.show(items)
    assert len(world.show([first]).clicked) == len(world.frame()) == 1
