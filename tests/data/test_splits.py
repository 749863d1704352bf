import numpy as np
import polars as pl
import pytest

import wearout
from wearout.data.log import DAY
from wearout.data.splits import SPLITS, TEST, TRAIN, UNUSED, VALIDATION, split_log


@pytest.fixture(scope="module")
def log():
    return wearout.simulate(rows=20_000, seed=5).log


def one_user(clicked):
    times = 1_700_000_000 + np.arange(len(clicked))
    return wearout.read_log(
        pl.DataFrame({"user_id": "u", "item_id": "a", "timestamp": times, "clicked": clicked})
    )


@pytest.mark.parametrize("name", SPLITS)
def test_no_split_cuts_a_list_or_trains_on_a_users_own_future(log, name):
    split = split_log(log, name)
    changes = np.flatnonzero(np.diff(split.parts)) + 1
    assert np.isin(changes, log.slate_offsets()).all()
    assert np.isin(np.flatnonzero(np.diff(split.parts) < 0) + 1, log.user_offsets).all()
    assert (split.caveat is not None) == (name in ("leave-one-out", "per-user"))


@pytest.mark.parametrize(("fractions", "shares"), [(None, [0.7, 0.1, 0.2]), ((75, 0, 25), [0.75, 0, 0.25])])
def test_the_time_split_gives_its_shares_in_order_of_time(log, fractions, shares):
    parts = split_log(log, "time", fractions).parts
    assert np.bincount(parts) / len(log) == pytest.approx(shares, abs=0.002)
    assert log.time[parts == TRAIN].max() < log.time[parts == TEST].min()


def test_last_week_tests_on_the_last_seven_days(log):
    assert np.array_equal(split_log(log, "last-week").parts == TEST, log.time > log.time.max() - 7 * DAY)


def test_leave_one_out_tests_each_users_last_clicked_list():
    parts = split_log(one_user([1, 0, 1, 0, 1, 0]), "leave-one-out").parts
    assert parts.tolist() == [TRAIN, TRAIN, VALIDATION, VALIDATION, TEST, UNUSED]


def test_per_user_is_8_1_1():
    assert np.bincount(split_log(one_user([1] * 30), "per-user").parts).tolist() == [24, 3, 3]


@pytest.mark.parametrize(
    ("name", "fractions", "message"),
    [
        ("random", None, "no split named"),
        ("time", (1, 1), "Fractions"),
        ("last-week", (7, 1, 2), "takes no"),
        ("last-week", None, "too short"),
    ],
)
def test_an_impossible_split_is_refused(name, fractions, message):
    with pytest.raises(wearout.InputError, match=message):
        split_log(one_user([1, 0, 1]), name, fractions)
