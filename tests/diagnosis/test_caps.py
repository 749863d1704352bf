import pytest

import wearout
from tests.diagnosis.feeds import planted, tiring
from wearout.data.log import HOUR
from wearout.diagnosis.pipeline import examine


def test_each_cap_frees_the_rows_that_a_plain_replay_blocks():
    frame = planted(tiring, users=150).sort("timestamp")
    options = examine(wearout.read_log(frame), raw_curves=False).caps.options
    assert len(options) > 15
    for option in options:
        cap, kept, blocked = option.cap, {}, []
        for user, item, time, clicked in frame.select("user_id", "item_id", "timestamp", "clicked").rows():
            ages = [(time - earlier) / 60 for earlier in kept.setdefault((user, item), [])]
            full = cap.showings and sum(age <= cap.window_minutes for age in ages) >= cap.showings
            if full or any(age < cap.cooldown_minutes for age in ages):
                blocked.append(clicked)
            else:
                kept[user, item].append(time)
        assert option.impressions_freed == pytest.approx(len(blocked) / len(frame))
        assert option.clicks_at_risk == pytest.approx(sum(blocked) / frame["clicked"].sum())


def test_the_cap_falls_where_interest_does():
    log = wearout.read_log(planted(lambda views, item: 1 - 0.9 * (views >= 2)))
    cap = examine(log, raw_curves=False).caps.suggested.cap
    assert (cap.showings, cap.cooldown_minutes) == (2, 0)


def test_no_cap_looks_further_back_than_the_retention():
    options = examine(wearout.read_log(planted(tiring, users=150)), 3 * HOUR, raw_curves=False).caps.options
    assert max(option.cap.window_minutes or 0 for option in options) == 180
