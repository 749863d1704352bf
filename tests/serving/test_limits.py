"""The limits on arms, rules, tags and embeddings: the largest input works, and a larger one is refused."""

import pytest

from tests.serving.conftest import contents
from tests.serving.probe import START, event
from wearout import InputError, LiveExperiment, Policy, Reranker, Rule
from wearout.data import scalars

OFFER = {"item_id": "a", "base_score": 1}


def test_an_experiment_has_20_arms_at_most_and_more_open_no_model_or_store(tmp_path):
    with LiveExperiment([{"name": f"arm {n}"} for n in range(20)]) as live:
        assert len({live.rank(user, [OFFER]).arm for user in range(300)}) == 20
    arms = [{"name": f"arm {n}", "model": tmp_path / "absent"} for n in range(21)]
    with pytest.raises(InputError, match="1 to 20 arms, not 21"):
        LiveExperiment(arms, tmp_path / "s.db")
    assert not (tmp_path / "s.db").exists()


def test_a_policy_file_has_100_rules_at_most(tmp_path):
    def with_rules(count):
        rules = "".join(f'[[rule]]\nmax = 1\nper = "{hours}h"\n' for hours in range(1, count + 1))
        (tmp_path / "policy.toml").write_text(rules)
        return Reranker("upstream", policy=tmp_path / "policy.toml")

    with with_rules(100) as live:
        live.record([event("a", -1)])
        assert len(live.rank("u", [OFFER], timestamp=START)[0].held_by) == 100
    with pytest.raises(InputError, match="the limit is 100"):
        with_rules(101)


SENDERS = {
    "candidate": lambda live, more: live.rank("u", [OFFER | more]),
    "item": lambda live, more: live.put_items([{"item_id": "a"} | more]),
    "event": lambda live, more: live.record([event("a", 1, **more)]),
}


@pytest.mark.parametrize("send", SENDERS.values(), ids=SENDERS)
def test_an_item_has_100_tags_at_most_and_a_huge_list_is_not_even_parsed(send, monkeypatch):
    with Reranker("upstream", policy=Policy(rules=[Rule(by="tags", max=1, per="1d")])) as live:
        send(live, {"tags": list(range(100))})
        before = contents(live.store)
        with pytest.raises(InputError, match=r"tags.*100"):
            send(live, {"tags": list(range(101))})
        monkeypatch.delattr(scalars, "group_values")
        for tags in (list(range(100_000)), "a|" * 100_000):
            with pytest.raises(InputError, match=r"more than 100 values|the limit is"):
                send(live, {"tags": tags})
        assert contents(live.store) == before


@pytest.mark.parametrize("sender", ["candidate", "item"])
def test_an_embedding_has_4096_numbers_at_most(sender):
    policy = Policy(rules=[Rule(by="similar", max=1, per="1d")])
    with Reranker("upstream", policy=policy, similar_threshold=0.9) as live:
        with pytest.raises(InputError, match="4,096"):
            SENDERS[sender](live, {"embedding": [0.5] * 4097})
        assert "embedding" in live.rank("u", [OFFER]).missing
        SENDERS[sender](live, {"embedding": [0.5] * 4096})
        assert "embedding" not in live.rank("u", [OFFER]).missing
