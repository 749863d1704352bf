import json
import re

import pytest

import wearout
from benchmarks.serving_rig import Server, wait_until
from tests.serving.probe import START, event, frame
from wearout.serving.http import server

OFFERS = [{"item_id": "a", "base_score": 2}, {"item_id": "b", "base_score": 1}]


def test_two_workers_serve_record_monitor_and_update_each_arm(command, tmp_path):
    log = wearout.simulate(rows=3000).frame
    wearout.train(log, "ctr").save(tmp_path / "model")
    frame([event("a", 1) | {"user_id": user} for user in range(40)]).write_csv(tmp_path / "log.csv")
    (tmp_path / "policy.toml").write_text('[[rule]]\nmax = 1\nper = "1d"\naction = "drop"\n')
    (tmp_path / "serve.toml").write_text("""
        store = "state.db"
        history = ["log.csv"]
        workers = 2
        [[arm]]
        name = "control"
        share = 0.5
        model = "upstream"
        [[arm]]
        name = "new"
        share = 0.5
        model = "model"
        policy = "policy.toml"
    """)
    with Server("--config", tmp_path / "serve.toml") as running:

        def rank(user):
            body = {
                "user_id": user,
                "timestamp": START + 10**9,
                "candidates": OFFERS,
                "surface": "home",
                "k": 1,
            }
            return running.client().ok("POST", "/rank", body)

        def metric(name, arm):
            text = running.client().ok("GET", "/metrics").decode()
            return sum(
                map(float, re.findall(rf'^wearout_{name}_total{{arm="{arm}".*}} (.*)', text, re.MULTILINE))
            )

        replies, health = list(map(rank, range(40))), running.client().ok("GET", "/healthz")["arms"]
        found = {
            (each["arm"], each["model"], each.get("model_id"), each["items"][0]["item_id"])
            for each in replies
        }
        assert found == {("control", "upstream", None, "a"), ("new", "ctr", health["new"]["model_id"], "b")}
        arms = [reply["arm"] for reply in replies]
        for user, reply in enumerate(replies):
            row = {"user_id": user, "item_id": reply["items"][0]["item_id"], "timestamp": START + 10**9}
            running.client().ok("POST", "/events", [row | {"clicked": reply["arm"] == "new"}])
        wait_until(lambda: metric("clicks", "new") == arms.count("new"))
        wait_until(lambda: metric("repeat_impressions", "control") == arms.count("control"))
        assert metric("arm_ranks", "new") == arms.count("new") and metric("predicted_clicks", "new") > 0

        wearout.train(log, "popular").save(tmp_path / "model")
        wait_until(lambda: running.output.count("in the arm 'new'") == 2)
        again = list(map(rank, range(40)))
        assert [reply["arm"] for reply in again] == arms
        assert {reply["model"] for reply in again} == {"upstream", "popular"}
        running.client().ok("DELETE", "/users/0")
        status, output, _ = command("abtest", tmp_path / "state.db", "--out", tmp_path / "out")
    assert status == 0 and "'new' gets more clicks than 'control'" in output
    written = json.loads((tmp_path / "out" / "abtest.json").read_text())["arms"]
    assert {name: arm["users"] for name, arm in written.items()} == {
        name: arms[1:].count(name) for name in arms
    }


@pytest.fixture
def served(command, tmp_path, monkeypatch):
    """Runs `serve` with a configuration file in another folder, up to the point where it would listen."""
    monkeypatch.delenv("WEAROUT_STORE", raising=False)
    calls = []
    monkeypatch.setattr(server, "serve", lambda *arguments: calls.append(arguments))

    def run(text, *options):
        (tmp_path / "serve.toml").write_text(text, encoding="utf-8-sig")
        status, _, errors = command("serve", "--config", tmp_path / "serve.toml", *options)
        return calls.pop() if status == 0 else errors

    return run


def test_the_file_takes_every_option_and_the_command_line_wins(served, tmp_path):
    text = """
        model = "upstream"
        store = "redis://localhost:1/0"
        history = "logs/*.csv"
        items = "items.csv"
        policy = "policy.toml"
        port = 9000
        keep-days = 40
        cap = 3
        cap_minutes = 60
        group = ["brand", "tags"]
        features = ["price"]
        skip_bad_rows = true
        [column]
        user_id = "member"
    """
    settings, history = served(text, "--port", 9001)
    assert (settings.model, settings.store) == ("upstream", "redis://localhost:1/0")
    assert (settings.port, settings.keep_days) == (9001, 40)
    assert (history, settings.reading.items) == ([str(tmp_path / "logs/*.csv")], str(tmp_path / "items.csv"))
    assert (settings.policy.path, settings.policy.shorthand) == (
        tmp_path / "policy.toml",
        wearout.Policy(3, 60),
    )
    reading = settings.reading
    assert (reading.groups, reading.features, reading.skip_bad_rows) == (("brand", "tags"), ("price",), True)
    assert reading.columns == {"user_id": "member"}


def test_a_path_may_hold_a_colon_or_start_at_home(served, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "token").write_text("long-enough")
    text = 'model = "model@2"\nhistory = "at-12:00.csv"\ntoken_file = "~/token"\nstore = ":memory:"'
    settings, history = served(text)
    assert (settings.model, history) == (str(tmp_path / "model@2"), [str(tmp_path / "at-12:00.csv")])
    assert (settings.token, settings.store) == ("long-enough", ":memory:")


def test_an_arm_falls_back_on_the_top_levels_model_and_policy(served, tmp_path):
    text = 'model = "m"\npolicy = "p"\n[[arm]]\nname = "a"\n[[arm]]\nname = "b"\nmodel = "n"\npolicy = "q"'
    found = [(arm.name, arm.share, arm.model, arm.policy.path) for arm in served(text)[0].arms]
    assert found == [
        ("a", 0.5, str(tmp_path / "m"), tmp_path / "p"),
        ("b", 0.5, str(tmp_path / "n"), tmp_path / "q"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port = ", "Cannot read"),
        ("", "Give a MODEL"),
        ("prot = 1", "Did you mean 'port'"),
        ("port = 80.5", "serve.toml, port:"),
        ("workers = true", "serve.toml, workers:"),
        ("workers = 0", "serve.toml, workers:"),
        ('skip_bad_rows = "no"', "true or false"),
        ("keep_days = 1\nkeep-days = 2", "twice"),
        ('[arm]\nname = "a"', "double brackets"),
        ("arm = []", "1 to 20 arms"),
        ('[[arm]]\nname = "a"', "Arm 'a', model: It is missing"),
        ('[[arm]]\nname = "a"\nmodel = 3', "Arm 'a', model"),
        ('[[arm]]\nname = "a"\nmodel = "upstream"\nport = 1', "Arm 'a', port"),
        ('model = "m"\n[[arm]]\nname = "a"\nmodel = "upstream"', "would not be used"),
    ],
)
def test_a_fault_in_the_file_is_named(served, text, message):
    assert message in served(text)
