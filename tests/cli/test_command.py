import pytest
import typer

from wearout.cli import build_app


@pytest.mark.parametrize(
    ("line", "candidates", "history"),
    [
        ("m c --history a b --out o", "c", "a b"),
        ("--out o m --skip-bad-rows c d --history a b --history e", "c d", "a b e"),
        ("--history a m c --out o", "c", "a"),
        ("m --history a c --out o", "c", "a"),
        ("m c --history a --out o d", "c d", "a"),
    ],
)
def test_the_files_of_a_spread_glob_all_count_as_history(line, candidates, history):
    given = typer.main.get_command(build_app()).commands["rank"].make_context("rank", line.split()).params
    assert (list(given["candidates"]), list(given["history"])) == (candidates.split(), history.split())
