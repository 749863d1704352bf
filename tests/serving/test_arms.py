from collections import Counter

import pytest

import wearout
from tests.serving.conftest import contents, shared_places
from tests.serving.probe import START, Probe, frame
from wearout import LiveExperiment, Policy, Rule, ServedArm
from wearout.data.log import DAY
from wearout.serving.arms.stored import stored_experiment
from wearout.serving.state.embeddings import EmbeddingCache
from wearout.serving.stores.base import StoreUnavailable
from wearout.serving.stores.memory import MemoryStore

OFFERS = [{"item_id": "a", "base_score": 2}, {"item_id": "b", "base_score": 1}]


class FlakyStore(MemoryStore):
    """A store in memory that can go down, and that outlives its users."""

    is_down = False

    def read(self, keys, **options):
        if self.is_down:
            raise StoreUnavailable("It is down.")
        return super().read(keys, **options)

    def update(self, work, **options):
        if self.is_down:
            raise StoreUnavailable("It is down.")
        return super().update(work, **options)

    def close(self):
        pass


def experiment(store, name="", save_on_rank=True, **shares):
    arms = [ServedArm(arm, share) for arm, share in shares.items()]
    return LiveExperiment(arms, store, experiment=name, save_on_rank=save_on_rank)


def arms_of(live, users, time=START):
    return [live.rank(user, [], timestamp=time).arm for user in users]


def shown(user, time, clicked=0, item="a"):
    return {"user_id": user, "item_id": item, "timestamp": time, "clicked": clicked}


def test_each_arm_ranks_with_its_own_policy_and_says_so(place):
    arms = [{"name": "control"}, {"name": "capped", "policy": Policy(cap=1)}]
    with LiveExperiment(arms, place) as live:
        live.record([shown(user, START) for user in range(20)])
        rankings = [live.rank(user, OFFERS, timestamp=START + 10**6) for user in range(20)]
    found = {(each.arm, each.model, each[0].item_id) for each in rankings}
    assert found == {("control", "upstream", "a"), ("capped", "upstream", "b")}


def test_new_users_are_split_by_the_shares_and_afresh_in_each_experiment():
    one, other = (arms_of(experiment(":memory:", name, a=70, b=30, c=0), range(3000)) for name in "xy")
    assert Counter(one)["b"] == pytest.approx(900, abs=80) and "c" not in one
    assert Counter(zip(one, other, strict=True))["b", "b"] == pytest.approx(270, abs=55)


@shared_places
def test_users_keep_their_arm_when_the_shares_change_and_arms_are_added(place):
    with experiment(place, a=1, b=1) as live:
        before = arms_of(live, range(100))
    with experiment(place, b=1, c=8, a=0) as live:
        assert arms_of(live, range(100), START + DAY) == before
        assert Counter(arms_of(live, range(100, 200), START + DAY))["c"] > 75
        table = stored_experiment(live.store).table
    assert dict(table.group_by("timestamp").len().iter_rows()) == {START: 100, START + DAY: 100}


def test_users_keep_their_arm_while_the_store_is_down_and_are_recorded_after():
    store = FlakyStore()
    before = arms_of(experiment(store, a=9, b=1), range(200))
    live = experiment(store, a=1, b=9)
    store.is_down = True
    during = arms_of(live, range(300), START + DAY)
    assert during[:200] == before and live.rank(0, OFFERS).degraded
    store.is_down = False
    assert arms_of(live, range(300), START + 2 * DAY) == during
    table = stored_experiment(store).table
    assert dict(table.group_by("timestamp").len().iter_rows()) == {START: 200, START + DAY: 100}


def test_the_users_of_a_removed_arm_start_a_fair_test_of_the_next():
    store = FlakyStore()
    before = arms_of(experiment(store, control=1, first=1), range(2000))
    after = arms_of(experiment(store, control=1, second=1), range(2000), START + DAY)
    moves = Counter(zip(before, after, strict=True))
    assert moves["control", "second"] == 0
    assert moves["first", "control"] == pytest.approx(moves["first", "second"], abs=110)
    assert len(stored_experiment(store).table) == before.count("first")


def test_an_assignment_goes_with_its_user_even_if_it_was_not_yet_saved(place):
    with experiment(place, save_on_rank=False, a=1, b=1) as live:
        arms_of(live, ["saved-user", "kept"])
        live.save_assignments()
        arms_of(live, ["unsaved-user"])
        live.delete_user("saved-user")
        live.delete_user("unsaved-user")
        live.save_assignments()
        assert b"saved-user" not in b"".join(contents(live.store).values())
        assert stored_experiment(live.store).table["user_id"].to_list() == ["kept"]


@shared_places
def test_abtest_needs_nothing_but_the_store(place):
    with experiment(place, old=3, new=1) as live:
        live.record([shown(user, START - DAY, clicked=1) | {"arm": "earlier test"} for user in range(210)])
        arms = arms_of(live, range(200), START + 700_000)
        # The events of a rank may be dated to the second, and so before it.
        live.record([shown(user, START, clicked=1) for user, arm in enumerate(arms) if arm == "old"])
        result = wearout.abtest(place)
        assert wearout.abtest(live).arms == result.arms
    assert (result.control, result.sizes_as_planned, result.users_without_arm) == ("old", True, 10)
    found = [(arm.users, arm.planned_share, arm.metrics["plays"].value) for arm in result.arms.values()]
    assert found == [(arms.count("old"), 0.75, 1), (arms.count("new"), 0.25, 0)]
    assert not result.results_expired and not result.shares_changed


@pytest.mark.parametrize("save_on_rank", [True, False])
def test_a_person_keeps_their_first_arm_under_every_id_and_counts_once(save_on_rank):
    store, phones, people = (
        FlakyStore(),
        [f"phone {n}" for n in range(30)],
        [f"person {n}" for n in range(30)],
    )
    live = experiment(store, save_on_rank=save_on_rank, a=1, b=1)
    first = arms_of(live, phones)
    arms_of(live, people[:15], START + DAY)
    live.record([shown(user, START + DAY, clicked=1, item=user) for user in phones + people])
    live.record_identities([{"anonymous_id": a, "user_id": b} for a, b in zip(phones, people, strict=True)])
    live.save_assignments()
    assert arms_of(live, people) == arms_of(live, phones) == first
    found = [(arm.users, arm.metrics["plays"].value) for arm in wearout.abtest(live).arms.values()]
    assert found == [(first.count("a"), 2), (first.count("b"), 2)]
    restarted, store.is_down = experiment(store, a=1, b=1), True
    assert arms_of(restarted, people) == arms_of(restarted, phones) == first
    store.is_down = False
    live.delete_user(phones[7])
    assert b"phone 7" not in b"".join(contents(store).values())


def test_abtest_reports_the_outcomes_that_a_store_has():
    with LiveExperiment([ServedArm("a"), ServedArm("b")], outcomes=["revenue", "hide"]) as live:
        arms = arms_of(live, range(20))
        live.record(
            [shown(user, START, 1) | {"revenue": 2 if arm == "a" else 3} for user, arm in enumerate(arms)]
        )
        live.record({"user_id": arms.index("b"), "item_id": "a", "timestamp": START + 10**7, "event": "hide"})
        found = [
            (arm.metrics["revenue"].value, arm.metrics["hide"].value)
            for arm in wearout.abtest(live).arms.values()
        ]
    assert found == [(2, 0), (3, 1 / arms.count("b"))]


def test_abtest_allows_for_a_ramp_up():
    store = FlakyStore()
    for users, clicks, shares in ((range(300), 5, (9, 1)), (range(300, 600), 1, (1, 9))):
        live = experiment(store, control=shares[0], new=shares[1])
        arms_of(live, users)
        live.record([shown(user, START, 1, item) for user in users for item in range(clicks + user % 2)])
    result = wearout.abtest(live)
    control, new = result.arms.values()
    assert result.sizes_as_planned and result.shares_changed
    assert new.metrics["plays"].value < control.metrics["plays"].value / 2
    assert not new.changes["plays"].significant


def test_abtest_stops_where_one_arm_was_rolled_out():
    store = FlakyStore()
    live = experiment(store, a=1, b=1)
    arms_of(live, range(20))
    live.record([shown(user, START, clicked=1) for user in range(20)])
    live = experiment(store, b=1)
    assert set(arms_of(live, range(40))) == {"b"}
    live.record([shown(0, wearout.serving.ingest.now(), clicked=1)])
    assert [arm.metrics["plays"].value for arm in wearout.abtest(live).arms.values()] == [1, 1]


def test_a_store_keeps_a_long_test_and_abtest_says_when_it_did_not():
    for keep_days, expired in ((None, False), (30, True)):
        with LiveExperiment([ServedArm("a"), ServedArm("b")], keep_days=keep_days) as live:
            arms_of(live, range(30))
            for day in range(60):
                live.record([shown(user, START + day * DAY + user, clicked=1) for user in range(30)])
            result = wearout.abtest(live)
        assert result.results_expired == ("expired" in result.advice["figure"]) == expired
        assert (result.arms["a"].metrics["plays"].value < 60) == expired


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"share": 0.5}, "Arm 2, name"),
        ({"name": "a", "share": 0.5}, "Arm 'a', name: Two arms"),
        ({"name": "b"}, "Arm 'b', share: It is missing"),
        ({"name": "b", "share": -1}, "Arm 'b', share"),
        ({"name": "b", "share": float("nan")}, "Arm 'b', share"),
        ({"name": "b", "share": "half"}, "Arm 'b', share"),
        ({"name": "b", "share": 0.1}, "add up to 0.6"),
        ({"name": "b", "shares": 0.5}, "Arm 'b', shares: .* Did you mean 'share'"),
        ({"name": "b", "share": 0.5, "model": "absent"}, "Arm 'b', model: .*absent"),
        ({"name": "b", "share": 0.5, "policy": "absent.toml"}, "Arm 'b', policy: .*absent"),
    ],
)
def test_an_error_names_the_arm_and_the_field_before_a_store_is_made(second, message, tmp_path):
    with pytest.raises(wearout.InputError, match=message):
        LiveExperiment([{"name": "a", "share": 0.5}, second], tmp_path / "state.db")
    assert not (tmp_path / "state.db").exists()


@pytest.mark.parametrize("history", [[], ["log.csv"]])
def test_a_feature_is_text_if_a_later_arm_or_the_history_says_so(history, tmp_path):
    frame([shown("u", START) | {"device": "ios"}]).write_csv(tmp_path / "log.csv")
    model = "upstream" if history else Probe(features={"device": "label"})
    arms = [ServedArm("a"), ServedArm("b", model=model)]
    live = LiveExperiment(arms, history=[tmp_path / name for name in history], features=["device"])
    assert live.state.header.extra_columns == (("device", "label"),)


def test_a_start_that_one_arm_refuses_does_not_shorten_the_retention():
    store = FlakyStore()
    experiment(store, a=1, b=1)
    arms = [ServedArm("a"), ServedArm("b", policy=Policy(cap=1, cap_minutes=40 * 1440))]
    with pytest.raises(wearout.InputError, match="which is 40 days"):
        LiveExperiment(arms, store, keep_days=30)
    assert wearout.Reranker("upstream", store).state.header.retention == 90 * DAY


def test_checking_the_store_clusters_new_embeddings_for_any_arm(monkeypatch):
    policy = Policy(rules=[Rule(by="similar", max=1, per="1d")], similar_threshold=0.9)
    live = LiveExperiment([ServedArm("a", 0), ServedArm("b", 1, policy=policy)])
    live.put_items([{"item_id": item, "embedding": [1, 0]} for item in "ab"])
    live.check_store()
    monkeypatch.delattr(EmbeddingCache, "_find_clusters")
    assert [item.held_by for item in live.rank("u", OFFERS)] == [[], ["rule 1"]]
