"""The clock that expiry follows: the day that a store's traffic has reached.

Expiry cannot follow the wall clock, because old logs are loaded and replayed. It cannot follow the newest
event either, because one wrong timestamp would then erase everything. So the clock moves only when many
slates agree, and after a gap in the traffic, expiry waits until the new traffic has lasted for some days.
"""

import msgspec
import numpy as np

from wearout.data.log import DAY

QUORUM = 20
"""The clock moves to a day once this many slates are dated that day or later."""
_SHORTEST_PAUSE_DAYS, _LONGEST_PAUSE_DAYS = 2, 7


class EventClock(msgspec.Struct, frozen=True):
    """All fields are days since 1970, in UTC."""

    day: int | None = None
    """The day that the traffic has reached; None until there has been a quorum."""
    settled_day: int | None = None
    """The day from which the age of events is counted. It equals `day`, except during a pause."""
    paused_until: int = 0
    votes: tuple[int, ...] = ()
    """The days of the slates beyond `day` that have come so far. They are fewer than `QUORUM`."""

    @classmethod
    def starting_at(cls, day: int, retention: int | None) -> "EventClock":
        """The clock of a store whose events reach this day. Its first live traffic expires none of them."""
        return cls(day, day, day + _pause_days(retention))

    def ahead(self, slate_times: np.ndarray) -> np.ndarray:
        """The days of those slates that are dated later than the clock."""
        days = slate_times // DAY
        return days if self.day is None else days[days > self.day]

    def after(
        self, slate_times: np.ndarray, retention: int | None, *, one_user: bool = False
    ) -> "EventClock":
        """The clock after new slates with these times have been stored.

        If they are all `one_user`'s, they cannot outlast a pause that they begin, whatever days they span.
        """
        new_votes = self.ahead(slate_times)
        if not len(new_votes):
            return self
        votes = np.sort(np.concatenate((np.array(self.votes, np.int64), new_votes)))
        if len(votes) < QUORUM:
            return EventClock(self.day, self.settled_day, self.paused_until, tuple(votes.tolist()))

        reached, pause = int(votes[-QUORUM]), _pause_days(retention)
        if self.day is None:  # The first quorum expires nothing that was stored before it.
            return EventClock(reached, min((reached, *self.votes)), reached + pause)
        day, settled_day, paused_until = self.day, self.settled_day, self.paused_until
        for next_day in np.unique(votes[votes <= reached]).tolist():
            if next_day >= paused_until:
                if next_day == day + 1:
                    settled_day = next_day
                else:
                    settled_day, paused_until = day, (reached if one_user else next_day) + pause
            day = next_day
        # The next days' votes carry over, or a small app's steady traffic would look like a series of gaps.
        near = votes[(votes > reached) & (votes <= reached + QUORUM)]
        return EventClock(day, settled_day, paused_until, tuple(near.tolist()))


def _pause_days(retention: int | None) -> int:
    return min(max((retention or 0) // DAY, _SHORTEST_PAUSE_DAYS), _LONGEST_PAUSE_DAYS)
