"""`wearout diagnose`: find whether and where users tire."""

from pathlib import Path
from typing import Annotated

import typer

from wearout.cli.options import LogPaths, OutFolder, RetentionDays, as_arguments
from wearout.cli.printing import print_decision
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def diagnose(
    log: LogPaths,
    out: OutFolder,
    retention_days: RetentionDays = 28,
    ranked: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The output of `wearout rank`, to get its fatigue metrics too."),
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, metavar="K", help="How many items of each ranked list count.")
    ] = 10,
    *,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Report whether users tire of repeats, what it costs, and which cap would help."""
    from wearout.api import diagnose as workflow
    from wearout.features.sweep import RETENTION_DAYS
    from wearout.runtime.outputs import check_folder

    check_folder(out)
    diagnosis = workflow.diagnose(
        log, options=reading, retention_days=retention_days, ranked=ranked, top=top, **vars(resources)
    )
    diagnosis.save(out)
    paths = [f"./{path}" if path.startswith("-") else path for path in log]
    retention = [] if retention_days == RETENTION_DAYS else ["--set", f"retention_days={retention_days:g}"]
    print_decision(
        diagnosis, None, out, [*paths, *as_arguments(reading), *as_arguments(resources), *retention]
    )
