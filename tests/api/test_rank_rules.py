"""Rules in `rank` and `recommend`."""

import polars as pl
import pytest
from hypothesis import given, settings

import wearout
from tests.api.test_rank import FEED
from tests.policies.brute_force import ITEMS, expected, logs_and_slates, policies
from tests.serving.probe import frame
from wearout import InputError, Policy, Rule

UPSTREAM = wearout.load("upstream")
TWO_A_CATEGORY = Rule(name="spread", by="category", max=2, per="1m", action="drop")


@settings(max_examples=60)
@given(policies(keys=["tags"], outcomes=["hide"]), logs_and_slates())
def test_ten_rules_equal_a_brute_force_count(policy, log_and_slates):
    events, slates = log_and_slates
    attributes = [name for name in ITEMS["a"] if name != "item_id"]
    candidates = frame([row for slate in slates for row in slate]).drop(attributes)
    history = frame(events).drop(attributes).cast({"click_time": pl.Int64})
    ranked = UPSTREAM.rank(candidates, history, policy, items=frame(list(ITEMS.values())))
    for slate in slates:
        held_by, dropped = expected(policy, events, slate)
        rows = ranked.filter(user_id=slate[0]["user_id"], timestamp=slate[0]["timestamp"]).sort("rank")
        found = {item: names.split("|") if names else [] for item, names in rows["item_id", "held_by"].rows()}
        assert found == {item: names for item, names in held_by.items() if item not in dropped}
        allowed = [item for item, names in held_by.items() if not names]
        assert rows["item_id"].to_list()[: len(allowed)] == allowed
        assert rows["rank"].to_list() == list(range(1, len(rows) + 1))


def test_dropped_rows_leave_a_pandas_table_with_their_index():
    candidates = FEED.tail(5).with_columns(base_score=pl.col("item_id"), held_by=pl.lit("mine"))
    table = candidates.to_pandas().set_axis(list("vwxyz"))
    policy = Policy(rules=[Rule(by="user", max=2, per="1m", action="drop")])
    ranked = UPSTREAM.rank(table, FEED, policy)
    assert ranked[["rank", "input_held_by"]].to_dict("split", index=True) == {
        "index": ["y", "z"],
        "columns": ["rank", "input_held_by"],
        "data": [[2, "mine"], [1, "mine"]],
    }


def test_a_rule_that_could_never_hold_is_refused():
    policy = Policy(rules=[Rule(max=1, per="1d", where={"surface": "push"})])
    with pytest.raises(InputError, match="'where' of rule 1 names 'surface', which the candidates lack"):
        UPSTREAM.rank(FEED.with_columns(base_score=1), FEED, policy)
    with pytest.raises(InputError, match="'by' of rule 1: brand names no column"):
        UPSTREAM.rank(
            FEED.with_columns(base_score=1), FEED, Policy(rules=[Rule(by="brand", max=1, per="1d")])
        )
    with pytest.raises(InputError, match="--surface push"):
        wearout.train(FEED, "ctr").recommend(FEED, policy=policy)


@pytest.mark.parametrize("name", ["ctr", "far"])
@pytest.mark.parametrize(
    "policy",
    [
        Policy(cap=1, cap_minutes=1000),
        Policy(cap=1, cap_minutes=10**6),
        Policy(decay=0.1),
        Policy(rules=[TWO_A_CATEGORY, Rule(max=2, per="2d", where={"surface": "push"}, action="drop")]),
        Policy(rules=[Rule(by="user", max=1, per="100m", action="drop")]),
    ],
)
def test_recommend_gives_the_top_of_rank_over_the_whole_catalogue(name, policy):
    model = wearout.train(FEED, name, **({"trees": 3} if name == "far" else {}))
    now = (FEED["timestamp"].max() // 60 + 1) * 60
    pairs = FEED.select("user_id").unique().join(FEED.select("item_id").unique(), how="cross")
    ranked = model.rank(pairs.with_columns(timestamp=now, surface=pl.lit("push")), FEED, policy)
    found = model.recommend(FEED, 3, surface="push", policy=policy).drop("score")
    assert found.rows() == ranked.filter(pl.col("rank") <= 3).sort("user_id", "rank")[found.columns].rows()


def test_the_commands_take_a_file_beside_the_shorthand(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FEED.write_csv("log.csv")
    wearout.train(FEED, "ctr").save("model")
    (tmp_path / "p.toml").write_text(Policy(rules=[TWO_A_CATEGORY]).to_toml())
    options = ["--history", "log.csv", "--policy", "p.toml", "--cap", 1, "--out", "out.csv"]
    assert command("rank", "model", "log.csv", *options)[0] == 0
    assert set(pl.read_csv("out.csv")["held_by"]) == {None, "cap"}
    assert command("recommend", "model", "-k", 37, *options)[0] == 0
    allowed = pl.read_csv("out.csv").filter(pl.col("held_by").is_null())
    assert allowed.group_by("user_id", pl.col("item_id") % 4).len()["len"].max() == 2
