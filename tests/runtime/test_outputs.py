import itertools
import os
from pathlib import Path

import pytest

from wearout import InputError
from wearout.runtime.outputs import complete_version, new_file, new_folder


def write(path, kind, *names, text="ours"):
    with new_folder(path, kind) as draft:
        for name in names:
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_text(text)


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".wearout")
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


def test_someone_elses_folder_is_refused_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        write(tmp_path, "run", "report.html")
    assert contents(tmp_path) == {"notes.txt": "mine"}


@pytest.mark.parametrize("inside", [False, True])
def test_a_rerun_replaces_its_own_files_and_keeps_the_rest(tmp_path, monkeypatch, inside):
    out = tmp_path / "out"
    write(out, "run", "report.html", "model/trees.txt", text="old")
    (out / "model" / "notes.txt").write_text("mine")
    monkeypatch.chdir(out if inside else tmp_path)
    write(out, "run", "report.html")
    assert contents(out) == {"report.html": "ours", "model/notes.txt": "mine"}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_report_written_into_a_runs_model_folder_keeps_the_model(tmp_path):
    write(tmp_path / "out", "run", "report.html", "model/trees.txt", text="old")
    write(tmp_path / "out" / "model", "diagnosis", "report.html")
    assert contents(tmp_path / "out" / "model") == {"report.html": "ours", "trees.txt": "old"}


def test_another_kind_of_output_keeps_the_model_that_is_there(tmp_path):
    write(tmp_path / "out", "run", "report.html", "model/trees.txt", text="old")
    write(tmp_path / "out", "diagnosis", "report.html")
    assert contents(tmp_path / "out") == {"report.html": "ours", "model/trees.txt": "old"}


def test_a_model_can_be_saved_over_the_one_inside_a_run(tmp_path):
    write(tmp_path / "out", "run", "report.html", "model/manifest.json", "model/trees.txt", text="old")
    write(tmp_path / "out" / "model", "model", "manifest.json")
    assert contents(tmp_path / "out") == {"report.html": "old", "model/manifest.json": "ours"}


def test_a_users_file_with_the_name_of_an_output_is_not_overwritten(tmp_path):
    write(tmp_path / "out", "diagnosis", "report.html")
    (tmp_path / "out" / "results.json").write_text("mine")
    with pytest.raises(InputError, match=r"results\.json"):
        write(tmp_path / "out", "run", "report.html", "results.json", text="new")
    assert contents(tmp_path / "out") == {"report.html": "ours", "results.json": "mine"}


def test_an_interrupted_write_leaves_the_old_output_and_no_litter(tmp_path):
    write(tmp_path / "out", "run", "report.html", text="old")
    (tmp_path / "table.csv").write_text("old")
    with (
        pytest.raises(KeyboardInterrupt),
        new_folder(tmp_path / "out", "run") as folder,
        new_file(tmp_path / "table.csv") as file,
    ):
        (folder / "report.html").write_text("half")
        file.write_text("half")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"out/report.html": "old", "table.csv": "old"}
    assert len(list(tmp_path.iterdir())) == 2


def test_a_kept_file_goes_on_being_written_and_an_empty_folder_stays(tmp_path):
    write(tmp_path / "out", "run", "report.html")
    (tmp_path / "out" / "plots").mkdir()
    with (tmp_path / "out" / "run.log").open("w") as log:
        write(tmp_path / "out", "run", "report.html")
        log.write("done")
    assert contents(tmp_path / "out") == {"report.html": "ours", "run.log": "done"}
    assert (tmp_path / "out" / "plots").is_dir()


def test_the_draft_of_a_killed_run_does_not_bar_the_next(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".wearout-draft-0123456789ab").mkdir()
    write(tmp_path, "run", "report.html")
    assert contents(tmp_path) == {"report.html": "ours"}


@pytest.mark.parametrize("theirs", ["model", "results.json/notes.txt"])
def test_a_users_file_where_a_folder_is_needed_is_refused_and_so_is_the_reverse(tmp_path, theirs):
    write(tmp_path / "out", "diagnosis", "report.html")
    (tmp_path / "out" / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / theirs).write_text("mine")
    with pytest.raises(InputError, match="not written by wearout"):
        write(tmp_path / "out", "run", "results.json", "model/trees.txt")
    assert contents(tmp_path / "out") == {"report.html": "ours", theirs: "mine"}


def test_a_process_working_inside_a_replaced_folder_sees_the_new_files(tmp_path):
    write(tmp_path / "out", "run", "report.html", "model/trees.txt", text="old")
    before = [(tmp_path / name).stat().st_ino for name in ("out", "out/model")]
    write(tmp_path / "out", "run", "report.html", "model/trees.txt")
    write(tmp_path / "out" / "model", "model", "trees.txt")
    assert [(tmp_path / name).stat().st_ino for name in ("out", "out/model")] == before


def test_files_reach_the_disk_before_they_get_their_names(tmp_path, monkeypatch):
    flushed = set()

    def fsync(descriptor):
        if not any(path.name[0] != "." for path in tmp_path.iterdir()):
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    with new_file(tmp_path / "table.csv") as draft:
        draft.write_text("ours")
    assert (tmp_path / "table.csv").stat().st_ino in flushed
    (tmp_path / "table.csv").rename(tmp_path / ".table.csv")
    write(tmp_path / "out", "run", "model/trees.txt")
    assert (tmp_path / "out/model/trees.txt").stat().st_ino in flushed


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stop", [Killed, KeyboardInterrupt])
@pytest.mark.parametrize("renames", range(3))
def test_a_replacement_that_stops_midway_reads_whole_and_is_finished(tmp_path, monkeypatch, stop, renames):
    out, replace, calls = tmp_path / "out", Path.replace, itertools.count()
    write(out, "run", "model/a", "model/b", "model/stale", text="old")

    def stopping(source, destination):
        if next(calls) == renames:
            raise stop
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", stopping)
    with pytest.raises(stop):
        write(out, "run", "model/a", "model/b")
    assert contents(complete_version(out / "model")) == {"a": "ours", "b": "ours"}
    if stop is Killed:
        write(out, "diagnosis", "report.html")
    assert contents(out / "model") == {"a": "ours", "b": "ours"}
    assert not list(out.glob(".wearout-*"))
