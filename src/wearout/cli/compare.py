"""`wearout compare`: test several rankers on one log."""

from typing import Annotated, Literal

import typer

from wearout.cli.options import BaselineName, LogPaths, ModelOptions, OutFolder, Seed
from wearout.cli.printing import exit_if_any_failed, print_findings
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


def compare(
    log: LogPaths,
    out: OutFolder,
    models: Annotated[
        str | None,
        typer.Option(
            metavar="A,B",
            help="Rankers to fit, or saved models' folders; by default the rules and the trees.",
        ),
    ] = None,
    paper: Annotated[
        Literal["far", "frec"] | None,
        typer.Option(
            metavar="NAME",
            help="'far' gives that paper's Tables 2-4. 'frec' gives that paper's Tables 3 and 5, "
            "with its protocol and 14 networks.",
        ),
    ] = None,
    baseline: BaselineName = None,
    seed: Seed = 0,
    *,
    protocol: Protocol,
    settings: ModelOptions,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Fit several rankers and test them on the same rows. After a kill, the same command resumes."""
    from wearout.api import compare as workflow
    from wearout.runtime.outputs import resumable

    values = settings.values()
    with resumable(out) as checkpoints:
        compared = workflow.compare(
            log,
            models,
            values,
            baseline=baseline,
            seed=seed,
            paper=paper,
            checkpoints=checkpoints,
            reading=reading,
            **vars(protocol),
            **vars(resources),
        )
        compared.save(out)
        found = compared.results
        print_findings(f"{found.conclusion} {found.covers}".strip(), found.tables, found.notes)
        print(f"\nReport: {out / 'report.html'}")
        exit_if_any_failed(found.failures)
