import json
import subprocess
import sys

import polars as pl
import pytest

from tests.evaluation.logs_and_rankers import TINY, clicks, feed, fits, killed_after  # noqa: F401
from wearout.api.compare import compare

# ruff: noqa: F811


@pytest.fixture
def log(tmp_path):
    feed().write_parquet(tmp_path / "feed.parquet")
    return tmp_path / "feed.parquet"


def results(folder):
    return json.loads((folder / "results.json").read_bytes())


def test_seeds_give_the_papers_tables_in_every_form(command, log, tmp_path, fits):
    out = tmp_path / "out"
    status, printed, _ = command("compare", log, "--models", "ctr,noisy", "--seeds", 3, "--out", out)
    mean = f"{results(out)['models']['noisy']['metrics']['mrr']:.4f}"
    assert status == 0 and sorted(path.name for path in tmp_path.iterdir()) == ["feed.parquet", "out"]
    for text in (printed, *((out / name).read_text() for name in ("report.html", "tables.md", "tables.tex"))):
        assert all(
            words in text for words in ("Table 3", "Table 5", mean, "p, over seeds", "shown and ignored")
        )
    assert pl.read_parquet(out / "scores.parquet").columns[-3:] == ["noisy", "noisy_2", "noisy_3"]


def test_after_kill_9_it_fits_only_what_is_missing(command, log, tmp_path, fits):
    arguments = ("compare", log, "--models", "ctr,noisy", "--seeds", 4, "--out", tmp_path / "out")
    killed_after(3, *arguments)
    assert not (tmp_path / "out").exists()
    status, _, error = command(*arguments)
    assert (
        status == 0 and [seed for seed, _ in fits] == [3] and "noisy with seed 2 is fitted already" in error
    )
    assert (
        results(tmp_path / "out")["models"]["noisy"]["seeds"]
        == compare(feed(), "noisy", seeds=4).models["noisy"].seeds
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["feed.parquet", "out"]


def test_a_failure_is_reported_and_the_next_try_fits_only_that_model(command, log, tmp_path, fits):
    arguments = ("compare", log, "--models", "noisy,ctr", "--out", tmp_path / "out")
    status, _, error = command(*arguments, "--set", "fail_at_seed=0")
    found = results(tmp_path / "out")
    assert status == 1 and "noisy failed: MemoryError" in error and "Traceback" not in error
    assert list(found["models"]) == ["logged", "ctr"] and "no room" in found["failures"]["noisy"]
    assert "<b>50%" not in (tmp_path / "out" / "report.html").read_text()
    status, _, error = command(*arguments)
    assert status == 0 and "ctr with seed 0 is fitted already" in error


def test_an_option_that_equals_our_default_still_overrules_the_paper(command, tmp_path):
    clicks().write_parquet(log := tmp_path / "clicks.parquet")
    command(
        "compare", log, "--paper", "frec", "--models", "popular", "--split", "time", "--out", tmp_path / "out"
    )
    split = results(tmp_path / "out")["split"]
    assert (split["name"], split["core"]) == ("time", 10)


def test_a_network_trains_in_a_process_of_its_own_and_so_has_a_peak_memory(tmp_path):
    pytest.importorskip("torch")
    clicks().write_parquet(log := tmp_path / "clicks.parquet")
    options = [f"--set={key}={value}" for key, value in TINY.items()]
    arguments = ["compare", log, "--paper", "frec", "--models", "frec", "--out", tmp_path / "out", *options]
    subprocess.run([sys.executable, "-m", "wearout", *arguments], check=True, capture_output=True)
    found = results(tmp_path / "out")
    model = found["models"]["frec"]
    assert 50e6 < model["peak_memory"] < 5e9 and 0 < model["epoch_seconds"] < model["fit_seconds"]
    assert found["tables"][1]["rows"][0][-1] == f"{model['peak_memory'] / 1e6:,.0f}"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--models", "fra"], "Did you mean 'far'"),
        (["--models", ""], "at least one"),
        (["--seeds", 0], "--seeds"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(command, log, tmp_path, options, words):
    status, _, error = command("compare", log, "--out", tmp_path / "out", *options)
    assert status == 2 and words in error and list(tmp_path.iterdir()) == [log]
