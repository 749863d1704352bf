import pytest
import typer

from wearout import InputError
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


def test_no_command_lets_a_second_value_replace_the_first():
    refused = set()
    for name, command in typer.main.get_command(build_app()).commands.items():
        for option in command.params:
            flag = option.opts[0]
            if flag.startswith("--") and not (option.multiple or option.is_flag):
                with pytest.raises(InputError, match=f"{flag} is given 2 times"):
                    command.make_context(name, [flag, "1", f"{flag}=2"])
                refused.add((name, flag))
    assert {("serve", "--cap"), ("rank", "--cap"), ("check", "--items")} <= refused


def test_a_key_may_have_only_one_value(command):
    status, _, error = command("check", "log.csv", "--column", "user_id=a", "--column", "user_id=b")
    assert (status, error) == (2, "Error: --column gives user_id two values. Give it once.\n")


@pytest.mark.parametrize("words", [(), ("check",)])
def test_the_help_shows_no_value_after_a_flag(command, words):
    status, output, _ = command(*words, "--help")
    assert status == 0 and "Show this message" in output and "<bool>" not in output
