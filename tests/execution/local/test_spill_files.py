"""Spill files, and what a full disk or a signal leaves."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import wearout
from tests.execution.logs import TINY, events
from wearout.execution import results
from wearout.execution.local import spill_files as files
from wearout.execution.local.partitions import DiskPartitions
from wearout.execution.local.spill_files import SpillStore


def spilled_bytes(folder):
    links = Path("/proc/self/fd").iterdir()
    return sum(link.stat().st_size for link in links if link.resolve().is_relative_to(folder))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unchanged_arrays_are_stored_once_and_space_is_given_back(tmp_path):
    parts = DiskPartitions.write([np.arange(200_000)] * 2, SpillStore(tmp_path))
    parts = parts.map(lambda array: (array, array[:10] + 1)).persist()
    assert spilled_bytes(tmp_path) == pytest.approx(3_200_000, abs=1000)
    parts = parts.map(lambda pair: pair[1]).persist()
    assert spilled_bytes(tmp_path) < 1000
    assert parts.reduce(lambda array: array.sum()) == 110


def test_many_buckets_at_once_do_not_use_up_the_file_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_WORTH_MAPPING", 1)
    before = psutil.Process().num_fds()
    held = list(DiskPartitions.write(map(np.arange, range(2, 502)), SpillStore(tmp_path)))
    assert psutil.Process().num_fds() - before < 200
    assert [array[-1] for array in held] == list(range(1, 501))


def test_a_missing_spill_folder_is_refused(tmp_path):
    with pytest.raises(wearout.InputError, match="not a writable folder"):
        wearout.diagnose(events(), spill_dir=tmp_path / "absent")


@pytest.fixture
def job(tmp_path):
    """The arguments of a job that spills, and would replace an earlier output."""
    events().write_parquet(tmp_path / "log.parquet")
    (tmp_path / "spill").mkdir()
    (tmp_path / "out.parquet").write_text("earlier")
    before = set(tmp_path.rglob("*"))
    options = ["--out", tmp_path / "out.parquet", "--memory", TINY, "--spill-dir", tmp_path / "spill"]
    yield ["features", tmp_path / "log.parquet", *options]
    assert set(tmp_path.rglob("*")) == before
    assert (tmp_path / "out.parquet").read_text() == "earlier"
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_full_disk_while_spilling_leaves_nothing(command, job):
    resource = pytest.importorskip("resource")
    wearout.fatigue_features(events())  # So that no kernel is cached under the limit.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, limits[1]))
    try:
        status, _, said = command(*job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert "--spill-dir" in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_while_writing_leaves_nothing(command, job, monkeypatch):
    write = results.stream_frames
    with Path("/dev/full").open("wb", buffering=0) as full:
        monkeypatch.setattr(
            results, "stream_frames", lambda rows, schema, _, name: write(rows, schema, full, name)
        )
        status, _, said = command(*job)
    assert status == 1
    assert "No space left" in said
    assert f"{job[job.index('--out') + 1]} was not written" in said


STALLING = """
import sys, time
from wearout.cli import main
from wearout.execution import results

def stalling(frames, *rest, write=results.stream_frames):
    def slowly():
        yield next(frames)
        print("writing", flush=True)
        time.sleep(600)
    write(slowly(), *rest)

results.stream_frames = stalling
main(sys.argv[1:])
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_writing_leaves_nothing(job, stop):
    with subprocess.Popen(
        [sys.executable, "-c", STALLING, *map(str, job)],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == b"writing\n"
        process.send_signal(stop)
        assert process.wait(120) != 0
