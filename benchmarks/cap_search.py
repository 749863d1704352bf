"""Caps over a simulated feed's own order, compiled, so that hundreds can be tried.

Under such a cap no user depends on another. `check` holds this shortcut to the rows that a `Reranker` gives.
"""

import numpy as np
from numba import int64
from polars.testing import assert_frame_equal

from wearout.policies.policy import Policy
from wearout.runtime.compiled import kernel, reads, writes
from wearout.simulation.loop import Arm, play
from wearout.simulation.model import records
from wearout.simulation.model.production import retrieve, sort_best_first
from wearout.simulation.model.records import MINUTE, NONE, SECOND
from wearout.simulation.model.response import respond
from wearout.simulation.table import START, LogTables

HOUR, DAY = 60, 1440
WINDOWS = (2 * HOUR, 6 * HOUR, DAY, 2 * DAY, 4 * DAY, 7 * DAY, 28 * DAY)
COOLDOWNS = (10, 30, 2 * HOUR, 12 * HOUR)
GRID = [
    Policy(),
    *(Policy(cap, window) for cap in (1, 2, 3, 4, 6, 8) for window in WINDOWS),
    *(Policy(cooldown_minutes=cooldown) for cooldown in COOLDOWNS),
    *(Policy(cap, days * DAY, cooldown) for cap in (2, 3, 5) for days in (2, 7) for cooldown in COOLDOWNS),
]


class CappedFeed:
    def __init__(self, sequel):
        self._sequel, earlier = sequel, sequel.earlier
        offsets = np.searchsorted(earlier["user_id"].to_numpy(), np.arange(len(sequel.states) + 1))
        self._past = (
            offsets,
            earlier["timestamp"].dt.epoch().to_numpy() - START,
            earlier["item_id"].to_numpy(),
        )

    def expected_clicks(self, policy):
        return self._rows(policy)["probability"].sum(dtype=np.float64)

    def frame(self, policy):
        return LogTables(self._sequel.scenario).frame(self._rows(policy))

    def search(self, more=()):
        """The expected clicks under each policy of the grid and `more`, the best first."""
        clicks = {policy: self.expected_clicks(policy) for policy in dict.fromkeys((*GRID, *more))}
        return dict(sorted(clicks.items(), key=lambda pair: -pair[1]))

    def check(self, policy):
        assert_frame_equal(self.frame(policy), play(self._sequel, Arm("upstream", policy)))

    def _rows(self, policy):
        sequel, world = self._sequel, self._sequel.scenario
        room = int(3 * len(sequel.earlier) * sequel.days / world.settings.days) + 10_000
        rows = np.zeros(room, records.ROW)
        written = _live_capped(
            world.parameters, world.items, world.stock, world.strata, world.users,
            sequel.states.copy(), sequel.memories.copy(), world.blank_candidates(), *self._past,
            policy.cap or 2**62, round(policy.cap_minutes * MINUTE) if policy.cap else -1,
            round((policy.cooldown_minutes or 0) * MINUTE), rows,
        )  # fmt: skip
        assert written >= 0
        return rows[:written]


@kernel(
    *(reads(records.PARAMETERS), reads(records.ITEM), reads(records.STOCK, 2), reads(np.int64)),
    *(reads(records.USER), writes(records.USER_STATE), writes(records.EXPOSURE, 2)),
    *(writes(records.CANDIDATE), reads(np.int64), reads(np.int64), reads(np.int32)),
    *(int64, int64, int64, writes(records.ROW)),
)
def _live_capped(
    rules, items, stock, strata, users, clocks, memories, offers,
    offsets, past_time, past_item, cap, window, cooldown, out,
):  # fmt: skip
    rule, written, reach = rules[0], 0, max(window, cooldown - 1)
    room = len(past_time) + len(out)
    times, previous, latest = (
        np.empty(room, np.int64),
        np.empty(room, np.int64),
        np.empty(len(items), np.int64),
    )
    for index in range(len(users)):
        user, clock, views = users[index], clocks[index], 0
        latest[:] = -1
        for row in range(offsets[index], offsets[index + 1]):
            times[views], previous[views], latest[past_item[row]] = (
                past_time[row],
                latest[past_item[row]],
                views,
            )
            views += 1
        while clock.time != NONE:
            now = clock.time
            offered = retrieve(rule, items, stock, strata, user, clock, memories[index], offers)
            for offer in offers[:offered]:
                view, in_reach, in_window = latest[offer.item], 0, 0
                while view >= 0 and now - times[view] <= reach:
                    in_reach, in_window = in_reach + 1, in_window + (now - times[view] <= window)
                    view = previous[view]
                rest = now - times[latest[offer.item]]
                if in_reach and (in_window >= cap or rest < cooldown):
                    # Last of all, by fewest views, then longest rest. A minute outweighs any score.
                    offer.score += rest / SECOND - 1e7 * in_reach
            count = min(offered, rule.slate_length[clock.surface])
            if written + count > len(out):
                return -1
            sort_best_first(offers, offered, count)
            respond(rule, items, user, clock, memories[index], offers, count, out[written:])
            for offer in offers[:count]:
                times[views], previous[views], latest[offer.item] = now, latest[offer.item], views
                views += 1
            written += count
    return written
