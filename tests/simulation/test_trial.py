import polars as pl
import pytest
from polars.testing import assert_frame_equal

import wearout
from wearout.api.trial import trial
from wearout.errors import InputError

FEED = {"rows": 12_000, "days": 5, "seed": 4, "sessions": 3, "item_strength": 0.4}


@pytest.fixture(scope="module")
def ctr():
    return wearout.train(wearout.simulate(**FEED).log, "ctr")


@pytest.fixture(scope="module")
def result(ctr):
    return trial({"ctr": ctr, "<b>best</b>": "oracle", "again": ctr}, 1, **FEED)


def test_arms_share_their_luck_and_nothing_else(result):
    first, again = (
        result.frame.filter(arm=name).drop("arm", "user_id", "impression_id") for name in ("ctr", "again")
    )
    assert_frame_equal(first, again)
    change = result.arms["again"].changes["clicks"]
    assert (change.value, change.low, change.high) == pytest.approx((0, 0, 0), abs=1e-9)


def test_abtest_finds_each_user_in_one_arm_and_the_same_means(result):
    test = result.abtest
    assert test.control == "ctr" and test.sizes_as_planned and not test.users_in_several_arms
    assert result.frame["impression_id"].n_unique() == result.frame.n_unique(["user_id", "timestamp"])
    for name, arm in result.arms.items():
        assert test.arms[name].users == result.frame["feed_user_id"].n_unique()
        for ours, theirs in (("clicks", "plays"), *((m, m) for m in ("lists", "click_rate", "repeat_rate"))):
            assert test.arms[name].metrics[theirs].value == pytest.approx(arm.metrics[ours])


def test_pairing_narrows_the_interval(result):
    paired = result.arms["<b>best</b>"].changes["clicks"]
    unpaired = result.abtest.arms["<b>best</b>"].changes["plays"].relative
    assert paired.low > 0 and paired.high - paired.low < unpaired.high - unpaired.low


def test_everything_says_that_it_is_simulated_and_names_stay_text(result):
    assert result.summary.startswith("In this simulation, '<b>best</b>' gets more clicks than 'ctr'.")
    assert "<mark>Simulated data</mark>" in result.html() and "<b>best</b>" not in result.html()
    assert result.frame.select(pl.col("simulated").all()).item()


def test_a_lone_arm_is_compared_with_the_feeds_own_order():
    assert list(trial({"best": "oracle"}, 1, rows=2000).arms) == ["upstream", "best"]


@pytest.mark.parametrize(
    ("arms", "settings", "words"),
    [
        ({}, {}, "2 to 20 arms"),
        ({"upstream": "oracle"}, {}, "another name"),
        (["upstream", "oracle"], {}, "Give each arm a name"),
        ({"a": 3}, {}, "A model is a folder"),
        ({"a": "oracle"}, {"rows": 1, "days": 366, "trial_days": 0.1}, "No user came"),
    ],
)
def test_bad_trials_are_refused(arms, settings, words):
    with pytest.raises(InputError, match=words):
        trial(arms, **settings)
