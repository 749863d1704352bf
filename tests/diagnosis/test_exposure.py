from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import wearout
from wearout.data.log import HOUR, MINUTE
from wearout.diagnosis.bins import VIEWS
from wearout.diagnosis.exposure import STATE_VIEWS, FatigueKey, Histories, Timeline, states_of


@pytest.fixture(scope="module")
def log():
    random, size = np.random.default_rng(0), 600
    item = random.integers(0, 12, size)
    columns = {
        "user_id": random.integers(0, 3, size),
        "item_id": item,
        "timestamp": 1_700_000_000 + 600 * random.integers(0, 40, size) ** 2,
        "impression_id": random.integers(0, 2, size),
        "tags": [["a", "b", "c"][: each % 4] for each in item],
        "clicked": random.random(size) < 0.2,
    }
    return wearout.read_log(pl.DataFrame(columns), groups=["tags"])


def timeline_of(log):
    sizes = np.diff(log.slate_offsets())
    slate = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    return Timeline(log.user_offsets, log.time, slate, log.item.codes, coarse_clock=False)


@pytest.mark.parametrize("counts", ["impressions", "other items", "slates"])
def test_states_equal_a_plain_count_for_every_value_of_a_row(log, counts):
    key, timeline = FatigueKey("tags", counts, 100 * HOUR, VIEWS), timeline_of(log)
    histories = Histories.of(log.user_offsets, log.groups["tags"])
    assert np.array_equal(np.bincount(histories.rows, minlength=len(log)), log.item.decode() % 4)
    expected = []
    for rows in np.split(histories.rows, histories.offsets[1:-1]):
        assert len(set(log.user.codes[rows])) == 1
        for row in rows:
            earlier = [other for other in rows if 0 < log.time[row] - log.time[other] <= key.window]
            if counts == "other items":
                earlier = [other for other in earlier if timeline.item[other] != timeline.item[row]]
            if counts == "slates":
                earlier = list({timeline.slate[other]: other for other in earlier}.values())
            ages = (log.time[row] - log.time[earlier]) / MINUTE
            gap = ages.min(initial=np.inf)
            expected.append((len(ages), gap, np.sum(ages <= (120 if gap < 120 else 4320))))
    assert np.array_equal(histories.states(key, timeline), states_of(key, *np.array(expected, np.float32).T))


def test_on_a_coarse_clock_half_of_the_tied_slates_count_as_earlier():
    columns = {"user_id": 1, "item_id": 1, "impression_id": range(5), "clicked": False}
    log = wearout.read_log(
        pl.DataFrame({**columns, "timestamp": ["2024-03-01"] + ["2024-03-02"] * 3 + ["2024-03-03"]})
    )
    key, histories = (
        FatigueKey("item", "impressions", 100 * HOUR, VIEWS),
        Histories.of(log.user_offsets, log.item),
    )
    fine, coarse = (replace(timeline_of(log), coarse_clock=each) for each in (False, True))
    assert STATE_VIEWS[histories.states(key, fine)].tolist() == [0, 1, 1, 1, 4]
    assert STATE_VIEWS[histories.states(key, coarse)].tolist() == [0, 2, 2, 2, 4]


def test_a_group_cannot_take_the_name_of_a_key_that_every_log_has():
    columns = {
        "user_id": 1,
        "item_id": [1, 2],
        "timestamp": 1_700_000_000,
        "clicked": [0, 1],
        "user": "author",
    }
    with pytest.raises(wearout.InputError, match="--group my_user"):
        wearout.diagnose(pl.DataFrame(columns), groups=["user"])
    renamed = wearout.diagnose(pl.DataFrame(columns), groups=["my_user"], columns={"my_user": "user"})
    assert list(renamed.group_fatigue) == ["my_user"]
