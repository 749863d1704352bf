import numpy as np

from wearout.data.labels import keys_of
from wearout.data.log import MINUTE, NEVER
from wearout.features.batch import Batch, Candidates, Past
from wearout.features.sweep import MAX_EVENTS
from wearout.policies.engine import PolicyEngine
from wearout.policies.policy import Policy
from wearout.policies.rule import Rule

NOW = 10_000 * MINUTE


def batch_of(items, shown=(), categories=None, base_scores=None):
    """`shown` holds (item, minutes ago), oldest first."""
    count, events = len(items), len(shown)
    past = Past(
        np.array([NOW - round(ago * MINUTE) for _, ago in shown], np.int64),
        np.full(events, NEVER),
        np.ones(events, bool),
        keys_of(item for item, _ in shown),
    )
    blank, kinds = np.full(count, np.nan, np.float32), keys_of(categories or [None] * count)
    upstream = blank if base_scores is None else np.float32(base_scores)
    optional = {"category": kinds, "base_score": upstream}
    candidates = Candidates(np.full(count, NOW), keys_of(items), optional, {"author": kinds[::-1]})
    return Batch.for_user(past, candidates, None)


def ranked(policy, items, scores, offsets=None, **known):
    offsets = np.array(offsets or [0, len(items)])
    return PolicyEngine(policy).apply(batch_of(items, **known), offsets, np.array(scores, float))


def test_without_a_policy_each_list_is_ranked_by_score():
    result = ranked(Policy(), "abcde", [1, 3, 2, -1, 5], offsets=[0, 3, 5])
    assert result.ranks.tolist() == [3, 1, 2, 2, 1]
    assert result.scores.tolist() == [1, 3, 2, -1, 5]
    assert not result.held.any()


def test_ties_follow_the_upstream_score_and_never_the_order_given():
    assert ranked(Policy(), "abc", [1, 1, 1], base_scores=[np.nan, 0.1, 0.9]).ranks.tolist() == [3, 2, 1]
    forwards, backwards = (ranked(Policy(), items, [1] * 5).ranks.tolist() for items in ("abcde", "edcba"))
    assert forwards == backwards[::-1]


def test_a_cap_counts_showings_within_its_window_only():
    shown = [("b", 61), ("a", 60), ("a", 5), ("b", 5), ("b", 0)]
    result = ranked(Policy(cap=2, cap_minutes=60), "abc", [3, 2, 1], shown=shown)
    assert result.ranks.tolist() == [3, 1, 2]
    assert result.held.tolist() == [[True], [False], [False]]
    assert result.scores[0] < result.scores[2] == 1


def test_an_item_may_return_exactly_when_its_cooldown_ends():
    result = ranked(Policy(cooldown_minutes=30), "ab", [1, 2], shown=[("a", 30), ("b", 29.999)])
    assert result.held.tolist() == [[False], [True]]


def test_a_list_of_tired_items_is_filled_by_fewest_showings_then_longest_rest():
    shown = [("a", 50), ("a", 40), ("c", 30), ("b", 20)]
    result = ranked(Policy(cap=1, cooldown_minutes=25), "abc", [3, 2, 1], shown=shown)
    assert result.ranks.tolist() == [3, 2, 1]
    assert np.argsort(-result.scores).tolist() == [2, 1, 0]


def test_decay_scales_each_further_item_of_a_category():
    result = ranked(Policy(decay=0.5), "abcdef", [8, 6, 4, 3.5, 2, 1.5], categories=[*"xxxy", None, None])
    assert result.scores.tolist() == [8, 3, 1, 3.5, 2, 1.5]
    assert result.ranks.tolist() == [1, 3, 6, 2, 4, 5]


def test_decay_never_lifts_a_negative_score():
    result = ranked(Policy(decay=0.5), "abcde", [-1, -2, -3, -6, -1e9], categories="xxyzx")
    assert result.scores.tolist() == [-1, -4, -3, -6, -1e9]


def test_decay_by_a_group_ignores_other_lists_and_items_held_back():
    policy = Policy(cap=1, decay=0.5, decay_by="author")
    result = ranked(policy, "abcd", [8, 6, 4, 2], offsets=[0, 2, 4], categories="xxxx", shown=[("a", 1)])
    assert result.scores[1:].tolist() == [6, 4, 1]


def test_no_candidates_give_no_ranks():
    assert ranked(Policy(cap=1, decay=0.5), "", []).ranks.tolist() == []


def test_one_slate_cannot_pass_a_cap_and_dropped_items_go_last():
    rules = [Rule(by="category", max=2, per="1d", action="drop"), Rule(max=1, per="1d")]
    result = ranked(Policy(rules=rules), "abcde", [5, 4, 3, 2, 1], categories="xxxxy", shown=[("a", 1)])
    assert result.held.astype(int).tolist() == [[0, 1], [0, 0], [0, 0], [1, 0], [0, 0]]
    assert result.ranks.tolist() == [4, 1, 2, 5, 3]
    assert result.dropped.tolist() == [False, False, False, True, False]


def test_the_limit_within_a_slate_follows_the_order_after_decay():
    policy = Policy(decay=0.1, rules=[Rule(by="user", max=2, per="1d", action="drop")])
    result = ranked(policy, "abc", [3, 2, 1], categories="xxy")
    assert result.dropped.tolist() == [False, True, False]


def test_a_rule_sees_as_many_events_as_a_ranker_does():
    for others, is_held in ((MAX_EVENTS - 1, True), (MAX_EVENTS, False)):
        shown = [("a", 9), *[("b", 5)] * others]
        assert ranked(Policy(cap=1), "a", [1], shown=shown).held.item() == is_held
