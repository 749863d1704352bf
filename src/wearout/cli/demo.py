"""`wearout demo`: do the whole job on a simulated app."""

from pathlib import Path

from wearout.cli.options import OutFolder, Seed
from wearout.cli.printing import print_decision

_ROWS = 400_000
"""A smaller feed runs faster, but leaves the gain of the rules in doubt."""


def demo(out: OutFolder = Path("wearout-demo"), seed: Seed = 0) -> None:
    """Do 'run' on a simulated app, with a home feed, a carousel and pushes."""
    from wearout.api.run import run
    from wearout.runtime.outputs import check_folder
    from wearout.simulation.feed import simulate

    check_folder(out)
    result = run(simulate(scenario="app", rows=_ROWS, seed=seed).log, seed=seed)
    result.save(out)
    print("This feed is simulated: the figures say nothing about real users.\n")
    print_decision(result.diagnosis, result.results, out)
