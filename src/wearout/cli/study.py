"""`wearout study`: run the FRec paper's ablations and sweeps."""

from typing import Annotated, Literal

import typer

from wearout.cli.options import LogPaths, OutFolder, Seed, SettingOptions, pairs
from wearout.cli.printing import exit_if_any_failed, print_findings
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def study(
    name: Annotated[
        Literal["ablations", "sweep", "proxy", "case"],
        typer.Argument(
            metavar="NAME",
            help="ablations: FRec without each part. sweep: a ranker over a setting's values. "
            "proxy: accuracy where fatigue should matter. case: one user's ranking under each model.",
        ),
    ],
    log: LogPaths,
    out: OutFolder,
    models: Annotated[
        str | None, typer.Option("--models", "--model", metavar="A,B", help="By default the paper's.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,C", help="sweep: a setting and its values. Repeatable."),
    ] = None,
    user: Annotated[str | None, typer.Option(metavar="ID", help="case: whose ranking to show.")] = None,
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
    """Run one of the FRec paper's studies, and chart it. After a kill, the same command resumes."""
    from wearout.api import study as workflow
    from wearout.runtime.outputs import resumable

    values, swept = settings.values(), pairs(vary, "--vary")
    with resumable(out) as checkpoints:
        studied = workflow.study(
            name,
            log,
            models,
            values,
            vary=swept,
            user=user,
            seed=seed,
            paper=paper,
            checkpoints=checkpoints,
            reading=reading,
            **vars(protocol),
            **vars(resources),
        )
        studied.save(out)
        found = studied.results
        print_findings(found.conclusion, found.tables, found.notes)
        print(f"\nReport: {out / 'report.html'}")
        exit_if_any_failed(found.comparison.failures)
