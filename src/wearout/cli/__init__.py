"""The `wearout` command: argument parsing and printing. Heavy imports stay inside the commands."""

import atexit
import gc
import logging
import signal
import sys
from importlib import import_module
from typing import Annotated

import typer

from wearout import __version__
from wearout.cli.command import Command
from wearout.cli.options import with_option_groups
from wearout.errors import InputError
from wearout.rankers.neural.training.torchrun import torchrun_processes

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


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Find user fatigue in a recommender's log, train a ranker that accounts for it, and serve it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name, cls=Command)(
            with_option_groups(getattr(import_module(f"wearout.cli.{name}"), name))
        )
    return app


class _Notes(logging.Handler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from wearout.runtime.progress import console

        console.print(self.format(record), soft_wrap=True)


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 2 for bad input and 1 otherwise."""
    if arguments is None:  # The process is ours. Its imports make many objects, and little garbage.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    notes = logging.getLogger("wearout")
    notes.setLevel(logging.INFO)
    notes.handlers = [_Notes()]
    # Unwinding removes half-written outputs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with torchrun_processes() as leads:
        if leads:
            _run(arguments)


def _run(arguments: list[str] | None) -> None:
    try:
        build_app()(arguments, prog_name="wearout")
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        sys.exit(1 if stop.code == _INTERRUPTED else stop.code)
