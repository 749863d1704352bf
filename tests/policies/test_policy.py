from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wearout import InputError, Policy, Rule
from wearout.data.scalars import parse_label

FILE = """\
reserve = "10m"

[[rule]]
by = "similar"
max = 2
per = "7d"
where = { surface = ["home", "push"], kind = ["story"] }

[[rule]]
by = "user"
max = 1
per = "1d"
where = { surface = ["push"] }
count = { surface = ["push"] }
action = "drop"
on_outage = "drop"

[[rule]]
name = "hidden"
by = "creator"
of = "hide"
max = 1
per = "14d"
action = "drop"
"""


def load(folder, text, encoding="utf-8"):
    (folder / "policy.toml").write_bytes(text.encode(encoding))
    return Policy.load(folder / "policy.toml")


def test_a_file_is_read_and_written_back_as_it_was(tmp_path):
    policy = load(tmp_path, FILE)
    assert policy.to_toml() == FILE
    assert load(tmp_path, FILE.replace("\n", "\r\n"), "utf-8-sig") == policy
    assert list(policy.named_rules) == ["rule 1", "rule 2", "hidden"]
    assert (policy.reserve, policy.rules[0].per) == (timedelta(minutes=10), timedelta(days=7))
    assert (policy.groups, policy.segments, policy.outcomes) == ({"similar", "creator"}, {"kind"}, {"hide"})
    assert load(tmp_path, "# Nothing would help.\n") == Policy()


@given(st.text(min_size=1, max_size=20).filter(parse_label))
def test_any_name_is_written_as_text(tmp_path_factory, text):
    column = f"{text}_"
    policy = Policy(rules=[Rule(name=text, by=column, max=1, per="90m", where={column: [text, 7]})])
    assert load(tmp_path_factory.getbasetemp(), policy.to_toml()) == policy


def test_shorthand_is_written_as_rules_and_added_to_a_file(tmp_path):
    shorthand = Policy(3, 60, 5, 0.5)
    written = load(tmp_path, shorthand.to_toml())
    assert (written.named_rules, written.decay) == (shorthand.named_rules, 0.5)
    load(tmp_path, FILE)
    both = Policy(cap=3).with_file(tmp_path / "policy.toml")
    assert (list(both.named_rules)[2:], both.reserve) == (["hidden", "cap"], timedelta(minutes=10))


@pytest.mark.parametrize(
    ("text", "minutes"), [("90s", 1.5), ("1.5h", 90), ("1d12h", 2160), ("2w", 20_160), ("30 minutes", 30)]
)
def test_durations(text, minutes):
    assert Rule(max=1, per=text).per == timedelta(minutes=minutes)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max = 2", "max = 0", "rule 1: 'max' must be a whole number"),
        ("max = 2", "max = true", "rule 1: 'max'"),
        ("max = 2", "max = 2.5", "rule 1: 'max'"),
        ("max = 2", "", "rule 1: 'max' is missing"),
        ("max = 2", "maxx = 2", "rule 1: 'maxx' is not a field. Did you mean 'max'"),
        ('per = "1d"', "per = 1", "rule 2: 'per' must be a number with a unit"),
        ('per = "1d"', 'per = "1M"', "rule 2: 'per'"),
        ('per = "1d"', 'per = "0d"', "rule 2: 'per' must be over zero"),
        ('per = "1d"', 'per = "99999999999w"', "rule 2: 'per' must be over zero"),
        ('by = "user"', 'by = ["user"]', "rule 2: 'by'"),
        ('by = "user"', 'by = "age"', "rule 2: 'by' must name a column of labels"),
        ('on_outage = "drop"', 'on_outage = "fail"', "rule 2: 'on_outage'"),
        ('action = "drop"', 'action = ["drop"]', "rule 2: 'action'"),
        ('kind = ["story"]', "kind = []", "rule 1: 'where' must give 'kind'"),
        ('kind = ["story"]', 'kind = { not = "music" }', "rule 1: 'where' must give 'kind'"),
        ('count = { surface = ["push"] }', 'count = "push"', "rule 2: 'count' must be a table"),
        ('of = "hide"', "of = 3", "rule 3 \\('hidden'\\): 'of'"),
        ('of = "hide"', 'reserve = "1m"', "'reserve' belongs above"),
        ('name = "hidden"', 'name = "rule 1"', "2 rules have the name 'rule 1'"),
        ('reserve = "10m"', "reserve = 10", "'reserve' must be a number with a unit"),
        ('reserve = "10m"', 'decay = "a"', "decay must be over 0"),
        ("[[rule]]", "[[rules]]", "'rules' is not a field. Did you mean 'rule'"),
        ('per = "7d"', "per = 7d", "not valid TOML.*line 6"),
    ],
)
def test_an_error_names_the_file_the_rule_and_the_field(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"policy.toml.*{message}"):
        load(tmp_path, FILE.replace(old, new, 1))


def test_files_that_cannot_be_policies_are_refused(tmp_path):
    rule = '[[rule]]\nmax = 1\nper = "1d"\n'
    for text, message in (
        (rule * 101, "limit is 100"),
        (rule * 50_000, "1 MiB"),
        (rule[1:].replace("]]", "]"), "double brackets"),
        ("a = " + "[" * 100_000, "not valid TOML"),
    ):
        with pytest.raises(InputError, match=message):
            load(tmp_path, text)
    with pytest.raises(InputError, match="UTF-8"):
        load(tmp_path, rule, "utf-16")
    with pytest.raises(InputError, match="Cannot read"):
        Policy.load(tmp_path / "absent.toml")


@pytest.mark.parametrize(
    "settings",
    [
        {"cap": 0},
        {"cap": 1.5},
        {"cap_minutes": 5},
        {"cooldown_minutes": np.nan},
        {"decay": 2},
        {"decay_by": "x"},
        {"rules": [{"max": 1}]},
        {"similar_threshold": 2},
    ],
)
def test_senseless_settings_are_refused(settings):
    with pytest.raises(InputError):
        Policy(**settings)
