"""The same log and seed give the same model, whatever the machine and the clock."""

import itertools
import os
import subprocess
import sys
import time

import pytest

import wearout

TRAIN_ON_CORES = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import wearout
log = wearout.read_log("log.parquet")
trees = {"trees": 10, "patience": 0}
for name, settings in {"auto": {"trees": 20}, "far": trees, "far-plus": trees, "discount": {}}.items():
    wearout.train(log, name, settings).save(f"{sys.argv[1]}/{name}")
"""


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.skipif(len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="needs two cores")
def test_one_core_and_two_save_the_same_bytes(tmp_path):
    wearout.simulate(rows=80_000, seed=1, click_rate=0.1).frame.write_parquet(tmp_path / "log.parquet")
    environment = {name: value for name, value in os.environ.items() if "_THREADS" not in name}
    for cores in "12":
        command = [sys.executable, "-c", TRAIN_ON_CORES, cores]
        subprocess.run(command, cwd=tmp_path, env=environment | {"PYTHONHASHSEED": cores}, check=True)
    one, two = files_in(tmp_path / "1"), files_in(tmp_path / "2")
    assert sum(b"Tree=9" in content for content in one.values()) >= 2
    assert [name for name in one.keys() | two.keys() if one.get(name) != two.get(name)] == []


def test_a_clock_that_races_changes_nothing(tmp_path, monkeypatch):
    log = wearout.simulate(rows=20_000, seed=1, item_strength=0.6, click_rate=0.2).log
    wearout.train(log, trees=20).save(tmp_path / "calm")
    hours = itertools.count(time.monotonic(), 3600)
    monkeypatch.setattr(time, "monotonic", lambda: next(hours))
    starved = wearout.train(log, trees=20)
    monkeypatch.undo()
    starved.save(tmp_path / "starved")
    assert starved.name != "ctr"
    assert files_in(tmp_path / "starved") == files_in(tmp_path / "calm")


def test_diagnosing_while_the_trees_train_changes_nothing(tmp_path, monkeypatch):
    log = wearout.simulate(rows=20_000, seed=1, item_strength=0.6, click_rate=0.2).log
    runs = []
    for meanwhile in (False, True):
        monkeypatch.setattr("wearout.api.run._can_diagnose_meanwhile", lambda *_, given=meanwhile: given)
        runs.append(wearout.run(log))
        runs[-1].model.save(tmp_path / str(meanwhile))
    assert files_in(tmp_path / "False") == files_in(tmp_path / "True")
    assert runs[0].diagnosis.to_json() == runs[1].diagnosis.to_json()
    assert runs[0].results.expected_change == runs[1].results.expected_change
