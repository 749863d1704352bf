import pytest

import wearout
from tests.serving.probe import click, event, frame
from wearout.io.tables import log_frame
from wearout.serving import export


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_an_export_reads_back_as_the_events_that_were_recorded(command, tmp_path, name):
    shown = {"impression_id": "x", "position": 1, "base_score": 0.1, "author": "=ann", "gender": "f"}
    events = [
        event('a\t"é"\nb', 1, **shown),
        event("007", 1, **shown),
        click("007", 2),
        click("never shown", 3, "v"),
    ]
    items = frame([{"item_id": "007", "category": "spies", "published": 1_600_000_000}])
    with wearout.Reranker("upstream", tmp_path / "s.db", groups=["author"]) as live:
        live.record(events + events)
        live.put_items(items)
        assert command("export", tmp_path / "s.db", "--out", tmp_path / name)[:2] == (
            0,
            f"Wrote 3 events, from 2023-11-14 22:14 UTC to 2023-11-14 22:16 UTC, to {tmp_path / name}\n",
        )
        assert (tmp_path / name).stat().st_mode & 0o077 == 0
        exported = log_frame(wearout.read_log(tmp_path / name, groups=["author"]))
        assert exported.equals(log_frame(wearout.read_log(frame(events), items=items, groups=["author"])))

        live.record(tmp_path / name)
        command("export", tmp_path / "s.db", "--out", tmp_path / name)
        assert log_frame(wearout.read_log(tmp_path / name, groups=["author"])).equals(exported)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv"])
def test_an_export_in_parts_has_the_columns_that_only_some_parts_fill(command, tmp_path, name, monkeypatch):
    monkeypatch.setattr(export, "_USERS_AT_ONCE", 1)
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 1)
    events = [
        event("a", 1, "u"),
        event("b", 2, "v", clicked=1, impression_id="x", gender="f"),
        click("c", 3, "w"),
    ]
    tables = {
        "items": frame([{"item_id": "c", "category": "spies"}]),
        "users": frame([{"user_id": "v", "age": 30}]),
    }
    wearout.Reranker("upstream", tmp_path / "s.db", history=events, **tables).close()
    assert command("export", tmp_path / "s.db", "--out", tmp_path / name)[0] == 0
    assert log_frame(wearout.read_log(tmp_path / name)).equals(
        log_frame(wearout.read_log(frame(events), **tables))
    )


def test_an_empty_store_gives_an_empty_log(command, tmp_path):
    wearout.Reranker("upstream", tmp_path / "s.db").close()
    assert command("export", tmp_path / "s.db", "--out", tmp_path / "log.parquet")[1].startswith(
        "Wrote 0 events to"
    )


def test_a_store_that_is_not_there_is_refused_and_not_made(command, tmp_path):
    status, _, errors = command("export", tmp_path / "typo.db", "--out", tmp_path / "log.csv")
    assert status == 2
    assert "typo.db" in errors
    assert not list(tmp_path.iterdir())
