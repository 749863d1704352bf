"""`wearout features`: write fatigue features for the user's own models."""

from pathlib import Path
from typing import Annotated

import typer

from wearout.cli.options import LogPaths, OutFile
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def features(
    log: LogPaths,
    out: OutFile,
    model: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A saved tree or discount model: also write all its inputs."),
    ] = None,
    retention_days: Annotated[
        float | None, typer.Option(metavar="N", help="How long an event is remembered (28, or the model's).")
    ] = None,
    *,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Write the log's rows with FAR's fatigue features."""
    from wearout.api.features import fatigue_features

    rows = fatigue_features(
        log, model, retention_days=retention_days, out=out, options=reading, **vars(resources)
    )
    print(f"Wrote {rows:,} rows to {out}")
