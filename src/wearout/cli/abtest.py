"""`wearout abtest`: compare the arms of an A/B test."""

from typing import Annotated

import typer

from wearout.cli.options import OutFolder, RetentionDays, pairs
from wearout.errors import InputError
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def abtest(
    log: Annotated[
        list[str],
        typer.Argument(metavar="LOG", help="Files, folders or globs; or a store's SQLite file or Redis URL."),
    ],
    out: OutFolder,
    assignments: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The user_id, arm and optional assigned_at of everyone assigned."),
    ] = None,
    control: Annotated[
        str | None,
        typer.Option(metavar="ARM", help="The arm to compare with. By default 'control', else the first."),
    ] = None,
    planned: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM=SHARE", help="An arm's planned share of users, if not equal. Repeatable."),
    ] = None,
    effect: Annotated[
        str, typer.Option(metavar="CHANGE", help="The smallest change in clicks that the test should find.")
    ] = "5%",
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="When the test began. Earlier rows narrow the intervals."),
    ] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="When the test ended.")] = None,
    retention_days: RetentionDays = 28,
    *,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Compare the arms of an experiment, from a server's store or from a log."""
    from wearout.api import abtest as workflow
    from wearout.runtime.outputs import check_folder

    check_folder(out)
    shares = {
        arm: _number(text, "--planned", "control=0.9") for arm, text in pairs(planned, "--planned").items()
    }
    result = workflow.abtest(
        log,
        assignments=assignments,
        control=control,
        planned=shares,
        effect=_number(effect, "--effect", "2%") / (100 if effect.endswith("%") else 1),
        start=start,
        end=end,
        retention_days=retention_days,
        options=reading,
        **vars(resources),
    )
    result.save(out)
    print(result.summary, *result.advice.values(), f"Report: {out / 'report.html'}", sep="\n")


def _number(text: str, flag: str, example: str) -> float:
    try:
        return float(text.removesuffix("%"))
    except ValueError:
        raise InputError(f"{flag} takes a number, as in {example}; not '{text}'.") from None
