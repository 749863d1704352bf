import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from wearout.data.log import NEVER
from wearout.data.merge import Events, merge_events
from wearout.data.ordering import sort_order, sortable

KEYS = st.sampled_from([-(2**63) + 5, -7, 3, 2**63 - 1])
EVENT = st.tuples(
    st.integers(0, 1),  # user
    st.sampled_from([0, 1, 2, 2_000_001, 4_000_001, 6_000_002]),  # time
    st.sampled_from([0, -5, 2**62]),  # impression
    st.sampled_from([1.0, 2.0, np.inf]),  # position, with inf for missing
    st.sampled_from([-9, 2**62]),  # item
    st.sampled_from(["ignored", "clicked", "click"]),
)


def merged(events):
    user, time, impression, position, item, kind = map(np.array, zip(*events, strict=True))
    click_time = np.where(kind == "ignored", NEVER, time + 3 * (kind == "clicked"))
    position = np.where(np.isinf(position), np.nan, position)
    result = merge_events(Events(time, item, click_time, kind != "click", impression, position, user))
    return [
        ((*events[row][:5], events[row][5] != "click"), when)
        for row, when in zip(result.rows, result.click_time, strict=True)
    ]


def slowly_merged(events):
    def order(row):
        return (*row[:2], row[2] != 0, *row[2:])

    rows = {}
    for *identity, kind in events:
        when = {"ignored": NEVER, "clicked": identity[1] + 3, "click": identity[1]}[kind]
        key = (*identity, kind != "click")
        rows[key] = min(rows.get(key, NEVER), when)
    first = {}
    for row in sorted(rows, key=order):
        if row[2] and row[5]:
            original, previous = first.get(key := (row[0], *row[2:]), (row, row[1]))
            original = original if row[1] - previous <= 2_000_000 else row
            first[key] = original, row[1]
            rows[original] = min(rows[original], rows.pop(row))
    for click in [row for row in rows if not row[5]]:
        user, time, impression, _, item, _ = click
        showings = sorted((row for row in rows if row[5] and (row[0], row[4]) == (user, item)), key=order)
        named = [row for row in showings if impression and row[2] == impression]
        earlier = [
            row for row in named or showings if row[1] <= time and (named or not impression or not row[2])
        ]
        owner = max(
            earlier, key=lambda row: row[1], default=min(named[::-1], key=lambda row: row[1], default=None)
        )
        if owner:
            rows[owner] = max(min(rows[owner], rows.pop(click)), owner[1])
    return [(row, rows[row]) for row in sorted(rows, key=order)]


@settings(max_examples=300)
@given(st.lists(EVENT, min_size=1, max_size=25))
def test_merging_equals_a_slow_reference_in_any_order(events):
    assert merged(events) == merged(events[::-1]) == slowly_merged(events)


def test_a_double_fired_copy_gives_its_values_to_the_first():
    time, ones = np.array([400_000, 0, 400_000, 2_400_001]), np.ones(4, np.int64)
    result = merge_events(Events(time, ones, np.array([NEVER, NEVER, 500_000, NEVER]), ones > 0, ones))
    assert (result.rows.tolist(), result.click_time.tolist()) == ([1, 3], [500_000, NEVER])
    assert result.attribute(np.array([1.0, np.nan, 7, 2])).tolist() == [7, 2]


def test_many_users_merge_as_each_does_alone():
    random = np.random.default_rng(0)
    user, time, item = (random.integers(0, high, 150_000) for high in (5, 3_000, 20))
    shown = random.random(len(user)) < 0.8
    events = Events(time, item, np.where(shown, NEVER, time), shown, user=user)
    together = merge_events(events)
    alone = [merge_events(events.take(user == one)._replace(user=None)) for one in range(5)]
    assert np.array_equal(together.click_time, np.concatenate([part.click_time for part in alone]))
    assert len(together.rows) + len(together.copies) + len(together.clicks) == len(user)


def test_no_events_merge_to_none():
    empty = np.empty(0, np.int64)
    assert len(merge_events(Events(empty, empty, empty, empty.astype(bool), empty, empty * 1.0)).rows) == 0


@given(st.lists(st.tuples(KEYS, st.booleans(), st.integers(-(2**63), 2**63 - 1)), min_size=1))
def test_sort_order_equals_lexsort(rows):
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    assert np.array_equal(sort_order(*columns), np.lexsort(columns[::-1]))


def test_floats_sort_with_nan_last_and_one_zero():
    keys = sortable(np.array([-2.5, -1, -0.0, 0.0, 1, np.nan], np.float32))
    assert np.sign(np.diff(keys.astype(np.int64))).tolist() == [1, 1, 0, 1, 1]


def test_sort_order_is_stable_when_threads_share_the_rows():
    column = np.random.default_rng(0).integers(1000, size=1_200_001)
    assert np.array_equal(sort_order(column), np.argsort(column, kind="stable"))
