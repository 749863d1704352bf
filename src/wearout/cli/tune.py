"""`wearout tune`: search for a ranker's best settings."""

from typing import Annotated, Literal

import typer

from wearout.cli.options import LogPaths, OutFolder, Seed, SettingOptions, pairs
from wearout.cli.printing import print_table
from wearout.errors import require_extra
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def tune(
    log: LogPaths,
    out: OutFolder,
    model: Annotated[str, typer.Option(metavar="NAME", help="The ranker to tune, or several as A,B.")],
    trials: Annotated[int, typer.Option(metavar="N", help="The settings to try for each ranker.")] = 30,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=RANGE", help="Search a setting over LOW..HIGH or A,B,C. Repeatable."),
    ] = None,
    paper: Annotated[
        Literal["frec"] | None, typer.Option(metavar="NAME", help="'frec' takes that paper's protocol.")
    ] = None,
    seed: Seed = 0,
    *,
    protocol: Protocol,
    settings: SettingOptions,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Search a ranker's settings on validation data. After a kill, the same command resumes."""
    from wearout.api import tune as workflow
    from wearout.runtime.outputs import resumable

    require_extra("tune", "Tuning", *workflow.NEEDS)
    values, ranges = settings.values(), pairs(vary, "--vary")
    with resumable(out) as checkpoints:
        tuned = workflow.tune(
            log,
            model,
            values,
            trials=trials,
            vary=ranges,
            seed=seed,
            paper=paper,
            checkpoints=checkpoints,
            reading=reading,
            **vars(protocol),
            **vars(resources),
        )
        tuned.save(out)
    print(tuned.toml(), end="")
    print_table(tuned.summary())
    print(f"\nUse them with --config {out / 'best.toml'}")
