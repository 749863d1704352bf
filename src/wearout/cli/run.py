"""`wearout run`."""

from pathlib import Path
from typing import TYPE_CHECKING

from wearout.cli.options import LogPaths, ModelOptions, OutFolder, Seed
from wearout.cli.printing import print_table
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions

if TYPE_CHECKING:
    from wearout.api.run import Run


def run(
    log: LogPaths,
    out: OutFolder,
    seed: Seed = 0,
    *,
    settings: ModelOptions,
    reading: ReadOptions,
    resources: Resources,
    protocol: Protocol,
) -> None:
    """Diagnose a log, compare rankers on it, and save the best."""
    from wearout.api import run as workflow
    from wearout.runtime.outputs import resumable

    values = settings.values()
    with resumable(out) as checkpoints:
        result = workflow.run(
            log,
            values,
            seed=seed,
            checkpoints=checkpoints,
            reading=reading,
            **vars(protocol),
            **vars(resources),
        )
        result.save(out)
    print_run(result, out)


def print_run(result: "Run", out: Path) -> None:
    print(result.diagnosis.summary)
    print(result.results.conclusion)
    print_table(result.results.tables[0])
    print(f"\nReport: {out / 'report.html'}\nModel:  {out / 'model'} ({result.model.name})")
