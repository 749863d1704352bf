"""The `wearout` command: argument parsing and printing. Heavy imports stay inside the commands."""

import logging
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from wearout import __version__
from wearout.cli.command import Command, CommandGroup
from wearout.cli.options import with_option_groups
from wearout.cli.printing import tolerate_narrow_encodings
from wearout.cli.startup import prepare_process
from wearout.errors import InputError
from wearout.rankers.neural.training.torchrun import torchrun_processes
from wearout.runtime.progress import print_note

COMMANDS = (
    "demo",
    "run",
    "check",
    "diagnose",
    "features",
    "train",
    "compare",
    "rank",
    "recommend",
    "tune",
    "study",
    "serve",
    "rollback",
    "promote",
    "export",
    "simulate",
    "abtest",
)
"""Each is a function in the module of the same name."""


_INTERRUPTED = 130
"""Typer's status after Ctrl-C."""


def _print_version(asked: bool) -> None:
    if asked:
        print(f"wearout {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    pass


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        cls=CommandGroup,
        help="Find user fatigue in a recommender's log, train a ranker that accounts for it, and serve it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in commands:
        app.command(name, cls=Command)(
            with_option_groups(getattr(import_module(f"wearout.cli.{name}"), name))
        )
    return app


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_note(self.format(record))


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 2 for bad input and 1 otherwise."""
    words = sys.argv[1:] if arguments is None else arguments
    command = words[0] if words and words[0] in COMMANDS else None
    if arguments is None:
        prepare_process(command)
    tolerate_narrow_encodings()
    notes = logging.getLogger("wearout")
    notes.setLevel(logging.INFO)
    notes.handlers = [_Notes()]
    # Unwinding removes half-written outputs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with torchrun_processes() as leads:
        if leads:
            _run(build_app([command] if command else COMMANDS), arguments)


def _run(app: typer.Typer, arguments: list[str] | None) -> None:
    try:
        app(arguments, prog_name="wearout")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        sys.exit(1 if stop.code == _INTERRUPTED else stop.code)
