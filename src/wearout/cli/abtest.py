"""`wearout abtest`."""

from typing import Annotated

import typer

from wearout.cli.options import LogPaths, OutFolder, RetentionDays, pairs
from wearout.errors import InputError
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def abtest(
    log: LogPaths,
    out: OutFolder,
    control: Annotated[
        str | None,
        typer.Option(
            metavar="ARM", help="The arm to compare with. By default 'control', else the first by name."
        ),
    ] = None,
    planned: Annotated[
        list[str] | None,
        typer.Option(metavar="ARM=SHARE", help="An arm's planned share of users, if not equal. Repeatable."),
    ] = None,
    retention_days: RetentionDays = 28,
    *,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Compare the arms of an experiment, from a log with an 'arm' column."""
    from wearout.api import abtest as workflow
    from wearout.runtime.outputs import check_folder

    check_folder(out)
    shares = {arm: _share(text) for arm, text in pairs(planned, "--planned").items()}
    result = workflow.abtest(
        log,
        control=control,
        planned=shares,
        retention_days=retention_days,
        options=reading,
        **vars(resources),
    )
    result.save(out)
    print(result.summary)
    print(f"Report: {out / 'report.html'}")


def _share(text: str) -> float:
    try:
        return float(text.removesuffix("%"))
    except ValueError:
        raise InputError(f"--planned takes a number for each arm, as in control=0.9; not '{text}'.") from None
