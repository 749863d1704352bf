import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wearout.data.log import NEVER
from wearout.features import windows
from wearout.features.batch import Batch, Candidates, Past
from wearout.features.windows import HistoryRanges, cut_windows


def cut(events, times, length, retention=None, **options):
    """Windows over (time, click time, shown) events, one for each distinct time."""
    time, click_time, shown = np.array(events, np.int64).reshape(-1, 3).T
    past = Past(time, click_time, shown > 0, time)
    moments = HistoryRanges.of(Batch.for_user(past, Candidates(*[np.array(times)] * 2), None), retention)
    return moments, cut_windows(
        time, click_time, past.shown, moments.start, moments.stop, moments.time, length, **options
    )


def test_room_for_two_keeps_the_newest_two_and_padding_comes_first():
    _, found = cut([(1, 1, 1), (2, 2, 1), (3, 3, 1)], [1, 2, 9], 2)
    assert found.event.tolist() == [[-1, -1], [-1, 0], [1, 2]]


def test_a_click_is_unknown_until_it_has_happened():
    _, found = cut([(10, 50, 1)], [30, 50, 2_000_010], 1)
    assert found.clicked.ravel().tolist() == [0, 0, 1]
    assert found.age[2, 0] == 2


def test_candidates_that_share_a_time_share_a_moment():
    moments, _ = cut([], [5, 5, 5, 7], 3)
    assert moments.offsets.tolist() == [0, 3, 4]


def test_trimming_keeps_the_longest_window_and_at_least_one_slot():
    assert cut([(1, 1, 1), (2, 2, 1)], [2, 3], 9, trim=True)[1].event.tolist() == [[-1, 0], [0, 1]]
    assert cut([], [2], 9, trim=True)[1].event.tolist() == [[-1]]


def test_simultaneous_events_leave_together_at_the_event_limit(monkeypatch):
    monkeypatch.setattr(windows, "MAX_EVENTS", 3)
    _, found = cut([(time, NEVER, 1) for time in (1, 2, 2, 3, 4)], [9], 5)
    assert found.event.tolist() == [[-1, -1, -1, 3, 4]]


@given(
    st.lists(st.tuples(st.integers(0, 20), st.none() | st.integers(0, 5), st.booleans()), max_size=15),
    st.integers(0, 25), st.integers(1, 6), st.none() | st.integers(1, 10), st.booleans(),
)  # fmt: skip
def test_a_window_is_the_newest_events_that_were_known(drawn, now, length, retention, clicks_only):
    events = sorted(
        (time, NEVER if wait is None else time + wait, shown or wait is None) for time, wait, shown in drawn
    )
    known = [
        place
        for place, (time, click_time, shown) in enumerate(events)
        if now - (retention or 99) <= time < now and (click_time < now or (shown and not clicks_only))
    ][-length:]
    _, found = cut(events, [now], length, retention, clicks_only=clicks_only)
    padding = length - len(known)
    assert found.event[0].tolist() == [-1] * padding + known
    assert found.clicked[0].tolist() == [0] * padding + [events[place][1] < now for place in known]
