"""`wearout run`: go from a log to a diagnosis, rules and a ranker."""

from wearout.cli.options import BaselineName, LogPaths, ModelOptions, OutFolder, Seed
from wearout.cli.printing import print_decision
from wearout.evaluation.protocol import Protocol
from wearout.execution.options import Resources
from wearout.io.options import ReadOptions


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
    print_decision(result.diagnosis, result.results, out)
