"""The service, as a real process on loopback."""

import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from urllib.parse import quote, urlencode

import numpy as np
import polars as pl
import pytest
import redis

import wearout
from benchmarks import serving_faults
from benchmarks.serving_replay import as_json, replay, simulated, split
from benchmarks.serving_rig import Redis, Server, wait_until
from tests.serving.conftest import shared_places
from tests.serving.probe import START, event
from wearout.data.log import MINUTE
from wearout.io.tables import log_frame
from wearout.serving.http.event_monitor import MOST_EVENT_NAMES
from wearout.serving.messages import MAX_BODY_BYTES

SCORED = [{"item_id": "a", "base_score": 2}, {"item_id": "b", "base_score": 1}]


def order(client, user="u"):
    body = {"user_id": user, "timestamp": START + 5 * MINUTE, "candidates": SCORED}
    reply = client.ok("POST", "/rank", body)
    return "".join(item["item_id"] for item in reply["items"]), reply["degraded"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("upstream", "--cap", 1, "--store", tmp_path_factory.mktemp("store") / "state.db") as running:
        yield running


@pytest.fixture(scope="module")
def feed():
    return simulated(rows=6000, days=35)


@pytest.fixture(scope="module")
def far(feed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("far") / "model"
    wearout.train(feed, "far", preset="paper").save(folder)
    return folder


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("sqlite", "far"),
        ("redis", "far"),
        ("sqlite", "far-plus"),
        ("redis", "frec"),
        ("sqlite", "sasrec"),
        ("redis", "din"),
    ],
    indirect=["place"],
)
def test_a_replay_with_side_tables_and_late_clicks_gives_the_offline_scores(place, name, feed, tmp_path):
    events, items, users = split(log_frame(feed))
    is_network = not name.startswith("far")
    settings = {"epochs": 1, "history_length": 12} if is_network else {"preset": "paper"}
    model = wearout.train(feed, name, settings)
    model.save(tmp_path / "model")
    offline = model.rank(events, events, items=items, users=users).select("score", "rank").to_numpy()
    with Server(tmp_path / "model", "--store", place) as server:
        client = server.client()
        client.ok("PUT", "/items", {"items": as_json(items)})
        client.ok("PUT", "/users", {"users": as_json(users)})
        online = replay(
            lambda path, body: client.ok("POST", path, body),
            events,
            ranked_every=4 if name in ("sasrec", "din") else 2,
        )
    ranked = ~np.isnan(online[:, 0])
    assert len(np.unique(online[ranked, 0])) > 1000
    if is_network:  # A network sums in float32, in an order that depends on the batch's shape.
        np.testing.assert_allclose(online[ranked, 0], offline[ranked, 0], atol=1e-5)
    else:
        np.testing.assert_array_equal(online[ranked], offline[ranked])


def test_a_first_request_with_bare_ids_on_an_empty_store_is_answered_and_marked(far, tmp_path):
    with Server(far, "--store", tmp_path / "state.db") as server:
        client = server.client()
        reply = client.ok("POST", "/rank", {"user_id": 1, "candidates": [{"item_id": 7}, {"item_id": "b"}]})
        assert {item["item_id"] for item in reply["items"]} == {7, "b"}
        assert reply["missing"] == ["age", "category", "gender", "price", "published"]
        assert reply["warning"] in server.output
        assert 'wearout_missing_inputs_total{input="age"} 1.0' in client.ok("GET", "/metrics").decode()
        client.ok("PUT", "/users", [{"user_id": "1", "gender": "f", "age": 30}])
        client.ok("PUT", "/items", {"items": [{"item_id": "7", "category": "x", "published": "2024-01-01"}]})
        reply = client.ok("POST", "/rank", {"user_id": 1, "candidates": [{"item_id": 7, "price": 1}]})
        assert reply["missing"] == [] and "warning" not in reply


def test_ranking_records_nothing_and_events_do(server):
    client = server.client()
    assert order(client) == order(client) == ("ab", False)
    assert client.ok("POST", "/events", {"events": [event("a", 1)]}) == {
        "accepted": 1,
        "ignored": 0,
        "missing": [],
        "rejected_count": 0,
        "rejected": [],
        "unknown_events": {},
    }
    assert order(client) == ("ba", False)
    metrics = client.ok("GET", "/metrics").decode()
    assert 'wearout_request_seconds_count{route="POST /rank",status="200"}' in metrics


@pytest.mark.parametrize("user", ["a/b", "/", "..", "ü ?#%2F+", "line\nbreak", "\0"])
@pytest.mark.parametrize("path", ["/users/", "/users?user_id="])
def test_a_user_with_any_id_can_be_deleted_and_no_other_is(server, user, path):
    client = server.client()
    client.ok("POST", "/events", {"events": [event("a", 1, user), event("a", 1, "line")]})
    client.ok("DELETE", path + quote(user, safe=""))
    assert (order(client, user)[0], order(client, "line")[0]) == ("ab", "ba")


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        (b"{", 422, "truncated"),
        (b'{"events": "\xff"}', 422, "events"),
        (b'{"events": [{"x": ' + b"[" * 100_000, 422, "recursion"),
        ({"events": [event("a", 1) | {"timestamp": "soon"}]}, 422, "events[0].timestamp"),
        ([event("a" * 257, 1)], 422, "events[0].item_id: it has 257 characters"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "8 MiB"),
    ],
    ids=["cut off", "not UTF-8", "deep", "bad time", "long id", "too large"],
)
def test_bad_bodies_get_a_message(server, body, status, named):
    found, reply = server.client().send("POST", "/events", body)
    assert found == status
    assert named in reply["error"]


@pytest.mark.parametrize(
    "header",
    [{"Origin": "https://example.org"}, {"Origin": "null"}, {"Host": "example.org"}, {"Via": "1.1 a"}],
)
def test_a_web_page_or_a_proxy_cannot_use_a_server_that_has_no_token(server, header):
    client = server.client()
    assert client.send("POST", "/events", {"events": [event("a", 1, "victim")]}, header)[0] == 403
    assert order(client, "victim")[0] == "ab"


def test_bodies_at_the_limits_are_all_stored_though_they_come_at_once(server):
    def post(user):
        body = json.dumps([event("a", 1, user)]).encode().ljust(MAX_BODY_BYTES)
        return server.client().ok("POST", "/events", body)["accepted"], order(server.client(), user)[0]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(post, [letter * 256 for letter in "wxyé"])) == [(1, "ba")] * 4


def test_the_api_page_works_with_nothing_but_the_server(server):
    from playwright.sync_api import sync_playwright

    address, requested = f"http://127.0.0.1:{server.port}/", []

    def only_ours(route):
        requested.append(route.request.url)
        return route.continue_() if route.request.url.startswith(address) else route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(120_000)
        page.route("**/*", only_ours)
        page.goto(address + "docs")
        page.get_by_text("Rank a user's candidates").click()
        page.get_by_role("button", name="Try it out").click()
        with page.expect_response(address + "rank") as reply:
            page.get_by_role("button", name="Execute").click()
        assert len(reply.value.json()["items"]) == 3
    assert all(url.startswith(address) for url in requested)


def test_the_api_pages_examples_rank_several_items_and_remove_nothing(feed, far, tmp_path):
    log_frame(feed).write_parquet(tmp_path / "history.parquet")
    store = tmp_path / "state.db"

    def stored():
        with wearout.Reranker("upstream", store) as live:
            return log_frame(live.recent_log()).filter(pl.col("user_id") != "example-user")

    with Server(far, "--history", tmp_path / "history.parquet", "--store", store) as server:
        client, before, replies = server.client(), stored(), {}
        for path, operations in client.ok("GET", "/openapi.json")["paths"].items():
            for method, operation in operations.items():
                address = path
                for parameter in operation.get("parameters", []):
                    given = {parameter["name"]: parameter["example"]}
                    address = (
                        path.format(**given) if parameter["in"] == "path" else f"{path}?{urlencode(given)}"
                    )
                content = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
                replies[path] = client.ok(method.upper(), address, content.get("example"))
    with wearout.Reranker(far, store) as live:
        live.expire()
    assert (len(replies["/rank"]["items"]), replies["/events"]["accepted"]) == (3, 2)
    assert len(before) > len(feed) / 2 and stored().equals(before)


def test_bad_events_are_named_in_the_reply_the_log_and_the_metrics_within_bounds(server):
    client, good = server.client(), event("a", 1, "mixed")
    for number in range(2 * MOST_EVENT_NAMES):
        batch = [good, good | {"timestamp": "soon"}, good | {"event": f"hover{number}"}]
        reply = client.ok("POST", "/events", batch)
        assert (reply["accepted"], reply["rejected"][0]["index"]) == (1, 1)
        assert reply["unknown_events"] == {f"hover{number}": 1}
    assert order(client, "mixed")[0] == "ba"
    metrics = client.ok("GET", "/metrics").decode()
    assert f'wearout_rejected_events_total{{field="timestamp"}} {2 * MOST_EVENT_NAMES}.0' in metrics
    assert 'wearout_unknown_events_total{event="hover0"} 1.0' in metrics
    assert f'wearout_unknown_events_total{{event="(other)"}} {MOST_EVENT_NAMES}.0' in metrics
    assert "hover0" in server.output and 1 <= server.output.count("Rejected 1 of") < MOST_EVENT_NAMES


def test_schemathesis_finds_no_server_error(far, tmp_path):
    with Server(far, "--store", ":memory:", "--group", "author", "--cap", 2) as server:
        command = ["run", f"http://127.0.0.1:{server.port}/openapi.json", "--phases", "examples,fuzzing"]
        command += [
            "--checks",
            "not_a_server_error,response_schema_conformance",
            "--max-examples",
            "15",
            "--seed",
            "0",
        ]
        found = subprocess.run(
            [sys.executable, "-m", "schemathesis.cli", *command], cwd=tmp_path, capture_output=True, text=True
        )
    assert found.returncode == 0, found.stdout + found.stderr
    assert "passed" in found.stdout


def test_a_new_model_drops_no_request_and_a_broken_one_is_refused(feed, tmp_path):
    folder, statuses, done = tmp_path / "model", [], threading.Event()
    wearout.train(feed, "ctr").save(folder)

    def ask():
        own = server.client()
        while len(statuses) < 20_000 and not done.wait(0.01):
            statuses.append(own.send("POST", "/rank", {"user_id": "u", "candidates": SCORED})[0])

    with Server(folder, "--store", ":memory:") as server:
        client, asking = server.client(), threading.Thread(target=ask)
        asking.start()
        try:
            wearout.train(feed, "popular").save(folder)
            wait_until(lambda: client.ok("GET", "/healthz")["model"] == "popular")
            (folder / "manifest.json").write_text("{")
            wait_until(lambda: client.ok("GET", "/healthz")["new_model_refused"])
            assert client.ok("GET", "/healthz")["model"] == "popular"
            wearout.train(feed, "ctr").save(folder)
            model_id = sha256((folder / "manifest.json").read_bytes()).hexdigest()[:12]
            healthy = {"status": "ok", "model": "ctr", "model_id": model_id, "new_model_refused": False}
            wait_until(lambda: client.ok("GET", "/healthz") == healthy)
        finally:
            done.set()
            asking.join()
        assert "damaged" in server.output
    assert set(statuses) == {200}


def test_without_the_store_ranks_are_degraded_and_events_are_refused(redis_server, tmp_path):
    with Redis(tmp_path, "--requirepass", "hunter2") as store_server:
        store = store_server.url.replace("//", "//:hunter2@") + "?socket_timeout=120"
        with Server("upstream", "--cap", 1, "--store", store) as server:
            client = server.client()
            client.ok("POST", "/events", {"events": [event("a", 1)]})
            store_server.kill()
            assert order(client) == ("ab", True)
            status, reply = client.send("POST", "/events", {"events": [event("b", 1)]})
            health = client.ok("GET", "/healthz")
            assert (status, health["status"], health["store_problems"]) == (503, "degraded", ["unreachable"])
            assert client.send("GET", "/readyz") == (503, health)
            store_server.start()
            wait_until(lambda: order(client) == ("ba", False))
            assert "hunter2" not in server.output + reply["error"]


def test_refused_writes_and_an_emptied_store_show_in_health_metrics_and_the_log(redis_server, tmp_path):
    with (
        Redis(tmp_path) as store,
        Server("upstream", "--store", f"{store.url}?socket_timeout=120") as server,
        redis.Redis.from_url(store.url) as admin,
    ):
        client = server.client()

        def wait_for(problems, readiness, logged):
            wait_until(lambda: client.ok("GET", "/healthz").get("store_problems", []) == problems)
            status, health = client.send("GET", "/readyz")
            assert (status, health["status"]) == (readiness, "degraded" if problems else "ok")
            metrics = client.ok("GET", "/metrics").decode()
            assert re.findall(r'wearout_store_problem{problem="(\w+)"} 1', metrics) == problems
            assert f"wearout_store_up {int(readiness == 200)}.0" in metrics
            wait_until(lambda: logged in server.output)

        client.ok("POST", "/events", [event("a", 1)])
        admin.config_set("min-replicas-to-write", 1)
        wait_for(["refuses_writes"], 503, "cannot be stored")
        admin.config_set("min-replicas-to-write", 0)
        wait_for([], 200, "works again")
        admin.flushall()
        wait_for(["lost_data"], 200, "come back empty")


def test_killing_the_server_loses_nothing_and_counts_nothing_twice(tmp_path):
    audit = serving_faults.under_kills(tmp_path / "state.db", kills=2)
    assert audit.failed_requests and audit.acknowledged and not audit.faults


def test_killing_redis_loses_nothing_and_counts_nothing_twice(redis_server, tmp_path):
    with Redis(tmp_path) as store_server:
        audit = serving_faults.under_kills(store_server.url, 3, store_server)
    assert audit.acknowledged and not audit.faults


@shared_places
def test_two_workers_writing_one_user_lose_nothing(place):
    audit = serving_faults.two_workers_one_user(place, batches=60)
    assert audit.acknowledged >= 1200 and not audit.faults
