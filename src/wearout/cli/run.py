"""`wearout run`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wearout.cli.options import LogPaths, ModelOptions, OutFolder, Seed
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions

if TYPE_CHECKING:
    from wearout.api.run import Run

BaselineName = Annotated[
    str | None,
    typer.Option(
        metavar="MODEL",
        help="What stands for production: a ranker's name or a saved model. "
        "By default upstream, else the logged order, else ctr.",
    ),
]


def run(
    log: LogPaths,
    out: OutFolder,
    baseline: BaselineName = None,
    seed: Seed = 0,
    *,
    settings: ModelOptions,
    reading: ReadOptions,
    resources: Resources,
    protocol: Protocol,
) -> None:
    """Diagnose a log, save a ranker, and forecast its gain over production."""
    from wearout.api import run as workflow
    from wearout.runtime.outputs import resumable

    values = settings.values()
    with resumable(out) as checkpoints:
        result = workflow.run(
            log,
            values,
            baseline=baseline,
            seed=seed,
            checkpoints=checkpoints,
            reading=reading,
            **vars(protocol),
            **vars(resources),
        )
        result.save(out)
    print_run(result, out)


def print_run(result: "Run", out: Path) -> None:
    """Print the verdict, the gain over production and the next command. The tables are in the report."""
    from wearout.evaluation.papers.typeset import one_line
    from wearout.evaluation.production.wording import surface_in_words

    found, model = result.results, out / "model"
    print(f"{result.diagnosis.summary}\n\n{one_line(found.conclusion)}")
    if found.leader != found.baseline:
        if len(found.surfaces) > 1:
            for name, surface in found.surfaces.items():
                print(f"  {one_line(name)}: {surface_in_words(surface)}")
        print(found.covers)
    print(f"\nReport: {out / 'report.html'}\nModel:  {model} ({result.model.name})")
    if found.beats_baseline:
        print(f"Next:   wearout serve {shlex.quote(str(model))}")
