"""`wearout demo`: do the whole job on a simulated app."""

from pathlib import Path

from wearout.cli.options import OutFolder, Seed
from wearout.cli.printing import print_decision

_ROWS = 400_000
"""A smaller feed runs faster, but leaves the gain of the rules in doubt."""

SLOW_TO_COMPILE = (
    "wearout.features.sweep",
    "wearout.features.items",
    "wearout.diagnosis.policy_search.replay",
    "wearout.diagnosis.policy_search.candidates",
    "wearout.metrics.ranking",
    "wearout.rankers.trees.forest",
)
"""After an install, another core compiles these while this one compiles the simulator and the rest."""


def demo(out: OutFolder = Path("wearout-demo"), seed: Seed = 0) -> None:
    """Do 'run' on a simulated app, with a home feed, a carousel and pushes."""
    from wearout.runtime.outputs import check_folder
    from wearout.runtime.precompile import precompiling

    check_folder(out)
    with precompiling(SLOW_TO_COMPILE):
        from wearout.api.run import run
        from wearout.simulation.feed import simulate

        result = run(simulate(scenario="app", rows=_ROWS, seed=seed).log, seed=seed)
    result.save(out)
    print("This feed is simulated: the figures say nothing about real users.\n")
    print_decision(result.diagnosis, result.results, out)
