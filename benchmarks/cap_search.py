"""Rules over a simulated feed's own order, in a compiled closed loop, so that hundreds can be tried.

Under such rules no user depends on another. `check` holds this shortcut to the rows that a `Reranker` gives.
It takes rules that count impressions, whose `count` names only surfaces.
"""

from functools import cache
from itertools import product

import numpy as np
import polars as pl
from polars.testing import assert_frame_equal

import wearout
from wearout import Policy, Rule
from wearout.policies.durations import microseconds
from wearout.runtime.compiled import kernel, reads, subroutine, writes
from wearout.simulation.loop import Arm, play
from wearout.simulation.model import records
from wearout.simulation.model.population import COUNTRIES
from wearout.simulation.model.production import retrieve, sort_best_first
from wearout.simulation.model.records import MAX_TAGS, NONE, SECOND, SURFACES
from wearout.simulation.model.response import respond
from wearout.simulation.table import KINDS, START, LogTables

HOUR, DAY = 60, 1440
WINDOWS = (2 * HOUR, 6 * HOUR, DAY, 2 * DAY, 4 * DAY, 7 * DAY, 28 * DAY)
COOLDOWNS = (10, 30, 2 * HOUR, 12 * HOUR)
GRID = [
    Policy(),
    *(Policy(cap, window) for cap in (1, 2, 3, 4, 6, 8) for window in WINDOWS),
    *(Policy(cooldown_minutes=cooldown) for cooldown in COOLDOWNS),
    *(Policy(cap, days * DAY, cooldown) for cap in (2, 3, 5) for days in (2, 7) for cooldown in COOLDOWNS),
]
_RULE = np.dtype([(name, np.int64) for name in ("max", "per", "drops")])


class CappedFeed:
    """The days after a feed's log, for every `stride`-th user."""

    def __init__(self, sequel, stride=1):
        self._sequel, self._tables, earlier = sequel, LogTables(sequel.scenario), sequel.earlier
        self._users = np.arange(0, len(sequel.states), stride)
        user, surface = "user_id", pl.lit(0)
        if sequel.scenario.settings.is_app:
            earlier, user, surface = earlier.filter("viewed"), "true_user_id", pl.col("surface").to_physical()
        past = earlier.select(pl.col("timestamp").dt.epoch() - START, "item_id", surface).cast(pl.Int64)
        self._past = (
            np.searchsorted(earlier[user].to_numpy(), np.arange(len(sequel.states) + 1)),
            past.to_numpy(),
        )
        room = int(3 * len(sequel.earlier) * sequel.days / sequel.scenario.settings.days) + 10_000
        self._out = np.zeros(room, records.ROW)
        self._values = cache(self._item_values)
        self.expected_clicks = cache(lambda policy: self.rows(policy)["probability"].sum(dtype=np.float64))

    def gain(self, policy):
        return self.expected_clicks(policy) / self.expected_clicks(Policy()) - 1

    def frame(self, policy):
        return self._tables.frame(self.rows(policy).copy())

    def search(self, more=()):
        """The expected clicks under each policy of the grid and `more`, the best first."""
        clicks = {policy: self.expected_clicks(policy) for policy in dict.fromkeys((*GRID, *more))}
        return dict(sorted(clicks.items(), key=lambda pair: -pair[1]))

    def best_app_policies(self):
        """A wide search on an `app` feed: every size of one rule, its scopes, and then further rules."""

        def best(policies, count):
            return sorted(dict.fromkeys(policies), key=self.expected_clicks, reverse=True)[:count]

        sizes = [(1, "2h"), *product((1, 2, 3, 5), ("1d", "3d", "7d", "28d"))]
        story, push = {"kind": ["story"]}, {"surface": ["push"]}
        found = best(
            (
                Policy(rules=[Rule(by=by, max=n, per=per, where=story)])
                for by in ("item", "similar")
                for n, per in sizes
            ),
            3,
        )
        scopes = [
            {},
            *({"surface": each} | story for each in (["home"], ["home", "push"], ["home", "related"])),
        ]
        narrowed = (
            Policy(rules=[Rule(**each.rules[0].as_table() | {"where": where})])
            for each in found
            for where in scopes
        )
        found = best([*found, *narrowed], 3)
        further = [
            *(Rule(by="similar", max=1, per=per, where=story) for per in ("2h", "1d")),
            *(Rule(by="similar", max=n, per="28d", where=story) for n in (3, 5)),
            *(
                Rule(by="similar", max=1, per="7d", where=story | {"surface": each})
                for each in ("push", "related")
            ),
            *(Rule(by="author", max=n, per=per) for n, per in ((2, "1d"), (5, "3d"), (8, "7d"))),
            *(Rule(by="user", max=n, per="1d", where=push, count=push, action="drop") for n in (1, 2, 4)),
        ]
        for _ in range(2):
            added = (Policy(rules=[*found[0].rules, rule]) for rule in further)
            found = best([*found, *added], 3)
        return found

    def check(self, policy):
        assert_frame_equal(self.frame(policy), play(self._sequel, Arm("upstream", policy)))

    def rows(self, policy):
        """The `ROW` records under a policy. The next call overwrites them."""
        sequel, world = self._sequel, self._sequel.scenario
        rules = list(policy.named_rules.values())

        def allowed(field, column, labels, codes):
            table = [np.isin(labels, getattr(rule, field).get(column, labels))[codes] for rule in rules]
            return np.array(table, bool).reshape(len(rules), len(codes))

        values = np.array([self._values(rule.by, policy.similar_threshold) for rule in rules], np.int64)
        surfaces = np.arange(len(SURFACES))
        written = _run(
            world.parameters, world.items, world.stock, world.strata, world.users, self._users,
            sequel.states.copy(), sequel.memories, world.blank_candidates(), *self._past,
            np.array([(rule.max, microseconds(rule.per), rule.action == "drop") for rule in rules], _RULE),
            values.reshape(len(rules), len(world.items), MAX_TAGS),
            allowed("where", "surface", SURFACES, surfaces), allowed("count", "surface", SURFACES, surfaces),
            allowed("where", "kind", KINDS, world.items["is_music"].astype(int)),
            allowed("where", "country", COUNTRIES, world.users["country"]), self._out,
        )  # fmt: skip
        assert written >= 0
        return self._out[:written]

    def _item_values(self, key, threshold):
        """[item, MAX_TAGS]: each item's values of a key, padded with `NONE`."""
        items = self._sequel.scenario.items
        values = np.full((len(items), MAX_TAGS), NONE)
        if key == "tags":
            return items["tags"]
        if key == "similar":
            table = self._tables.items()
            rows = table.select("item_id", user_id=0, timestamp=1_700_000_000 + pl.col("item_id"), clicked=0)
            log = wearout.read_log(rows, items=table, similar_threshold=threshold)
            values[:, 0] = log.groups["similar"].codes
        else:
            values[:, 0] = 0 if key == "user" else np.arange(len(items)) if key == "item" else items[key]
        return values


@subroutine
def _remember(values, counts_on, surface, item, time, times, previous, newest, used):
    """Add an impression to each rule's linked list for each of the item's values."""
    for rule in range(len(values)):
        for place in range(MAX_TAGS):
            value = values[rule, item, place]
            if value != NONE and counts_on[rule, surface]:
                times[used], previous[used], newest[rule, value] = time, newest[rule, value], used
                used += 1
    return used


@kernel(
    *(reads(records.PARAMETERS), reads(records.ITEM), reads(records.STOCK, 2), reads(np.int64)),
    *(reads(records.USER), reads(np.int64), writes(records.USER_STATE), reads(records.EXPOSURE, 2)),
    *(writes(records.CANDIDATE), reads(np.int64), reads(np.int64, 2), reads(_RULE), reads(np.int64, 3)),
    *[reads(np.bool_, 2)] * 4,
    writes(records.ROW),
)
def _run(
    parameters, items, stock, strata, users, chosen, states, memories, offers, past_offsets, past,
    rules, values, holds_on, counts_on, holds_item, holds_user, out,
):  # fmt: skip
    given, written = parameters[0], 0
    room = (len(past) + 100_000) * len(rules) * MAX_TAGS
    times, previous = np.empty(room, np.int64), np.empty(room, np.int64)
    newest = np.empty((len(rules), values.max() + 1 if len(rules) else 0), np.int64)
    in_slate = np.zeros_like(newest)
    for index in chosen:
        user, state, memory, used = users[index], states[index], memories[index].copy(), 0
        newest[:] = -1
        for row in range(past_offsets[index], past_offsets[index + 1] if state.time != NONE else 0):
            used = _remember(
                values, counts_on, past[row, 2], past[row, 1], past[row, 0], times, previous, newest, used
            )
        while state.time != NONE:
            now, surface = state.time, state.surface
            offered = retrieve(given, items, stock, strata, user, state, memory, offers)
            wanted, taken, dropped = min(offered, given.slate_length[surface]), 0, 0
            for _ in range(offered):
                # The best offer that is still undecided. A held one gets a score below all of those.
                sort_best_first(offers[taken:], offered - taken, 1)
                offer, most, rest, drops = offers[taken], 0, 10**15, False
                for number in range(len(rules)):
                    rule = rules[number]
                    if not (
                        holds_on[number, surface]
                        and holds_item[number, offer.item]
                        and holds_user[number, index]
                    ):
                        continue
                    for place in range(MAX_TAGS):
                        value = values[number, offer.item, place]
                        if value == NONE:
                            continue
                        at, count = newest[number, value], 0
                        while at >= 0 and now - times[at] < rule.per:
                            count, at = count + 1, previous[at]
                        if count + in_slate[number, value] >= rule.max:
                            most, drops = max(most, count + in_slate[number, value]), drops or rule.drops == 1
                            rest = min(rest, now - times[newest[number, value]]) if count else rest
                if most:
                    # By the lowest count, then the longest rest. A second outweighs a difference in score.
                    offer.score = offer.score / 100 + rest / SECOND - 2e9 * most - 1e15 * drops
                    dropped += drops
                    continue
                for number in range(len(rules)):
                    for place in range(MAX_TAGS):
                        if values[number, offer.item, place] != NONE:
                            in_slate[number, values[number, offer.item, place]] += counts_on[number, surface]
                taken += 1
                if taken == wanted:
                    break
            count = min(wanted, offered - dropped)
            sort_best_first(offers[taken:], offered - taken, count - taken)
            if written + count > len(out):
                return -1
            respond(given, items, user, state, memory, offers, count, out[written:])
            for slot in range(count):
                item = offers[slot].item
                for number in range(len(rules)):
                    for place in range(MAX_TAGS):
                        in_slate[number, max(values[number, item, place], 0)] = 0
                if out[written + slot].viewed:
                    used = _remember(values, counts_on, surface, item, now, times, previous, newest, used)
            written += count
    return written
