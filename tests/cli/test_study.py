import json

import polars as pl
import pytest

from tests.evaluation.logs_and_rankers import feed, fits, killed_after  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def log(tmp_path):
    marked_up = pl.format("<img src=x>|%\x1b[2J{}", pl.col("category").cast(pl.String))
    feed().with_columns(category=marked_up).write_parquet(tmp_path / "feed.parquet")
    return tmp_path / "feed.parquet"


@pytest.mark.parametrize(
    "arguments",
    [
        ("sweep", "--model", "noisy", "--vary", "noise=0,1,2"),
        ("proxy", "--models", "ctr,noisy", "--seeds", 2),
        ("case", "--models", "ctr,noisy"),
    ],
)
def test_a_study_writes_its_charts_its_numbers_and_its_tables(command, log, tmp_path, fits, arguments):
    out = tmp_path / "out"
    status, printed, _ = command("study", arguments[0], log, *arguments[1:], "--out", out)
    found, page = json.loads((out / "study.json").read_bytes()), (out / "report.html").read_text()
    assert status == 0 and page.count('<figure class="panel chart') == len(found["figures"]) > 0
    for text in (printed, (out / "tables.md").read_text(), (out / "tables.tex").read_text()):
        assert found["tables"][0]["title"] in text and "\x1b" not in text
    assert "<img src=x" not in page


def test_after_kill_9_a_sweep_fits_only_what_is_missing(command, log, tmp_path, fits):
    arguments = (
        "study",
        "sweep",
        log,
        "--model",
        "noisy",
        "--vary",
        "noise=0,1,2",
        "--out",
        tmp_path / "out",
    )
    killed_after(2, *arguments)
    assert command(*arguments)[0] == 0 and fits == [(0, 2)]
