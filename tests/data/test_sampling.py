from collections import Counter

import numpy as np
import polars as pl
import pytest

from wearout.data.sampling import item_rows, k_core, sample_negatives
from wearout.errors import InputError
from wearout.io.read import read_log


def clicks(**users):
    rows = [(user, item) for user, items in users.items() for item in items]
    frame = pl.DataFrame(rows, ["user_id", "item_id"], orient="row")
    return read_log(frame.with_columns(timestamp=1_700_000_000 + pl.int_range(pl.len())))


def shares(log, user, item, sampler):
    row = np.flatnonzero((log.user.decode() == user) & (log.item.decode() == item))[0]
    drawn = sample_negatives(log, np.arange(len(log)), 20_000, sampler, 0)[row]
    return {
        name: count / len(drawn) for name, count in Counter(log.item.vocabulary.names.gather(drawn)).items()
    }


def test_the_core_is_peeled_until_nothing_more_falls():
    core = k_core(clicks(u="ab", v="abc", w="cd", x="e"), 2)
    assert sorted(core.user.decode() + core.item.decode()) == ["ua", "ub", "va", "vb"]


def test_an_empty_core_is_refused():
    with pytest.raises(InputError, match="smaller core"):
        k_core(clicks(u="ab"), 2)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("popularity", {"b": 0.2, "c": 0.1, "d": 0.3, "e": 0.4}),
        ("uniform", dict.fromkeys("bcde", 0.25)),
        ("unseen-popularity", {"c": 0.25, "d": 0.75}),
        ("unseen-uniform", {"c": 0.5, "d": 0.5}),
    ],
)
def test_negatives_follow_the_sampler_and_are_never_the_positive(sampler, expected):
    log = clicks(u="abe", v="aabcdddeee")
    assert shares(log, "u", "a", sampler) == pytest.approx(expected, abs=0.015)


def test_sampling_ends_for_a_user_who_clicked_every_item():
    assert set(shares(clicks(u="abc"), "u", "a", "unseen-uniform")) == {"b", "c"}


def test_items_that_were_filtered_out_are_never_drawn():
    assert set(shares(k_core(clicks(u="abz", v="ab"), 2), "u", "a", "uniform")) == {"b"}


def test_one_item_and_an_unknown_sampler_are_refused():
    with pytest.raises(InputError, match="only one item"):
        sample_negatives(clicks(u="aa"), np.arange(2), 1, "uniform", 0)
    with pytest.raises(InputError, match="no sampler 'hard'"):
        sample_negatives(clicks(u="ab"), np.arange(2), 1, "hard", 0)


def test_an_item_is_described_by_its_newest_row():
    log = clicks(u="ab", v="ba", w="b")
    rows = item_rows(log)
    assert dict(zip(log.item[rows].decode(), log.user[rows].decode(), strict=True)) == {"a": "v", "b": "w"}
