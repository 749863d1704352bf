"""Which model is served as models are trained into a folder. The feed is simulated."""

import shutil
from contextlib import ExitStack

import polars as pl
import pytest

import wearout
from benchmarks.serving_rig import Server, wait_until
from tests.serving.conftest import shared_places
from wearout.rankers.manifest import model_id
from wearout.rankers.model_history import HISTORY, MODELS_KEPT
from wearout.serving.gate import stored_copy
from wearout.serving.gate import watcher as watching
from wearout.serving.gate.watcher import ModelWatcher, fingerprint


@pytest.fixture(scope="module")
def feed():
    columns = ["user_id", "item_id", "timestamp", "impression_id", "position", "clicked"]
    return wearout.simulate(rows=15_000, click_rate=0.2, item_strength=0.5, seed=1).frame.select(columns)


@pytest.fixture(scope="module")
def models(feed):
    def until(share):
        return feed.filter(pl.col("timestamp") <= pl.col("timestamp").quantile(share))

    def shuffled(seed):
        return feed.with_columns(pl.col("clicked").shuffle(seed))

    logs = {"good": until(0.6), "retrained": until(0.8), "bad": shuffled(0), "also bad": shuffled(1)}
    return {name: wearout.train(log, "far", trees=20, patience=0) for name, log in logs.items()}


class Host:
    """A model folder that starts with the good model, and a store with the feed."""

    def __init__(self, folder, store, models, cleanup):
        self.folder, self.store, self.models, self.cleanup = folder, store, models, cleanup
        self.good = self.train("good")

    def train(self, name):
        self.models[name].save(self.folder)
        return model_id(self.folder)

    def start(self, history=None):
        watcher = ModelWatcher(self.folder)
        live = wearout.Reranker(watcher.served.ranker, self.store, history=history)
        watcher.start(self.cleanup.enter_context(live))
        assert live.ranker is watcher.served.ranker
        return watcher


@pytest.fixture
def host(tmp_path, models, request):
    store = request.getfixturevalue("place") if "place" in request.fixturenames else tmp_path / "state.db"
    with ExitStack() as cleanup:
        yield Host(tmp_path / "model", store, models, cleanup)


def state(watcher):
    """The id of the served model, and whether the folder's was refused, once the watcher has caught up."""
    watcher.poll()
    watcher.poll()
    return watcher.served.id, watcher.refusal is not None


@shared_places
def test_shuffled_labels_are_refused_even_twice_and_after_a_restart(host, feed, place, caplog):
    running = host.start(feed)
    for name in ("bad", "also bad"):
        host.train(name)
        assert state(running) == state(host.start()) == (host.good, True)
    assert "clearly worse" in caplog.text and "wearout promote" in caplog.text
    retrained = host.train("retrained")
    assert state(running) == state(host.start()) == (retrained, False)


def test_bad_models_that_were_trained_while_the_server_was_down_are_refused(host, feed):
    host.start(feed)
    for number in range(MODELS_KEPT + 1):
        host.models["bad"].ranker.training_notes = (f"Night {number}.",)
        host.train("bad")
    assert state(host.start()) == (host.good, True)


def test_any_model_is_taken_while_there_are_too_few_clicks(host, feed):
    running = host.start(feed.head(100))
    bad = host.train("bad")
    assert state(running) == (bad, False)


def test_workers_agree_though_one_missed_a_model_and_only_the_first_runs_the_test(host, feed, monkeypatch):
    first, second = host.start(feed), host.start()
    retrained = host.train("retrained")
    state(first)
    host.train("bad")
    assert state(first) == (retrained, True)
    monkeypatch.setattr(watching, "paired_test", None)
    assert state(second) == (retrained, True) and second.refusal == first.refusal


def test_promote_forces_a_refused_model_and_rollback_undoes_that(host, feed, command):
    running = host.start(feed)
    bad = host.train("bad")
    assert state(running) == (host.good, True)
    assert command("promote", host.folder)[0] == 0
    assert state(running) == state(host.start()) == (bad, False)
    wearout.rollback(host.folder)
    assert state(running) == (host.good, False)


def test_a_rollback_is_served_though_it_is_worse_unless_it_was_refused(host, feed):
    bad = host.train("bad")
    host.train("good")
    running = host.start(feed)
    wearout.rollback(host.folder)
    assert state(running) == (bad, False)

    host.train("good")
    state(running)
    host.train("also bad")
    assert state(running) == (host.good, True)
    wearout.rollback(host.folder)
    assert state(running) == (host.good, False)
    wearout.rollback(host.folder)
    assert state(running) == (host.good, True)


def test_the_served_model_outlives_a_folder_that_is_deleted_and_copied_anew(host, feed, tmp_path):
    running = host.start(feed)
    host.models["bad"].save(tmp_path / "elsewhere")
    shutil.rmtree(host.folder)
    assert state(running) == (host.good, True) and not host.folder.exists()
    shutil.copytree(tmp_path / "elsewhere", host.folder)
    assert state(running) == state(host.start()) == (host.good, True)


@shared_places
def test_a_folder_that_is_replaced_whole_while_the_server_is_down_is_tested_too(host, feed, place):
    def deploy(name):
        shutil.rmtree(host.folder)
        return host.train(name)

    host.start(feed)
    for name in ("bad", "also bad"):
        deploy(name)
        assert state(host.start()) == (host.good, True)
    assert wearout.rollback(host.folder) == host.good
    assert state(host.start()) == (host.good, False)
    retrained = deploy("retrained")
    assert state(host.start()) == (retrained, False)


def test_another_folder_is_served_as_asked_and_few_copies_are_kept(host, feed, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_copy, "_MOST_FOLDERS", 2)
    host.start(feed)
    for name in "ab":
        host.folder = tmp_path / name
        bad = host.train("bad")
        assert state(host.start()) == (bad, False)
    with wearout.Reranker("upstream", host.store) as live:
        assert len(list(live.store.keys(b"shared/served-model/"))) == 2


def test_a_server_that_cannot_write_to_the_folder_still_refuses_after_a_restart(host, feed, monkeypatch):
    monkeypatch.setattr(watching, "_is_own", lambda folder: False)
    host.start(feed)
    assert not (host.folder / HISTORY).exists()
    host.train("bad")
    host.train("also bad")
    assert state(host.start()) == (host.good, True)


def test_a_restart_with_a_damaged_model_serves_the_last_one(host):
    host.start()
    (host.folder / "trees.txt").write_text("half copied")
    restarted = host.start()
    assert state(restarted) == (host.good, True) and "damaged" in restarted.refusal


def test_only_the_models_own_files_count_as_a_new_model(host):
    before = fingerprint(host.folder)
    (host.folder / "state.db").write_text("a store")
    assert fingerprint(host.folder) == before
    (host.folder / "trees.txt").write_text("half copied")
    assert fingerprint(host.folder) != before


def test_two_workers_inside_the_folder_refuse_a_bad_model_and_follow_a_rollback(host, feed, monkeypatch):
    host.store = host.folder / "wearout.db"
    wearout.Reranker(host.folder, host.store, history=feed).close()
    monkeypatch.chdir(host.folder)
    with Server(".", "--store", "wearout.db", "--workers", 2) as server:

        def wait_for(served, refused, outcome, count):
            line = f'wearout_model_reloads_total{{outcome="{outcome}"}} {count}.0'
            wait_until(lambda: line in server.client().ok("GET", "/metrics").decode())
            for _ in range(10):
                health = server.client().ok("GET", "/healthz")
                assert (health["model_id"], health["new_model_refused"]) == (served, refused)

        wait_until(lambda: server.output.count("is ready") == 2)
        retrained = host.train("retrained")
        wait_for(retrained, False, "taken", 2)
        host.train("bad")
        wait_for(retrained, True, "refused", 2)
        wearout.rollback(host.folder, to=host.good)
        wait_for(host.good, False, "taken", 4)
