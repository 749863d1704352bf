"""Rules as the manual defines them, counted row by row, and random policies and logs to compare on."""

from hypothesis import strategies as st

from tests.serving.probe import START
from wearout import Policy, Rule
from wearout.data.log import MINUTE
from wearout.policies.durations import microseconds

ITEMS = {
    name: {"item_id": name, "category": category, "creator": creator, "kind": kind, "tags": list(tags)}
    for name, category, creator, kind, tags in zip(
        "abcdefg",
        ["x", "x", "x", "y", "y", None, "z"],
        ["p", "q", "p", "q", None, "p", "r"],
        ["story", "story", "music", "story", "music", "story", None],
        ["st", "t", "us", "", "tuv", "v", "s"],
        strict=True,
    )
}
SURFACES = ("home", "push", "related")


def _some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=2)


_FILTERS = st.fixed_dictionaries(
    {}, optional={"surface": _some(*SURFACES), "kind": _some("story", "music"), "category": _some(*"xyz")}
)


def policies(keys=(), outcomes=()):
    rules = st.builds(
        Rule,
        by=st.sampled_from(["item", "category", "creator", "user", *keys]),
        of=st.sampled_from([None, None, None, "click", *outcomes]),
        max=st.integers(1, 5),
        per=st.sampled_from(["1m", "3m", "10m", "1h"]),
        where=_FILTERS,
        count=_FILTERS,
        action=st.sampled_from(["demote", "demote", "drop"]),
    )
    return st.lists(rules, min_size=10, max_size=10).map(lambda rules: Policy(rules=rules))


@st.composite
def logs_and_slates(draw):
    """Events, and slates of candidates with scores. Times are whole minutes, so that many meet a boundary."""

    def row(user, minute, surface, item):
        return {"user_id": user, "timestamp": START + minute * MINUTE, "surface": surface, **ITEMS[item]}

    users, minutes, surfaces = st.sampled_from("uv"), st.integers(0, 20), st.sampled_from(SURFACES)
    items = st.sampled_from(list(ITEMS))
    shown = st.lists(st.tuples(users, minutes, items), min_size=1, max_size=25, unique=True)
    events = []
    for user, minute, item in draw(shown):
        delay = draw(st.sampled_from([None, None, 0, 4]))
        click_time = None if delay is None else START + (minute + delay) * MINUTE
        outcome = {"clicked": int(delay is not None), "click_time": click_time, "hide": draw(st.booleans())}
        events.append(row(user, minute, draw(surfaces), item) | outcome)
    slates = []
    for user, minute in draw(st.lists(st.tuples(users, minutes), min_size=1, max_size=4, unique=True)):
        surface, best_first = draw(surfaces), draw(st.lists(items, min_size=1, unique=True))
        rows = [row(user, minute + 2, surface, item) for item in best_first]
        slates.append([each | {"base_score": 10.0 - place} for place, each in enumerate(rows)])
    return events, slates


def _values(row, column):
    value = {"user": "any", "item": row["item_id"]}.get(column) or row.get(column)
    return set(value if isinstance(value, list) else [value]) - {None}


def _matches(row, conditions):
    return all(_values(row, column) & set(values) for column, values in conditions.items())


def _happened_at(event, outcome):
    if outcome == "click":
        return event["click_time"]
    if outcome is None:
        return event["timestamp"]
    return (event["click_time"] or event["timestamp"]) if event[outcome] else None


def expected(policy, events, slate):
    """The rules that hold each item of a slate that is given best first, and the items that are dropped."""
    now, user = slate[0]["timestamp"], slate[0]["user_id"]
    held_by, allowed = {}, []
    for candidate in slate:
        names = held_by[candidate["item_id"]] = []
        for name, rule in policy.named_rules.items():
            times = ((event, _happened_at(event, rule.of)) for event in events if event["user_id"] == user)
            rows = [event for event, time in times if time and 0 < now - time < microseconds(rule.per)]
            rows = [row for row in rows + allowed * (rule.of is None) if _matches(row, rule.count)]
            counts = [
                sum(value in _values(row, rule.by) for row in rows) for value in _values(candidate, rule.by)
            ]
            if _matches(candidate, rule.where) and max(counts, default=0) >= rule.max:
                names.append(name)
        if not names:
            allowed.append(candidate)
    drops = {name for name, rule in policy.named_rules.items() if rule.action == "drop"}
    return held_by, {item for item, names in held_by.items() if drops.intersection(names)}
