"""`wearout demo`."""

from pathlib import Path

from wearout.cli.options import OutFolder, Seed
from wearout.cli.run import print_run

_ROWS = 400_000


def demo(out: OutFolder = Path("wearout-demo"), seed: Seed = 0) -> None:
    """Do 'run' on a simulated feed."""
    from wearout.api.run import run
    from wearout.runtime.outputs import check_folder
    from wearout.simulation.feed import simulate

    check_folder(out)
    result = run(simulate(rows=_ROWS, seed=seed).log, seed=seed)
    result.save(out)
    print("This feed is simulated: the figures say nothing about real users.\n")
    print_run(result, out)
