"""`wearout train`: fit one ranker and save it."""

from typing import Annotated

import typer

from wearout.cli.options import LogPaths, ModelOptions, OutFolder, Seed
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions
from wearout.rankers.registry import AUTO, RANKERS


def train(
    log: LogPaths,
    out: OutFolder,
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME", help=f"{AUTO} (the best on validation data), {', '.join(RANKERS)}, or your own."
        ),
    ] = AUTO,
    seed: Seed = 0,
    *,
    settings: ModelOptions,
    reading: ReadOptions,
    resources: Resources,
) -> None:
    """Fit a ranker and save it. The log's newest tenth serves for early stopping."""
    from wearout.api import model as workflow
    from wearout.runtime.outputs import resumable

    values = settings.values()
    with resumable(out) as checkpoints:
        trained = workflow.train(
            log, model, values, seed=seed, checkpoints=checkpoints, reading=reading, **vars(resources)
        )
        trained.save(out)
    print(f"Saved a {trained.name} model in {out}")
