"""Starting again with the same files changes nothing."""

import time
from unittest.mock import patch

import pytest

import wearout
from tests.serving.conftest import contents, shared_places
from tests.serving.probe import Probe, as_events, event, frame
from wearout import InputError, Reranker
from wearout.serving import loading
from wearout.serving.export import stored_frame
from wearout.serving.log_encoder import LogEncoder

TABLES = {
    "history": [event("a", 1, "ada"), event("a", 2, "bob"), event("b", 3, "bob")],
    "items": [{"item_id": "a", "category": "news"}, {"item_id": "b", "category": "sport"}],
    "users": [{"user_id": "ada", "age": 31}, {"user_id": "bob", "age": 40}],
}
CHANGED = [("bob", "a", "politics", 41), ("bob", "b", "sport", 41)]


@pytest.fixture
def files(tmp_path):
    for name, rows in TABLES.items():
        frame(rows).write_csv(tmp_path / f"{name}.csv")
    return {name: tmp_path / f"{name}.csv" for name in TABLES}


def start_and_change(place, sources):
    with Reranker(Probe(), place, **sources) as live:
        live.delete_user("ada")
        live.put_items([{"item_id": "a", "category": "politics"}])
        live.put_users([{"user_id": "bob", "age": 41}])
        return contents(live.store)


def rows(live):
    return stored_frame(live.store).select("user_id", "item_id", "category", "age").rows()


@shared_places
def test_a_restart_with_the_same_files_does_not_even_read_them(place, files, monkeypatch):
    before = start_and_change(place, files)
    monkeypatch.delattr(loading, "Workspace")
    monkeypatch.delattr(loading, "side_table")
    with Reranker(Probe(), place, **files) as live:
        assert contents(live.store) == before
        assert rows(live) == CHANGED


@pytest.mark.parametrize("form", [frame, list])
def test_a_restart_with_the_same_frames_or_rows_changes_nothing(tmp_path, form):
    sources = {name: form(table) for name, table in TABLES.items()}
    before = start_and_change(tmp_path / "s.db", sources)
    with Reranker(Probe(), tmp_path / "s.db", **sources) as live:
        assert contents(live.store) == before


def test_of_an_edited_table_only_the_changed_rows_apply_and_none_of_a_deleted_user(tmp_path, files):
    start_and_change(tmp_path / "s.db", files)
    files["items"].write_text("item_id,category\na,news\nb,chess\n")
    files["users"].write_text("user_id,age\nada,32\nbob,40\n")
    with Reranker(Probe("age"), tmp_path / "s.db", **files) as live:
        assert rows(live) == [CHANGED[0], ("bob", "b", "chess", 41)]
        assert live.rank("ada", ["a"]).missing == ["age"]


def test_reading_the_same_table_for_a_new_group_undoes_no_put(tmp_path, files):
    files["items"].write_text("item_id,category,author\na,news,x\nb,sport,y\n")
    start_and_change(tmp_path / "s.db", files)
    with Reranker(Probe("author"), tmp_path / "s.db", **files) as live:
        assert rows(live) == CHANGED
        assert stored_frame(live.store)["author"].to_list() == ["x", "y"]


def test_a_put_that_came_before_a_table_stays_until_the_table_changes_that_value(tmp_path, files):
    start_and_change(tmp_path / "s.db", {"history": files["history"]})
    with Reranker(Probe(), tmp_path / "s.db", **files) as live:
        assert rows(live) == CHANGED
    files["items"].write_text("item_id,category\na,chess\nb,\n")
    with Reranker(Probe(), tmp_path / "s.db", **files) as live:
        assert rows(live) == [("bob", "a", "chess", 41), ("bob", "b", None, 41)]


def test_a_history_loads_without_a_stray_future_row_but_not_with_many(caplog):
    future = [event(item, 0) | {"timestamp": int((time.time() + 400 * 86_400) * 1e6)} for item in "xy"]
    with Reranker(Probe(), history=frame([*TABLES["history"], future[0]])) as live:
        assert len(stored_frame(live.store)) == 3 and "Left out 1 " in caplog.text
        with pytest.raises(InputError, match="in the future"):
            live.record(frame([*TABLES["history"], *future]))


def test_a_load_that_was_interrupted_is_done_again(tmp_path, files, monkeypatch):
    monkeypatch.setattr(loading, "_EVENTS_AT_ONCE", 1)
    original = LogEncoder.parts

    def first_part_only(encoder, log, size):
        yield next(original(encoder, log, size))
        raise KeyboardInterrupt

    with patch.object(LogEncoder, "parts", first_part_only), pytest.raises(KeyboardInterrupt):
        Reranker(Probe(), tmp_path / "s.db", **files)
    with Reranker(Probe(), tmp_path / "s.db", **files) as live:
        assert len(rows(live)) == 3


def test_a_history_is_read_again_for_a_model_with_a_new_group(tmp_path):
    frame([event("a", 1, author="x")]).write_csv(tmp_path / "log.csv")
    Reranker(Probe(), tmp_path / "s.db", history=tmp_path / "log.csv").close()
    with Reranker(Probe("author"), tmp_path / "s.db", history=tmp_path / "log.csv") as live:
        assert stored_frame(live.store)["author"].to_list() == ["x"]


def test_a_history_that_exceeds_the_memory_gives_the_same_store(tmp_path, caplog):
    feed = wearout.simulate(scenario="app", rows=3000, days=4, seed=2, hide_rate=0.05)
    as_events(feed.frame).write_parquet(tmp_path / "log.parquet")
    options = {"items": feed.items, "identities": feed.identities, "groups": ["tags"], "outcomes": ["hide"]}
    asked = feed.frame["user_id"][0], feed.items["item_id"].to_list()
    found = []
    for memory in (None, "1MB"):
        with (
            caplog.at_level("INFO", "wearout"),
            Reranker(Probe("tags"), history=tmp_path / "log.parquet", memory=memory, **options) as live,
        ):
            assert ("buckets of users" in caplog.text) == (memory is not None)
            scores = [item.score for item in live.rank(*asked, timestamp=feed.frame["timestamp"].max())]
            found.append((stored_frame(live.store), live.state.header.clock, scores))
    assert len(found[0][0]) > 1000 and found[0][0].equals(found[1][0])
    assert found[0][1:] == found[1][1:]
